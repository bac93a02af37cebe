"""Measuring what came of a forecast, with the cutoff's code and no prior."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crosscoders.data import ActivationStats
from crosscoders.strength import StrengthMeter


@dataclass(frozen=True)
class Outcome:
    strength: np.ndarray
    """[component, feature], in units of the threshold."""
    split_half_deviation: np.ndarray
    fvu: np.ndarray
    """[component]"""


def observe(meter: StrengthMeter, index: int, stats: ActivationStats, threshold: float) -> Outcome:
    found = meter.without_sinks(stats).measure_series({index: stats})
    strength, split_half_deviation = (
        each[0].numpy() / threshold for each in (found.strength.value, found.strength.split_half_deviation)
    )
    return Outcome(strength, split_half_deviation, found.fvu[0].numpy())


@dataclass(frozen=True)
class PredictionTable:
    """Sets one forecast's arrays beside their outcomes, in rows."""

    cutoff: int
    horizon: int
    step: int
    components: list[str]
    scored: np.ndarray
    threshold: float

    @property
    def _keys(self) -> dict[str, int]:
        return {"cutoff": self.cutoff, "horizon": self.horizon, "step": self.step}

    def edges(self, before: np.ndarray, after: np.ndarray, forecasts: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """A row per scored edge, from strengths in units of the threshold."""
        component, feature = np.nonzero(np.broadcast_to(self.scored, before.shape))
        columns = {
            "strength": before * self.threshold,
            "later_strength": after * self.threshold,
            "was": before >= 1,
            "outcome": after >= 1,
            **{name: values.astype(np.float32) for name, values in forecasts.items()},
        }
        rows = {"component": np.array(self.components)[component], "feature": feature}
        return pd.DataFrame(self._keys | rows | {name: each[component, feature] for name, each in columns.items()})

    def novelty(self, expected: np.ndarray, rise: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(self._keys | {"component": self.components, "expected": expected, "rise": rise})
