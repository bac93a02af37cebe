"""Reading a job from the command line and running it, for the other benchmarks."""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def job_parser(description: str) -> argparse.ArgumentParser:
    """CONFIG --out DIR [--set a.b=value], as tdyn's own commands take them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[])
    return parser


def timed_command(*arguments: object) -> dict[str, float]:
    """From start-up to exit, and its peak memory without mapped files, which the system can take back."""
    started, peak = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, "-m", "tdyn", *map(str, arguments)], stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(process.pid).memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"tdyn {arguments[0]} failed")
    return {"command_seconds": round(time.perf_counter() - started, 1), "peak_gb": round(peak / 1e9, 2)}


def overrides(settings: list[str]) -> list[str]:
    return [part for each in settings for part in ("--set", each)]
