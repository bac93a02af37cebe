"""All that a forecaster is given."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from crosscoders import Layout

TRANSITIONS, LEAST_TRANSITIONS = 6, 3
"""How many of the latest ones are learned from, and how many are needed."""
MEMORY = 4
"""How many checkpoints before the start of a transition its inputs reach."""
LONGEST_GAP = 4
"""The most checkpoints that a transition spans. Longer horizons are extrapolated."""
LEAST_RATE = 4e-4
"""Features that fire on fewer tokens than this are neither learned from nor scored."""
SURE = 1e-4
"""No forecast comes nearer to 0 or 1."""
FLOOR, _NEAR = 0.1, 0.7
_LONG_AGO = 1e3
THRESHOLD_LEVEL = float(np.log(1 + FLOOR))


def window(horizon: int) -> int:
    """How many of the latest checkpoints a forecast uses."""
    return TRANSITIONS + MEMORY + min(horizon, LONGEST_GAP) - 1


def feature_exposure(domain_shares: np.ndarray, clock: np.ndarray, clock_by_domain: np.ndarray) -> np.ndarray:
    """[interval, feature]: the mix, weighted by where each feature fires, less the features' mean."""
    exposure = np.diff(clock_by_domain, axis=0) / np.diff(clock).clip(1e-300)[:, None] @ domain_shares.T
    return exposure - exposure.mean(1, keepdims=True)


@dataclass(frozen=True)
class Plan:
    """The training that will have been done by the step to forecast, `horizon` checkpoints on."""

    horizon: int
    clock: float
    clock_by_domain: np.ndarray


@dataclass(frozen=True)
class History:
    """The checkpoints up to and including the cutoff."""

    layout: Layout
    strength: np.ndarray
    """[step, component, feature], in units of the threshold."""
    error: np.ndarray
    direction_change: np.ndarray
    """How much each direction has changed since the checkpoint before. That of the first step is not used."""
    fvu: np.ndarray
    """[step, component], held out."""
    firing_rate: np.ndarray
    """[feature]"""
    domain_shares: np.ndarray
    """[feature, domain]"""
    clock: np.ndarray
    """[step]: the training done so far."""
    clock_by_domain: np.ndarray
    """[step, domain]"""
    in_sample: bool = True
    """Whether the strengths come from a code that was fitted to these very checkpoints."""

    def __len__(self) -> int:
        return len(self.strength)

    @property
    def scored(self) -> np.ndarray:
        return self.firing_rate >= LEAST_RATE

    @cached_property
    def level(self) -> np.ndarray:
        """Log strength, levelling off far below the threshold, where a measurement is mostly noise."""
        return np.log(self.strength.clip(0) + FLOOR, dtype=np.float32)

    @cached_property
    def threshold_weight(self) -> np.ndarray:
        """How much an edge has to teach about switches: most at the threshold, and nothing if it is not scored."""
        return np.exp(-np.abs(self.level - THRESHOLD_LEVEL) / _NEAR) * (self.scored & (self.error > 0))

    def latest(self, count: int) -> "History":
        names = "strength", "error", "direction_change", "fvu", "clock", "clock_by_domain"
        return replace(self, **{name: getattr(self, name)[-count:] for name in names})

    def without_exposure(self) -> "History":
        """As if the checkpoints were evenly spaced, and the mix unknown."""
        clock, domains = _LONG_AGO + np.arange(len(self)), np.zeros((len(self), 0))
        return replace(self, clock=clock, clock_by_domain=domains, domain_shares=self.domain_shares[:, :0])

    def gap(self, horizon: int) -> int:
        """The length of the transitions that stand for a horizon."""
        return max(min(horizon, LONGEST_GAP, len(self) - LEAST_TRANSITIONS), 1)

    def origins(self, gap: int) -> np.ndarray:
        """Where transitions of that length start."""
        return np.arange(max(len(self) - gap, 0))

    def plan_between(self, origin: int, end: int) -> Plan:
        return Plan(end - origin, self.clock[end], self.clock_by_domain[end])
