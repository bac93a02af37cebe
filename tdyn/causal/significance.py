"""From per-example changes in loss to intervals and verdicts."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Real
from scipy import stats
from torch import Tensor

_RESAMPLES = 1000
"""More resamples would steady the standard error, and cost time once for each set of examples."""
_TAIL = 0.025
"""Each side of a 95% interval leaves out this much."""
_FALSE_DISCOVERY_RATE = 0.05
"""At this conventional level, about one in twenty of a task's `used` verdicts may be false."""
_LEAST_READABLE = 0.25
"""The readout must explain this share of a feature before it can be idle. More would leave more undecided."""
_LEAST_FIRINGS = 5
"""An interval needs this many examples in which the feature fires. More would leave more undecided."""


@dataclass(frozen=True)
class Estimate:
    """An effect with its 95% t interval, from `low` to `high`. The figures are numbers, or arrays of them."""

    effect: Any
    error: Any
    """This is the effect's standard error."""
    examples: int
    share: float = 1
    """Where this is one of several looks at the data, it spends this share of the error rate."""

    @cached_property
    def _margin(self) -> Any:
        return stats.t.ppf(1 - _TAIL * self.share, self.examples - 1) * self.error

    @property
    def low(self) -> Any:
        return self.effect - self._margin

    @property
    def high(self) -> Any:
        return self.effect + self._margin

    def p_above(self, floor: float) -> Any:
        """Give the p-value against the effect being at most `floor`."""
        tail = stats.t.sf((self.effect - floor) / np.maximum(self.error, 1e-30), self.examples - 1)
        return np.minimum(tail / self.share, 1)


def estimate(
    changes: Float[np.ndarray, "*batch example"], sizes: Real[np.ndarray, " example"], share: float = 1
) -> Estimate:
    """Estimate Σ changes / Σ sizes, with the standard error of a bootstrap over examples.

    `share` is the part of the error rate that the interval spends, which by default is all of it.
    """
    # This is done in torch, because NumPy's threads would spin against those of the forward passes.
    values = torch.from_numpy(changes)
    variance = torch.linalg.vecdot(values @ _resampling_covariance(tuple(sizes)), values).clamp_min(0)
    return Estimate(changes.sum(-1) / sizes.sum(), np.sqrt(variance.numpy()), len(sizes), share)


@lru_cache(32)
def _resampling_covariance(sizes: tuple[float, ...]) -> Float[Tensor, "example example"]:
    """A resample's estimate is linear in the changes, so one covariance of its weights serves all of them."""
    count = len(sizes)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return torch.from_numpy(draws / (draws @ sizes)[:, None]).T.cov() * count / (count - 1)


def is_rare(fires: Bool[np.ndarray, "feature example"]) -> Bool[np.ndarray, " feature"]:
    """Say whether a feature fires in too few examples for them to show that its effect is small.

    A bootstrap sees only the examples that it has, so it gives [0, 0] to a feature that fires in none of them.
    """
    return fires.sum(-1) < min(_LEAST_FIRINGS, fires.shape[-1])


def unseen_effect(changes: Float[np.ndarray, "edge example"], sizes: Real[np.ndarray, " example"]) -> float:
    """Give the effect of a kind of example that these may have missed, if it matters as much as any edge does in one.

    A kind that makes up more than the share 1 − 0.025^(1/n) of all examples would hardly be missing from n of them.
    """
    return float((1 - _TAIL ** (1 / len(sizes))) * np.abs(changes).max(initial=0) / sizes.mean())


def is_unseen(effects: pd.DataFrame) -> pd.Series:
    """An effect is unseen if its feature is rare, unless the examples show even so that it is beyond the floor.

    A stored table may lack `rare`, in some rows or in all, and those are not unseen.
    """
    rare = effects.reindex(columns=["rare"])["rare"].astype("boolean").fillna(False).astype(bool)
    return rare & (effects["low"] <= effects["floor"]) & (effects["high"] >= -effects["floor"])


def allow_for_unseen(effects: pd.DataFrame, margin: float) -> pd.DataFrame:
    """Widen the intervals of unseen effects by the margin, and at least to ± the floor, so that none is idle."""
    unseen = is_unseen(effects)
    return effects.assign(
        low=effects["low"].mask(unseen, np.minimum(effects["low"] - margin, -effects["floor"])),
        high=effects["high"].mask(unseen, np.maximum(effects["high"] + margin, effects["floor"])),
    )


def is_removable(effects: pd.DataFrame) -> pd.Series:
    """An unreadable or steady feature is barely removed, so its small effect proves nothing."""
    return (effects["readable"] >= _LEAST_READABLE) & ~effects["steady"]


def is_idle(effects: pd.DataFrame) -> pd.Series:
    """An edge is idle if it can be removed, and the interval of its effect lies inside ± the floor.

    That of a rare feature never does: see `allow_for_unseen`.
    """
    return (effects["low"] > -effects["floor"]) & (effects["high"] < effects["floor"]) & is_removable(effects)


def add_verdicts(effects: pd.DataFrame) -> pd.DataFrame:
    """Add the column `verdict`, which is `used`, `idle` or `undecided`.

    Only exact ablation can say `used`. The interval must lie above the floor, and the p-value must pass the
    Benjamini-Hochberg procedure within the task.
    """
    exact = effects[effects["method"] == "exact"]
    adjusted = exact.groupby("task")["p_value"].transform(stats.false_discovery_control)
    verdicts = pd.Series(np.where(is_idle(effects), "idle", "undecided"), effects.index, dtype="str")
    verdicts[exact.index[(adjusted <= _FALSE_DISCOVERY_RATE) & (exact["low"] > exact["floor"])]] = "used"
    return effects.assign(verdict=verdicts)
