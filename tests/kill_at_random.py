"""Run an analysis unbroken, and again with SIGKILL at random moments. Each attempt is a fork, to spare the imports.

python -m tests.kill_at_random SERIES OUT KILLS
"""

import json
import os
import random
import signal
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import plotly.graph_objects  # noqa: F401
import transformer_lens  # noqa: F401
from transformers import GPTNeoXForCausalLM  # noqa: F401

from tests.conftest import pipeline, stamps


def attempt(series, out, patience):
    """Whether it finished."""
    child = get_context("fork").Process(target=lambda: pipeline(series, out).run())
    child.start()
    child.join(patience)
    child.kill()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode == 0


if __name__ == "__main__":
    series, out, kills = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    os.environ["HF_HUB_OFFLINE"], started = "1", time.monotonic()
    attempt(series, out / "unbroken", None)
    whole, moments, redone, number = time.monotonic() - started, random.Random(0), [], 0
    while kills:
        folder, finished, done = out / f"broken-{number}", {}, False
        while not done:
            done = attempt(series, folder, moments.uniform(0, 0.35 * whole) if kills else None)
            kills -= not done
            now = {name: stamp for name, stamp in stamps(folder).items() if not name.startswith((".", "judged"))}
            redone += [name for name in finished if now.get(name) != finished[name]]
            finished = now
        number += 1
    print(json.dumps(redone))
