"""Looking over a job before it runs: its series, its faults, and what it will cost."""

import math
import shutil
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pandas as pd
import torch

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from crosscoders.runtime import GB
from tdyn.causal.tasks import wanted_tasks
from tdyn.model.activations import Activations, ModelActivations
from tdyn.model.weights import refuse_repeats
from tdyn.run_folder.store import Store
from tdyn.stages.context import StageContext

_LIBRARIES_GB = 1.0
_USUAL_DENSITY = 0.4
_SPARSE_SLOWDOWN = 4
"""Of a sparse product's arithmetic, against a dense one's."""
_OVERHEAD = 2.4
"""The time that a stage takes on a CPU, over that of its products alone."""
_PASSES_PER_TASK = 100
"""Forward passes over a task's text that its screen and ablations cost, at one checkpoint."""


@dataclass(frozen=True)
class JobOverview:
    """Times are rough: they come from counting arithmetic, at the speed of one product on this device."""

    series: pd.DataFrame
    about: str
    seconds: dict[str, float]
    memory_gb: float
    disk_gb: dict[str, float]

    @property
    def cost(self) -> str:
        times = ", ".join(f"{stage} {_rounded(seconds)}" for stage, seconds in self.seconds.items())
        disk = ", ".join(f"{name} {size:.2g}" for name, size in self.disk_gb.items() if size)
        return f"Estimated time: {times}. Memory: {self.memory_gb:.2g} GB. Disk in GB: {disk}."

    def __str__(self) -> str:
        return f"{self.series.to_string(index=False)}\n{self.about}\n{self.cost}"


def _rounded(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(float(f"{seconds:.2g}"))))


def check_series(source: Activations) -> None:
    """Open every checkpoint, those on the hub too."""
    source.describe(range(len(source.steps)))
    digests = {}
    for index in source.each(range(len(source.steps)), "Checking"):
        digests[source.checkpoints[index]] = source.digests(index)
        refuse_repeats(digests, "tensors")
        source.try_out(index)


def overview(context: StageContext, count: int) -> JobOverview:
    """For the first `count` checkpoints, which are refused if their descriptions show a fault."""
    source, config, settings = context.source, context.config, context.settings
    source.describe(range(count))
    tasks = len(wanted_tasks(config, source.table))
    checkpoints, layout, tokens = source.checkpoints[:count], source.layout, len(source.table)
    features, width, anchors = settings.features, layout.width, min(settings.anchors, count)
    rate = partial(_seconds_per_operation, source.workspace.device)
    dense, fast = rate(torch.float32, 1024), rate(source.workspace.fast_type, 1024)
    sparse, batch = _SPARSE_SLOWDOWN * dense * 2 * settings.active, settings.batch
    forward = rerun = intervene = weights = cache = downloads = 0.0
    if isinstance(source, ModelActivations):
        models = source.models
        per_token = 2 * rate(torch.float32, models.d_model) * models.operations(source.context)
        forward, weights = per_token * tokens, 4 * models.parameters
        cached = min(count, int(config.budget.disk * GB // (2 * tokens * width)))
        rerun, cache = forward * (1 - cached / count), cached * 2 * tokens * width
        with_head = per_token + 2 * dense * models.d_model * models.vocabulary
        intervene = count * tasks * _PASSES_PER_TASK * config.intervene.tokens * with_head
        downloads = sum(each.size for each in checkpoints if each.on_hub)
        downloads = min(downloads, (config.budget.downloads or math.inf) * GB)
    code = anchors * (rerun + 2 * fast * (tokens + 256 * settings.rank) * width * settings.rank)
    code += (settings.steps * batch + 4 * tokens) * settings.rank * (2 * fast * features + 4 * sparse)
    decoders = count * (rerun + tokens * width * sparse + 24 * dense * features**2 * width)
    seconds = {"extract": count * forward, "fit": code + decoders, "lineage": code + 4 * decoders}
    seconds |= {"intervene": intervene, "each backtest cutoff": code + decoders * min(10 / count, 1)}
    edges, sketch = count * len(layout.names) * features, 4 * tokens * settings.rank
    results = 4 * (1 + _USUAL_DENSITY) * count * features * width + 8 * tokens * settings.active + 16 * edges
    spilled = max(size * (size > source.workspace.budget / 3) for size in (sketch, 16 * count * features * width))
    working = settings.least_memory(width) + min(sketch + 6 * count * features * width, source.workspace.budget / 3)
    disk = {"results": results, "cache": cache, "downloads": downloads, "temporary": spilled}
    table = {"step": [each.step for each in checkpoints], "place": [each.place for each in checkpoints]}
    return JobOverview(
        series=pd.DataFrame(table),
        about=(
            f"{count} checkpoint(s) from step {checkpoints[0].step} to {checkpoints[-1].step}; {len(layout.names)} "
            f"components, {width:,} wide; {int((source.folds != EXCLUDED).sum()):,} usable tokens from "
            f"{source.table['document'].nunique():,} documents; {features:,} features, {settings.active} active; "
            f"on {source.workspace.device}."
        ),
        seconds={stage: _OVERHEAD * each for stage, each in seconds.items() if each},
        memory_gb=_LIBRARIES_GB + (weights + working + 16 * tokens * settings.active + 40 * edges) / GB,
        disk_gb={name: size / GB for name, size in disk.items()},
    )


def refuse_full_disk(found: JobOverview, store: Store) -> None:
    """The cache gives way, so only the results must fit."""
    free = shutil.disk_usage(store.folder).free + store.replaceable_bytes()
    if found.disk_gb["results"] > free / GB:
        raise InputError(
            f"the results need about {found.disk_gb['results']:.2g} GB, and the disk of {store.folder} "
            f"has {free / GB:.2g}"
        )


def _seconds_per_operation(device: torch.device, dtype: torch.dtype, width: int) -> float:
    rows = 2**14 if device.type == "cuda" else 512
    left, right = (
        torch.ones(shape, dtype=dtype, device=device) for shape in [(rows, width), (width, min(4 * width, 1024))]
    )

    def once() -> float:
        started = time.perf_counter()
        float((left @ right)[0, 0])
        return time.perf_counter() - started

    return min(once() for _ in range(3)) / (2 * rows * right.numel())
