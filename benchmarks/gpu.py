"""Check that the GPU agrees with the CPU, and take every GPU figure, in under 8 minutes.

python benchmarks/gpu.py CONFIG --out NEW_DIR [--minutes 7.8] [--small]

CONFIG is the reference job, or another whose probe has 524,288 tokens. Each step prints its figures as JSON, and
NEW_DIR/figures.jsonl keeps them. A step that overruns is stopped and marked so, and the others still get their time.
The two largest jobs are cut down to fit, and each step's line gives its arguments. `--small` cuts all to a smoke test.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

BENCHMARKS = Path(__file__).resolve().parent


class Step(NamedTuple):
    name: str
    share: float
    """Of the time. What a step leaves over goes to the later ones."""
    commands: list[list[object]]
    """Arguments of Python. They run side by side, so a step that is timed has only one."""
    spent: Path | None = None
    """A folder to delete afterwards, which keeps the disk in use under 25 GB."""


def plan(config: Path, out: Path, small: bool) -> list[Step]:
    def benchmark(name: str, *arguments: object) -> list[object]:
        return [BENCHMARKS / f"{name}.py", *arguments]

    parity = ["-m", "pytest", "-q", "--tb=short", *sorted((BENCHMARKS.parent / "tests").glob("test_cuda*.py"))]
    large_sizes = ["--steps", 16, "--tokens", 4096, "--features", 128] if small else []
    tokens, features = (2048, 64) if small else (2**19, 16384)
    reference, large, peer, pythia = (out / name for name in ("reference", "large", "peer", "pythia"))
    later_stages = ["--through", "python", "--stages", "lineage", "intervene", "forecast", "run"]
    against_peer = ["--out", peer, "--without-llamascopium"]
    pythia_sizes = ["--checkpoints", 2, "--tokens", tokens, "--features", features]
    return [
        Step("parity", 0.25, [parity, benchmark("large_job", config, "--out", large, *large_sizes)]),
        Step("fit over the bare forward pass", 0.1, [benchmark("fit_speed", config, "--out", reference)]),
        Step("the other stages", 0.2, [benchmark("stages", config, "--out", reference, *later_stages)], reference),
        Step("against the dense peer", 0.15, [benchmark("peers", config, *against_peer)], peer),
        Step("large job against the peer", 0.15, [benchmark("peers", large / "config.yaml", *against_peer)], peer),
        Step("Pythia-160M's shape", 0.15, [benchmark("large_model", "--out", pythia, *pythia_sizes)], pythia),
    ]


def run(step: Step, seconds: float, log: Path) -> dict[str, object]:
    started, commands = time.monotonic(), [[str(part) for part in command] for command in step.commands]
    with log.open("a", encoding="utf-8") as file:
        processes = [
            subprocess.Popen([sys.executable, "-u", *command], stdout=file, stderr=file, start_new_session=True)
            for command in commands
        ]
    try:
        codes = [process.wait(max(started + seconds - time.monotonic(), 0)) for process in processes]
        outcome = "failed" if any(codes) else "done"
    except subprocess.TimeoutExpired:
        outcome = "out of time"
    finally:
        for process in processes:
            with suppress(ProcessLookupError):  # a benchmark has processes of its own
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    return {
        "step": step.name,
        "outcome": outcome,
        "seconds": round(time.monotonic() - started, 1),
        "figures": [json.loads(line) for line in lines if line.startswith('{"')],
        "commands": [" ".join(command) for command in commands],
    } | ({} if outcome == "done" else {"last_lines": lines[-20:]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=7.8)
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    deadline = time.monotonic() + 60 * given.minutes
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if not given.config.is_file() or given.out.exists():
        parser.error("CONFIG must be a file, and --out must be new")
    given.out.mkdir(parents=True)

    def record(figures: dict[str, object]) -> None:
        print(json.dumps(figures), flush=True)
        with (given.out / "figures.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(figures), file=file)

    record({"gpu": torch.cuda.get_device_properties(0).name, "torch": torch.__version__})
    steps, unfinished = plan(given.config, given.out, given.small), []
    for number, step in enumerate(steps):
        reserved = 60 * given.minutes * sum(later.share for later in steps[number + 1 :])
        record(result := run(step, deadline - reserved - time.monotonic(), given.out / f"step-{number}.log"))
        if result["outcome"] != "done":
            unfinished.append(f"{step.name} ({result['outcome']})")
        if step.spent:
            shutil.rmtree(step.spent, ignore_errors=True)
    sys.exit(f"Unfinished: {'; '.join(unfinished)}" if unfinished else 0)


if __name__ == "__main__":
    main()
