"""Extraction plus fit against the bare forward pass, with peak memory and held-out FVU.

python benchmarks/fit_speed.py CONFIG --out NEW_DIR [--set a.b=value]
"""

import json
import sys
import time

import torch
from timing import job_parser, timed_command
from transformers import AutoModel

from tdyn import Pipeline, load_config
from tdyn.model.loading import quiet_transformers


@torch.no_grad()
def bare_forward_seconds(pipeline: Pipeline) -> float:
    """The probe once through each checkpoint in plain transformers: fp32, no hooks, no LM head, no loading.

    It runs at the fastest of several batch sizes.
    """
    source, device = pipeline.source, pipeline.source.workspace.device
    ids = source.ids.clamp_min(0).to(device)

    def seconds(model: torch.nn.Module, sequences: torch.Tensor, batch: int) -> float:
        started = time.perf_counter()
        for part in sequences.split(batch):
            last = model(part, use_cache=False).last_hidden_state
        last[0, 0, 0].item()  # waits for a GPU
        return time.perf_counter() - started

    total, best = 0.0, None
    for checkpoint in source.checkpoints:
        with quiet_transformers():
            model = AutoModel.from_pretrained(checkpoint.location, revision=checkpoint.revision, dtype=torch.float32)
        model.to(device).eval()
        best = best or min((128, 64, 32, 16, 8), key=lambda batch: seconds(model, ids[: len(ids) // 4], batch))
        total += seconds(model, ids, best)
    return total


def main() -> None:
    parser = job_parser(__doc__)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error("--out must be new, or finished work would be reused")

    figures = timed_command("fit", *sys.argv[1:])
    bare = bare_forward_seconds(Pipeline(load_config(arguments.config, arguments.set), arguments.out))
    summary = json.loads((arguments.out / "summary.json").read_text(encoding="utf-8"))
    figures |= {"bare_seconds": bare, "ratio": figures["command_seconds"] / bare}
    print(json.dumps(figures | {key: summary[key] for key in ("seconds", "fvu", "fvu_masked", "density", "active")}))


if __name__ == "__main__":
    main()
