"""The part of the intervene stage that finds what components read."""

from collections.abc import Sequence

import pandas as pd

from tdyn.causal.ablation import AblationRunner, CheckpointDecoders
from tdyn.causal.circuits.links import as_links, confirm_links, leading_links, links_to_follow, patch_features
from tdyn.causal.circuits.paths import PathPatcher
from tdyn.causal.tasks.task import Task
from tdyn.model.hooked import HookedCheckpoint
from tdyn.run_folder.pieces.tables import stack_tables

_MORE_AT_THE_END = 3
"""The last checkpoint decides which links are followed through the series, so it patches this many times more."""


def measure_links(
    hooked: HookedCheckpoint,
    decoders: CheckpointDecoders,
    tasks: Sequence[Task],
    step: int,
    count: int,
    coverage: pd.DataFrame,
    final: pd.DataFrame | None,
) -> dict[str, pd.DataFrame]:
    """Make the tables `links` and `features`. `coverage` is this step's. `final` has the last one's links, if known.

    At the last step each component with a clear effect has its largest input patched, and the links that are followed
    have their leading features patched too.
    """
    followed = None if final is None else links_to_follow(final)

    def patchers(task: Task) -> tuple[PathPatcher, PathPatcher]:
        screening, test = (AblationRunner(hooked, decoders, each, task.config.to) for each in (task.screen, task.test))
        return PathPatcher(screening), PathPatcher(test)

    def of_task(task: Task) -> pd.DataFrame:
        screening, test = patchers(task)
        screened = screening.screen()
        if followed is None:
            clear = coverage["component"][(coverage["task"] == task.name) & coverage["coverage"].notna()]
            chosen = leading_links(screened, _MORE_AT_THE_END * count, clear.tolist())
        else:
            chosen = [*leading_links(screened, count), *as_links(followed[followed["task"] == task.name])]
        return confirm_links(screened, test, chosen, task.floor)

    links = stack_tables({task.name: of_task(task) for task in tasks}, step)
    if final is not None:
        return {"links": links}
    leading = links_to_follow(links)
    features = {
        task.name: patch_features(*patchers(task), as_links(leading[leading["task"] == task.name]), task.floor)
        for task in tasks
    }
    return {"links": links, "features": stack_tables(features, step)}
