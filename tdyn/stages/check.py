"""Looking over a job before it runs: its series, its faults, and what it will cost."""

import math
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pandas as pd
import torch

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from crosscoders.runtime import GB
from tdyn.causal.tasks.task import wanted_tasks
from tdyn.forecast.history import window
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.activations import Activations, ModelActivations
from tdyn.model.weights import Digests, refuse_repeats
from tdyn.model.weights.continuity import doubts, refuse_strangers
from tdyn.model.weights.signature import Signature
from tdyn.progress import logger
from tdyn.run_folder.store import Store
from tdyn.stages.context import StageContext

_LIBRARIES_GB = 1.0
"""An allowance for torch, transformers and the rest, once they are imported."""
_USUAL_DENSITY = 0.4
"""The reference runs have 0.36 and 0.38."""
_SPARSE_SLOWDOWN = 4
"""A sparse product's arithmetic takes about this many times as long as a dense one's."""
_OVERHEAD = 2.4
"""The time that a stage takes on a CPU, over that of its products alone. It was fitted on two jobs."""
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


class WeightCheck:
    """It gathers what is known of the checkpoints' weights, and judges whether they are one run, in order."""

    def __init__(self, source: Activations) -> None:
        self._source = source
        self._models = source.models if isinstance(source, ModelActivations) else None
        self._one_run = bool(self._models and self._models.one_run)
        self._digests: dict[Checkpoint, Digests] = {}
        self._signatures: dict[Checkpoint, Signature] = {}

    def read(self, index: int) -> tuple[Digests, Signature | None]:
        """Read a checkpoint's weights, if it has any, and refuse them if they are faulty in themselves."""
        found = self._source.digests(index), self._models.signature(index) if self._models else None
        self.recall(index, *found)
        return found

    def recall(self, index: int, digests: Digests, signature: Signature | None) -> None:
        """Take what an earlier reading found."""
        checkpoint = self._source.checkpoints[index]
        self._digests[checkpoint] = digests
        if signature:
            self._signatures[checkpoint] = signature

    def refuse_faults(self, around: int | None = None) -> None:
        """Refuse repeats and checkpoints of another run. With `around`, only that one is set against its neighbours."""
        refuse_repeats(self._digests, "tensors")
        if self._one_run:
            nearby = slice(None) if around is None else slice(max(around - 1, 0), around + 2)
            refuse_strangers(self._source.checkpoints[nearby], self._signatures)

    def say_doubts(self, new: Iterable[int]) -> None:
        """Say what looks wrong with the checkpoints at these indices, but might be right."""
        if self._never_changes():
            steps = [checkpoint.step for checkpoint in self._digests]
            logger.warning(
                "The %d checkpoints from step %d to %d are identical, so they show nothing forming or changing. "
                "Unless training had not yet begun, see that it saved the model that it trained.",
                *(len(steps), min(steps), max(steps)),
            )
        elif self._one_run:
            for doubt in doubts(self._signatures, {self._source.checkpoints[index] for index in new}):
                logger.warning("%s If that is meant, set `one_run: false`.", doubt)

    def _never_changes(self) -> bool:
        """Without a signature, as for files of activations, the files themselves are compared."""
        contents = {
            self._signatures[checkpoint].digest if checkpoint in self._signatures else checkpoint.fingerprint
            for checkpoint in self._digests
        }
        return len(self._digests) > 1 and len(contents) == 1


def check_series(source: Activations) -> None:
    """Open every checkpoint, those on the hub too."""
    indices, check = range(len(source.steps)), WeightCheck(source)
    source.describe(indices)
    for index in source.each(indices, "Checking"):
        check.read(index)
        check.refuse_faults(around=index)
        source.try_out(index)
    check.say_doubts(indices)


def overview(context: StageContext, count: int) -> JobOverview:
    """Describe the job on the first `count` checkpoints, and refuse it if their configs or tokenizers show a fault."""
    source, settings = context.source, context.settings
    source.describe(range(count))
    checkpoints, layout = source.checkpoints[:count], source.layout
    return JobOverview(
        series=pd.DataFrame([{"step": checkpoint.step, "place": checkpoint.place} for checkpoint in checkpoints]),
        about=(
            f"{count} checkpoint(s) from step {checkpoints[0].step} to {checkpoints[-1].step}; {len(layout.names)} "
            f"components, {layout.width:,} wide; {int((source.folds != EXCLUDED).sum()):,} usable tokens from "
            f"{source.table['document'].nunique():,} documents; {settings.features:,} features, {settings.active} "
            f"active; on {source.workspace.device}."
        ),
        seconds={stage: _OVERHEAD * seconds for stage, seconds in _product_seconds(context, count).items() if seconds},
        memory_gb=_LIBRARIES_GB + _memory_bytes(context, count) / GB,
        disk_gb={name: size / GB for name, size in _disk_bytes(context, count).items()},
    )


def _product_seconds(context: StageContext, count: int) -> dict[str, float]:
    """Estimate the time of each stage's matrix products."""
    source, config, settings = context.source, context.config, context.settings
    tokens, features, width = len(source.table), settings.features, source.layout.width
    rate = partial(_seconds_per_operation, source.workspace.device)
    dense = rate(torch.float32, 1024)
    fast = rate(source.workspace.fast_type, 1024)
    sparse = _SPARSE_SLOWDOWN * dense * 2 * settings.active
    forward = rerun = intervene = 0.0
    if isinstance(source, ModelActivations):
        models = source.models
        per_token = 2 * rate(torch.float32, models.d_model) * models.operations(source.context)
        forward = per_token * tokens
        rerun = forward * (1 - _cached_checkpoints(context, count) / count)
        with_head = per_token + 2 * dense * models.d_model * models.vocabulary
        tasks = len(wanted_tasks(config, source.table))
        intervene = count * tasks * _PASSES_PER_TASK * config.intervene.tokens * with_head
    code = min(settings.anchors, count) * (rerun + 2 * fast * (tokens + 256 * settings.rank) * width * settings.rank)
    code += (settings.steps * settings.batch + 4 * tokens) * settings.rank * (2 * fast * features + 4 * sparse)
    code += forward  # the heads' importance
    decoders = count * (rerun + tokens * width * sparse + 24 * dense * features**2 * width)
    return {
        "extract": count * forward,
        "fit": code + decoders + forward,  # labels read the last checkpoint's attention
        "lineage": code + 4 * decoders,
        "intervene": intervene,
        "each backtest cutoff": code + decoders * min(window(1) / count, 1),
    }


def _memory_bytes(context: StageContext, count: int) -> float:
    """The terms of this and of `_disk_bytes` are those of the table in docs/performance.md."""
    source, settings = context.source, context.settings
    tokens, width = len(source.table), source.layout.width
    weights = 4 * source.models.parameters if isinstance(source, ModelActivations) else 0
    movable = min(4 * tokens * settings.rank + 6 * count * settings.features * width, source.workspace.budget / 3)
    edge_steps = count * len(source.layout.names) * settings.features
    return weights + settings.least_memory(width) + movable + 16 * tokens * settings.active + 40 * edge_steps


def _disk_bytes(context: StageContext, count: int) -> dict[str, float]:
    source, settings = context.source, context.settings
    tokens, width = len(source.table), source.layout.width
    decoders = count * settings.features * width
    edge_steps = count * len(source.layout.names) * settings.features
    spillable = 4 * tokens * settings.rank, 16 * decoders
    downloads = sum(checkpoint.size for checkpoint in source.checkpoints[:count] if checkpoint.on_hub)
    return {
        "results": 4 * (1 + _USUAL_DENSITY) * decoders + 8 * tokens * settings.active + 16 * edge_steps,
        "cache": _cached_checkpoints(context, count) * 2 * tokens * width,
        "downloads": min(downloads, (context.config.budget.downloads or math.inf) * GB),
        "temporary": max(size * (size > source.workspace.budget / 3) for size in spillable),
    }


def _cached_checkpoints(context: StageContext, count: int) -> int:
    source = context.source
    if not isinstance(source, ModelActivations):
        return 0
    return min(count, int(context.config.budget.disk * GB // (2 * len(source.table) * source.layout.width)))


def refuse_full_disk(job: JobOverview, store: Store) -> None:
    """The cache gives way, so only the results must fit."""
    free = shutil.disk_usage(store.folder).free + store.used_bytes()
    if job.disk_gb["results"] > free / GB:
        raise InputError(
            f"the results need about {job.disk_gb['results']:.2g} GB, and the disk of {store.folder} "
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
