"""From per-example changes in loss to intervals and verdicts."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

_RESAMPLES = 1000
_FALSE_DISCOVERY_RATE = 0.05
_LEAST_READABLE = 0.25


@dataclass(frozen=True)
class Estimate:
    """Its figures are numbers, or arrays of them."""

    effect: Any
    error: Any
    examples: int
    share: float = 1
    """Of the error rate, where this is one of several looks."""

    @cached_property
    def _margin(self) -> Any:
        return stats.t.ppf(1 - 0.025 * self.share, self.examples - 1) * self.error

    @property
    def low(self) -> Any:
        return self.effect - self._margin

    @property
    def high(self) -> Any:
        return self.effect + self._margin

    def p_above(self, floor: float) -> Any:
        """The p-value against the effect being at most `floor`."""
        tail = stats.t.sf((self.effect - floor) / np.maximum(self.error, 1e-30), self.examples - 1)
        return np.minimum(tail / self.share, 1)


def estimate(changes: np.ndarray, sizes: np.ndarray, share: float = 1) -> Estimate:
    """The [..., example] changes per unit of size, with the standard error of a bootstrap over examples."""
    # In torch, because NumPy's threads would spin against those of the forward passes.
    values = torch.from_numpy(changes)
    variance = torch.linalg.vecdot(values @ _resampling_covariance(tuple(sizes)), values).clamp_min(0)
    return Estimate(changes.sum(-1) / sizes.sum(), np.sqrt(variance.numpy()), len(sizes), share)


@lru_cache(32)
def _resampling_covariance(sizes: tuple[float, ...]) -> torch.Tensor:
    """A resample's estimate is linear in the changes, so one covariance of its weights serves all of them."""
    count = len(sizes)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return torch.from_numpy(draws / (draws @ sizes)[:, None]).T.cov() * count / (count - 1)


def is_removable(effects: pd.DataFrame) -> pd.Series:
    """An unreadable or steady feature is barely removed, so its small effect proves nothing."""
    return (effects["readable"] >= _LEAST_READABLE) & ~effects["steady"]


def is_idle(effects: pd.DataFrame) -> pd.Series:
    return (effects["low"] > -effects["floor"]) & (effects["high"] < effects["floor"]) & is_removable(effects)


def add_verdicts(effects: pd.DataFrame) -> pd.DataFrame:
    """Only exact ablation can say `used`. False discoveries are controlled within each task."""
    exact = effects[effects["method"] == "exact"]
    adjusted = exact.groupby("task")["p_value"].transform(stats.false_discovery_control)
    verdicts = pd.Series(np.where(is_idle(effects), "idle", "undecided"), effects.index, dtype="str")
    verdicts[exact.index[(adjusted <= _FALSE_DISCOVERY_RATE) & (exact["low"] > exact["floor"])]] = "used"
    return effects.assign(verdict=verdicts)
