"""Histories that put a forecast to the test."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from tdyn.forecast.history import FLOOR, History

_RECENT = 3
"""This many of the latest changes set the size of a walk's steps. More would be steadier, but staler."""
_WALK_ERROR = 0.1
"""A walk is not measured, so its strengths are given this relative standard error."""


def random_walk(
    history: History, ahead: int, seed: list[int]
) -> tuple[History, Float[np.ndarray, "component feature"]]:
    """Draw a history in which every level walks alone with no drift, and the strengths `ahead` steps after it.

    It starts from the cutoff's levels, and takes normal steps with the mean absolute size of the latest changes.
    """
    recent = history.latest(_RECENT + 1)
    mean_change = np.average(np.abs(np.diff(recent.level, axis=0)), weights=recent.threshold_weight[:-1] + 1e-9)
    step_size = np.float32(mean_change * (np.pi / 2) ** 0.5)
    steps = np.random.default_rng(seed).standard_normal((len(history) + ahead, *recent.level.shape[1:]), np.float32)
    strength = np.exp(history.level[-1] + step_size * steps.cumsum(0)) - np.float32(FLOOR)
    past = strength[: len(history)]
    walk = replace(
        history,
        strength=past,
        error=_WALK_ERROR * (past + FLOOR),
        direction_change=np.zeros_like(past),
        in_sample=False,
    )
    return walk, strength[-1]


def on_half(history: History, split_half_deviation: Float[np.ndarray, "step component feature"]) -> History:
    """Give the history as one half of the documents measures it. The other half measures strength − the deviation."""
    return replace(history, strength=history.strength + split_half_deviation, error=history.error * 2**0.5)
