"""Time to the same held-out FVU, at the same features and sparsity: tdyn, a dense crosscoder, and llamascopium.

python benchmarks/peers.py CONFIG --out DIR [--fvu 0.24] [--task loss:repeat] [--without-llamascopium]

All three read activations that are already on disk. The peers' copy takes 2 · checkpoints · tokens · width bytes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from crosscoders.data.folds import HELD_OUT, is_training
from crosscoders.tensors import reciprocal
from tdyn import Pipeline, Run, load_config

EFFORTS = [(700, 8), (1000, 12), (2000, 12), (6000, 16)]
"""tdyn's steps and anchors, cheapest first. The third is the default."""
RATES, BATCH = [1e-3, 2e-3, 4e-3], 1024
TUNING_TOKENS = {"dense": 2**17, "llamascopium": 2**15}
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}
"""Without it glibc maps a peer's large tensors anew at every step."""


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def time_tdyn(given: argparse.Namespace, steps: int, anchors: int) -> tuple[Run, float]:
    """The whole fit, with presence and the masked decoders, which the peers do not give."""
    config = load_config(given.config, [f"dictionary.steps={steps}", f"dictionary.anchors={anchors}"])
    pipeline = Pipeline(config, given.out / "run", progress=False)
    pipeline.extract()
    for index in range(len(pipeline.source.steps)):  # fills the cache, if it was deleted
        deque(pipeline.source.read(index, pipeline.source.spans), maxlen=0)
    shutil.rmtree(given.out / "run" / "code", ignore_errors=True)
    run, coverage = pipeline.fit(), {}
    if given.task:
        with pipeline.experiment(given.task) as experiment:
            heads = [each.name for each in run.layout.components if each.kind == "head"]
            wholes = {head: experiment.ablate(components=[head]).effect for head in heads}
            head = max(wholes, key=wholes.get)
            held = np.flatnonzero(run.mask.sel(component=head)[-1])
            coverage = {head: experiment.ablate([(head, feature) for feature in held]).effect / wholes[head]}
    report(trainer="tdyn", steps=steps, anchors=anchors, seconds=run.seconds["fit"], fvu=run.fvu, coverage=coverage)
    return run, run.seconds["fit"]


def write_activations(pipeline: Pipeline, run: Run, folder: Path) -> None:
    """[token, checkpoint, width] in bfloat16, with tdyn's own scaling, tokens and held-out documents."""
    source, folds = pipeline.source, torch.tensor(run.code.table["fold"].to_numpy())
    parts, shape = (
        {"training": is_training(folds), "held_out": folds == HELD_OUT},
        (len(source.steps), source.layout.width),
    )
    scalings = [[torch.from_numpy(each) for each in run.mean_and_scale(step)] for step in source.steps]
    readers = [source.read(index, source.spans) for index in range(shape[0])]
    folder.mkdir(exist_ok=True)
    with (folder / "training").open("wb") as training, (folder / "held_out").open("wb") as held_out:
        for span in source.spans:
            stacked = torch.empty(span.stop - span.start, *shape, dtype=torch.bfloat16)
            for index, (mean, scale) in enumerate(scalings):
                stacked[:, index] = (next(readers[index]).cpu() - mean) * source.layout.spread(reciprocal(scale))
            for file, rows in zip((training, held_out), parts.values(), strict=True):
                file.write(stacked[rows[span]].view(torch.int16).numpy().data)
    job = {name: int(rows.sum()) for name, rows in parts.items()} | run.about["settings"]
    job |= {"checkpoints": shape[0], "width": shape[1], "device": str(source.workspace.device)}
    (folder / "job.json").write_text(json.dumps(job))


def install_llamascopium(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        wanted = [f"torch=={version('torch').split('+')[0]}", "llamascopium==2.0.0b34", "transformer-lens<4"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        (folder / "installed").touch()
    return python


def train(python: Path, peer: str, folder: Path, rates: list[float], steps: int, batch: int) -> list[list[dict]]:
    command = [python, Path(__file__).with_name("peer_trainers.py"), peer, folder, "--steps", steps, "--batch", batch]
    printed = subprocess.check_output(
        [*map(str, command), "--rates", *map(str, rates)], env=os.environ | KEEP_FREED_MEMORY
    )
    curves = json.loads(printed.splitlines()[-1])
    for rate, curve in zip(rates, curves, strict=True):
        report(trainer=peer, rate=rate, batch=batch, curve=curve)
    return curves


def tune(python: Path, peer: str, folder: Path, batch: int) -> tuple[float, dict]:
    """The best rate on a short run, and where that run ended."""
    ends = [curve[-1] for curve in train(python, peer, folder, RATES, TUNING_TOKENS[peer] // batch, batch)]
    return min(zip(RATES, ends, strict=True), key=lambda each: each[1]["fvu"])


def train_long(python: Path, peer: str, folder: Path, tuned: tuple[float, dict], steps: int, fvu: float) -> list[float]:
    """The times at which it is within the FVU. The best rate falls with the root of the run's length."""
    rate = tuned[0] * (tuned[1]["step"] / steps) ** 0.5
    return [point["seconds"] for point in train(python, peer, folder, [rate], steps, BATCH)[0] if point["fvu"] <= fvu]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--fvu", type=float, help="to reach. By default that of tdyn's cheapest fit")
    parser.add_argument("--task", help="on which to measure the coverage of the head that matters most")
    parser.add_argument("--steps", type=int, default=800, help="of the dense peer's first long run. Then they double")
    parser.add_argument("--without-llamascopium", action="store_true")
    given, started = parser.parse_args(), time.perf_counter()
    other = None if given.without_llamascopium else install_llamascopium(given.out / "llamascopium")

    for effort in EFFORTS:
        run, ours = time_tdyn(given, *effort)
        given.fvu = given.fvu or run.fvu
        if run.fvu <= given.fvu:
            break
    else:
        sys.exit(f"tdyn did not reach {given.fvu}")
    data, python = given.out / "activations", Path(sys.executable)
    write_activations(Pipeline(load_config(given.config), given.out / "run", progress=False), run, data)

    tuned, steps, reached = tune(python, "dense", data, BATCH), given.steps, []
    while not reached:
        if steps > 16 * given.steps:
            sys.exit(f"the dense peer did not reach {given.fvu}")
        reached, steps = train_long(python, "dense", data, tuned, steps, given.fvu), 2 * steps
    if other:  # it gets the dense peer's time, which is enough to tell which is the faster
        tuned = tune(other, "llamascopium", data, BATCH)
        steps = int(reached[0] * tuned[1]["step"] / tuned[1]["seconds"])
        reached += train_long(other, "llamascopium", data, tuned, steps, given.fvu)
    theirs = min(reached)
    report(tdyn_seconds=ours, faster_peer_seconds=theirs, ratio=theirs / ours, took=time.perf_counter() - started)


if __name__ == "__main__":
    main()
