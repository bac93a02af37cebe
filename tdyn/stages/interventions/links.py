"""The part of the intervene stage that finds what components read."""

import pandas as pd

from tdyn.causal.ablation import TaskRunners
from tdyn.causal.circuits.links import as_links, confirm_links, leading_links, links_to_follow, patch_features
from tdyn.causal.circuits.paths import Link, PathPatcher

_MORE_AT_THE_END = 3
"""The last checkpoint decides which links are followed through the series, so it patches this many times more."""


def measure_links(runners: TaskRunners, count: int, coverage: pd.DataFrame, final: pd.DataFrame | None) -> pd.DataFrame:
    """Make one task's rows of `links`. `coverage` is its own at this step. `final` has the last step's links, if known.

    At the last step each component with a clear effect has its largest input patched.
    """
    screened = PathPatcher(runners.screen).screen()
    if final is None:
        clear = coverage["component"][coverage["coverage"].notna()]
        chosen = leading_links(screened, _MORE_AT_THE_END * count, clear.tolist())
    else:
        chosen = [*leading_links(screened, count), *followed_links(final, runners.task.name)]
    return confirm_links(screened, PathPatcher(runners.test), chosen, runners.task.floor)


def measure_link_features(runners: TaskRunners, final: pd.DataFrame) -> pd.DataFrame:
    """Patch the leading features of the last step's links that are followed on this task."""
    links = followed_links(final, runners.task.name)
    return patch_features(PathPatcher(runners.screen), PathPatcher(runners.test), links, runners.task.floor)


def followed_links(final: pd.DataFrame, task: str) -> list[Link]:
    followed = links_to_follow(final)
    return as_links(followed[followed["task"] == task])
