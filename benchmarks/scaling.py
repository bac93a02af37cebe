"""Extraction plus fit with ten times the checkpoints, and with ten times the tokens.

python benchmarks/scaling.py CONFIG --out NEW_DIR [--checkpoints 2] [--tokens 81920] [--memory 1]

The config's `series` must be a folder with enough checkpoints, and its probe must have enough text.
"""

import argparse
import json
from pathlib import Path

from timing import overrides, timed_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--checkpoints", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=81920)
    parser.add_argument("--memory", type=float, default=1)
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    for more_checkpoints, more_tokens in (1, 1), (10, 1), (1, 10):
        sizes = {"series.count": given.checkpoints * more_checkpoints, "probe.tokens": given.tokens * more_tokens}
        settings = [f"{key}={value}" for key, value in (sizes | {"budget.memory": given.memory}).items()]
        out = given.out / f"{more_checkpoints}x{more_tokens}"
        figures = timed_command("fit", given.config, "--out", out, *overrides(settings))
        print(json.dumps(sizes | figures | json.loads((out / "summary.json").read_bytes())["seconds"]), flush=True)


if __name__ == "__main__":
    main()
