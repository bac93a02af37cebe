"""Extraction plus fit on Pythia-160M's shape, with random weights that drift and random tokens.

python benchmarks/large_model.py --out NEW_DIR [--checkpoints 32] [--tokens 4194304] [--features 16384]

The defaults need a GPU with 80 GB. Random weights may allow bfloat16 where Pythia's own do not, so also try
`--set precision=fp32`.
"""

import argparse
import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import torch
from timing import overrides, timed_command
from tokenizers import Tokenizer, models
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, PreTrainedTokenizerFast

VOCABULARY, CONTEXT = 50304, 128


@torch.no_grad()
def write_series(folder: Path, checkpoints: int, tokens: int) -> None:
    torch.manual_seed(0)
    shape = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=VOCABULARY, **shape)).half()
    for step in range(checkpoints):
        model.save_pretrained(folder / f"checkpoint-{step}")
        for weights in model.parameters():
            weights += 0.004 * torch.randn(weights.shape)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    np.save(folder / "probe.npy", np.random.default_rng(0).zipf(1.2, (tokens // CONTEXT, CONTEXT)) % VOCABULARY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--checkpoints", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=2**22)
    parser.add_argument("--features", type=int, default=16384)
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    write_series(given.out / "series", given.checkpoints, given.tokens)
    config = {"series": "series", "probe": {"path": "series/probe.npy", "tokens": given.tokens}}
    (given.out / "config.yaml").write_text(json.dumps(config | {"dictionary": {"features": given.features}}))
    used = [shutil.disk_usage(given.out).used]

    def watch_disk() -> None:
        while True:
            time.sleep(1)
            used.append(shutil.disk_usage(given.out).used)

    threading.Thread(target=watch_disk, daemon=True).start()
    figures = timed_command("fit", given.out / "config.yaml", "--out", given.out / "run", *overrides(given.set))
    summary = json.loads((given.out / "run" / "summary.json").read_bytes())
    print(json.dumps(figures | summary["seconds"] | {"disk_gb": (max(used) - used[0]) / 1e9, "fvu": summary["fvu"]}))


if __name__ == "__main__":
    main()
