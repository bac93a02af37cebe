"""Reading every head and MLP, against TransformerLens's `run_with_cache` on the same hooks.

python benchmarks/extraction.py CONFIG --out NEW_DIR [--set a.b=value]

Both load each checkpoint. TransformerLens runs at its fastest batch size, and its activations are then dropped.
"""

import json
import time

import torch
from timing import job_parser
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoModelForCausalLM

from tdyn import Pipeline, load_config
from tdyn.model.activations import ModelActivations
from tdyn.model.loading import quiet_transformers


@torch.no_grad()
def lens_seconds(source: ModelActivations) -> float:
    device, total, best = source.workspace.device, 0.0, None
    ids = source.ids.clamp_min(0).to(device)

    def seconds(bridge: torch.nn.Module, sequences: torch.Tensor, batch: int) -> float:
        hooks = [f"blocks.{n}.{name}" for n in range(bridge.cfg.n_layers) for name in ("attn.hook_z", "hook_mlp_out")]
        started = time.perf_counter()
        for part in sequences.split(batch):
            logits, cache = bridge.run_with_cache(part, names_filter=hooks)
        assert all(cache[name].ndim >= 3 for name in hooks)
        logits[0, 0, 0].item()  # waits for a GPU
        return time.perf_counter() - started

    for checkpoint in source.checkpoints:
        started = time.perf_counter()
        with quiet_transformers():
            model = AutoModelForCausalLM.from_pretrained(
                checkpoint.location, revision=checkpoint.revision, dtype=torch.float32
            )
        bridge = build_bridge_from_module(model.to(device).eval(), type(model).__name__, hf_config=model.config)
        total += time.perf_counter() - started
        best = best or min((32, 16, 8), key=lambda batch: seconds(bridge, ids[: max(len(ids) // 8, 32)], batch))
        total += seconds(bridge, ids, best)
    return total


def main() -> None:
    parser = job_parser(__doc__)
    given, figures = parser.parse_args(), {}
    given.out.mkdir(parents=True)
    for name, more in ("without_cache", ["budget.disk=0"]), ("with_cache", []):
        pipeline = Pipeline(load_config(given.config, given.set + more), given.out / name, progress=False)
        figures[name] = pipeline.extract().seconds["extract"]
    lens = lens_seconds(pipeline.source)
    print(
        json.dumps(
            figures | {"transformer_lens": lens} | {f"ratio_{name}": lens / each for name, each in figures.items()}
        )
    )


if __name__ == "__main__":
    main()
