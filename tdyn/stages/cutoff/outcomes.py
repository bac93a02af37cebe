"""Measuring what came of a forecast, with the cutoff's code and no prior."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from crosscoders.data import ActivationStats
from crosscoders.strength import StrengthMeter


@dataclass(frozen=True)
class Outcome:
    strength: Float[np.ndarray, "component feature"]
    """This and the next are in units of the threshold."""
    split_half_deviation: Float[np.ndarray, "component feature"]
    fvu: Float[np.ndarray, " component"]


def observe(meter: StrengthMeter, index: int, stats: ActivationStats, threshold: float) -> Outcome:
    measured = meter.without_sinks(stats).measure_series({index: stats})
    return Outcome(
        strength=measured.strength.value[0].numpy() / threshold,
        split_half_deviation=measured.strength.split_half_deviation[0].numpy() / threshold,
        fvu=measured.fvu[0].numpy(),
    )


@dataclass(frozen=True)
class PredictionTable:
    """Sets one forecast's arrays beside their outcomes, in rows."""

    cutoff: int
    horizon: int
    step: int
    components: list[str]
    scored: Bool[np.ndarray, " feature"]
    threshold: float

    @property
    def _keys(self) -> dict[str, int]:
        return {"cutoff": self.cutoff, "horizon": self.horizon, "step": self.step}

    def edges(
        self,
        before: Float[np.ndarray, "component feature"],
        after: Float[np.ndarray, "component feature"],
        forecasts: Mapping[str, Float[np.ndarray, "component feature"]],
    ) -> pd.DataFrame:
        """Make a row for each scored edge, from strengths in units of the threshold."""
        component, feature = np.nonzero(np.broadcast_to(self.scored, before.shape))
        columns = {
            "strength": before * self.threshold,
            "later_strength": after * self.threshold,
            "was": before >= 1,
            "outcome": after >= 1,
            **{name: values.astype(np.float32) for name, values in forecasts.items()},
        }
        rows = {"component": np.array(self.components)[component], "feature": feature}
        return pd.DataFrame(self._keys | rows | {name: array[component, feature] for name, array in columns.items()})

    def novelty(self, expected: Float[np.ndarray, " component"], rise: Float[np.ndarray, " component"]) -> pd.DataFrame:
        return pd.DataFrame(self._keys | {"component": self.components, "expected": expected, "rise": rise})
