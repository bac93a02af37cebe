"""From per-sequence changes in loss to intervals and verdicts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

_RESAMPLES = 1000
_FALSE_DISCOVERY_RATE = 0.05
_LEAST_READABLE = 0.25


@dataclass(frozen=True)
class Estimate:
    effect: float
    error: float
    sequences: int

    @property
    def interval(self) -> tuple[float, float]:
        margin = stats.t.ppf(0.975, self.sequences - 1) * self.error
        return self.effect - margin, self.effect + margin

    def p_above(self, floor: float) -> float:
        """The p-value against the effect being at most `floor`."""
        return float(stats.t.sf((self.effect - floor) / max(self.error, 1e-30), self.sequences - 1))


def estimate(changes: np.ndarray, tokens: np.ndarray) -> Estimate:
    """The change per token, with its standard error from a bootstrap over sequences."""
    draws = np.random.default_rng(0).integers(len(changes), size=(_RESAMPLES, len(changes)))
    spread = (changes[draws].sum(1) / tokens[draws].sum(1)).std() * (len(changes) / (len(changes) - 1)) ** 0.5
    return Estimate(float(changes.sum() / tokens.sum()), float(spread), len(changes))


def add_verdicts(effects: pd.DataFrame, floor: float) -> pd.DataFrame:
    """Only exact ablation decides. False discoveries are controlled within each task."""
    exact = effects[effects["method"] == "exact"]
    adjusted = exact.groupby("task")["p_value"].transform(stats.false_discovery_control)
    # A feature that cannot be read is barely removed, so its small effect proves nothing.
    idle = (exact["low"] > -floor) & (exact["high"] < floor) & (exact["readable"] >= _LEAST_READABLE)
    verdicts = pd.Series("undecided", effects.index)
    verdicts[exact.index[idle]] = "idle"
    verdicts[exact.index[(adjusted <= _FALSE_DISCOVERY_RATE) & (exact["low"] > floor)]] = "used"
    return effects.assign(verdict=verdicts)
