"""What is said of a job before it runs, and the refusal of one that the disk could not hold."""

import math
import shutil
from dataclasses import dataclass
from datetime import timedelta

import pandas as pd

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from crosscoders.runtime import GB
from tdyn.run_folder.store import Store
from tdyn.stages.context import StageContext
from tdyn.stages.cost.seconds import Timing
from tdyn.stages.cost.space import Space
from tdyn.stages.cost.work import Wanted, find_work


@dataclass(frozen=True)
class JobOverview:
    """Its costs are of the work that is left. Times are rough: they count arithmetic, at this device's speed."""

    series: pd.DataFrame
    about: str
    seconds: dict[str, float]
    """It has the stages that have work to do."""
    memory_gb: float
    """This is the host's."""
    disk_gb: dict[str, float]
    gpu_memory_gb: float = 0.0

    @property
    def cost(self) -> str:
        if not self.seconds:
            return "Every stage is finished."
        times = ", ".join(f"{stage} {_rounded(seconds)}" for stage, seconds in self.seconds.items())
        gpu = f", and {_gigabytes(self.gpu_memory_gb)} GB on the GPU" * bool(self.gpu_memory_gb)
        disk = ", ".join(f"{name} {_gigabytes(size)}" for name, size in self.disk_gb.items() if size)
        return f"Estimated time: {times}. Memory: {_gigabytes(self.memory_gb)} GB{gpu}. Disk in GB: {disk or 0}."

    @property
    def needed_disk(self) -> float:
        """These bytes must be free. The cache takes only what they leave."""
        return (self.disk_gb["results"] + self.disk_gb["temporary"]) * GB

    def __str__(self) -> str:
        return f"{self.series.to_string(index=False)}\n{self.about}\n{self.cost}"


def _rounded(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(float(f"{seconds:.2g}"))))


def _gigabytes(size: float) -> str:
    return f"{size:.2g}" if size < 10 else f"{size:.0f}"


def overview(context: StageContext, wanted: Wanted) -> JobOverview:
    """Describe the job, and refuse it if its checkpoints' configs or tokenizers show a fault."""
    source, settings, count = context.source, context.settings, wanted.count(context.source.steps)
    with context.catalog.leader_first():
        source.describe(range(count))
    work = find_work(context, wanted)
    space, on_gpu = Space(context, work), source.workspace.device.type != "cpu"
    checkpoints, layout = source.checkpoints[:count], source.layout
    return JobOverview(
        series=pd.DataFrame([{"step": checkpoint.step, "place": checkpoint.place} for checkpoint in checkpoints]),
        about=(
            f"{count} checkpoint(s) from step {checkpoints[0].step} to {checkpoints[-1].step}; {len(layout.names)} "
            f"components, {layout.width:,} wide; {int((source.folds != EXCLUDED).sum()):,} usable tokens from "
            f"{source.table['document'].nunique():,} documents; {settings.features:,} features, {settings.active} "
            f"active; on {source.workspace.device}."
        ),
        seconds=Timing(context, work, space.cached_checkpoints).by_stage(),
        memory_gb=(space.on_host + space.on_device * (not on_gpu)) / GB,
        disk_gb={name: getattr(space, name) / GB for name in ("results", "cache", "downloads", "temporary")},
        gpu_memory_gb=space.on_device * on_gpu / GB,
    )


def refuse_full_disk(job: JobOverview, store: Store) -> None:
    free = shutil.disk_usage(store.folder).free
    if job.needed_disk > free:
        results, temporary, cached = job.disk_gb["results"], job.disk_gb["temporary"], store.cached_bytes() / GB
        raise InputError(
            f"the results need about {_gigabytes(results)} GB"
            + f" and temporary files {_gigabytes(temporary)}" * bool(temporary)
            + f", and the disk of {store.folder} has {_gigabytes(free / GB)}"
            + f": deleting the `cache` in it would free {_gigabytes(cached)}" * bool(cached)
        )
