"""Running a tdyn command, for the other benchmarks."""

import os
import subprocess
import sys
import time


def timed_command(*arguments: object) -> dict[str, float]:
    """From start-up to exit, and its peak of resident memory."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "tdyn", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tdyn {arguments[0]} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"command_seconds": round(time.perf_counter() - started, 1), "peak_gb": round(peak / 1e9, 2)}


def overrides(settings: list[str]) -> list[str]:
    return [part for each in settings for part in ("--set", each)]
