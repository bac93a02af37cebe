"""Histories that put a forecast to the test."""

from dataclasses import replace

import numpy as np

from tdyn.forecast.history import FLOOR, History

_RECENT = 3


def random_walk(history: History, ahead: int, seed: list[int]) -> tuple[History, np.ndarray]:
    """A history in which every level walks alone with no drift, and the strengths `ahead` steps after it.

    It starts from the cutoff's levels, and takes steps of the size of the latest ones.
    """
    recent = history.latest(_RECENT + 1)
    size = (
        np.average(np.abs(np.diff(recent.level, axis=0)), weights=recent.threshold_weight[:-1] + 1e-9)
        * (np.pi / 2) ** 0.5
    )
    steps = np.random.default_rng(seed).standard_normal((len(history) + ahead, *recent.level.shape[1:]), np.float32)
    strength = np.exp(history.level[-1] + np.float32(size) * steps.cumsum(0)) - np.float32(FLOOR)
    past = strength[: len(history)]
    return replace(
        history, strength=past, error=0.1 * (past + FLOOR), direction_change=np.zeros_like(past), in_sample=False
    ), strength[-1]


def on_half(history: History, split_half_deviation: np.ndarray) -> History:
    """As measured on one half of the documents. The other half measures strength − half_gap."""
    return replace(history, strength=history.strength + split_half_deviation, error=history.error * 2**0.5)
