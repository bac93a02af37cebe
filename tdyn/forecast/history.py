"""All that a forecaster is given: the history up to the cutoff, and a plan of the training to come."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from crosscoders import Layout

TRANSITIONS = 6
"""The models learn from this many of the latest transitions. More would give them more rows, but staler ones."""
LEAST_TRANSITIONS = 3
"""With fewer transitions than this, the default model does not try to learn."""
MEMORY = 4
"""A transition's predictors reach this many checkpoints back from its start. Each adds to what a cutoff reads."""
LONGEST_GAP = 4
"""A transition spans at most this many checkpoints, which bounds a cutoff's cost. Longer horizons are extrapolated."""
LEAST_RATE = 4e-4
"""Features that fire on a smaller share of tokens are too noisy to learn from or to score."""
SURE = 1e-4
"""No forecast comes nearer to 0 or 1, so that one surprise cannot dominate a log loss."""
FLOOR = 0.1
"""A level flattens out below about this share of the threshold, where a measurement is mostly noise."""
THRESHOLD_LEVEL = float(np.log(1 + FLOOR))
_NEAR = 0.7
"""An edge's weight falls by a factor of e over this distance in level, which is about a doubling of strength."""
_LONG_AGO = 1e3
"""A made-up clock starts this late, so that its intervals are all about the same share of the training so far."""


def level_of(strength: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """An edge's level is log(strength + FLOOR), with the strength in units of the threshold."""
    return np.log(strength.clip(0) + FLOOR, dtype=np.float32)


def window(horizon: int) -> int:
    """Count the latest checkpoints that a forecast at this horizon uses."""
    return TRANSITIONS + MEMORY + min(horizon, LONGEST_GAP) - 1


def feature_exposure(
    domain_shares: Float[np.ndarray, "feature domain"],
    clock: Float[np.ndarray, " step"],
    clock_by_domain: Float[np.ndarray, "step domain"],
) -> Float[np.ndarray, "interval feature"]:
    """Weight each interval's mix by where each feature fires, and subtract the mean over the features."""
    exposure = np.diff(clock_by_domain, axis=0) / np.diff(clock).clip(1e-300)[:, None] @ domain_shares.T
    return exposure - exposure.mean(1, keepdims=True)


@dataclass(frozen=True)
class Plan:
    """The training that will have been done by the step to forecast, `horizon` checkpoints on."""

    horizon: int
    clock: float
    clock_by_domain: Float[np.ndarray, " domain"]


@dataclass(frozen=True)
class History:
    """The checkpoints up to and including the cutoff.

    A transition is a pair of them, from an origin to an end that is `gap` checkpoints later.
    """

    layout: Layout
    strength: Float[np.ndarray, "step component feature"]
    """It is in units of the threshold, so an edge is on from 1 up."""
    error: Float[np.ndarray, "step component feature"]
    """This is the standard error of `strength`."""
    direction_change: Float[np.ndarray, "step component feature"]
    """This is how much each direction has changed since the checkpoint before. That of the first step is not used."""
    fvu: Float[np.ndarray, "step component"]
    """It is measured on the held-out tokens."""
    firing_rate: Float[np.ndarray, " feature"]
    domain_shares: Float[np.ndarray, "feature domain"]
    clock: Float[np.ndarray, " step"]
    """This is the amount of training done so far, in the exposure's unit."""
    clock_by_domain: Float[np.ndarray, "step domain"]
    in_sample: bool = True
    """It is true if the strengths come from a code that was fitted to these very checkpoints."""

    def __len__(self) -> int:
        return len(self.strength)

    @property
    def scored(self) -> Bool[np.ndarray, " feature"]:
        return self.firing_rate >= LEAST_RATE

    @cached_property
    def level(self) -> Float[np.ndarray, "step component feature"]:
        return level_of(self.strength)

    @cached_property
    def threshold_weight(self) -> Float[np.ndarray, "step component feature"]:
        """An edge teaches most about switches at the threshold, and nothing if it is not scored."""
        return np.exp(-np.abs(self.level - THRESHOLD_LEVEL) / _NEAR) * (self.scored & (self.error > 0))

    def latest(self, count: int) -> "History":
        names = "strength", "error", "direction_change", "fvu", "clock", "clock_by_domain"
        return replace(self, **{name: getattr(self, name)[-count:] for name in names})

    def without_exposure(self) -> "History":
        """Pretend that the checkpoints are evenly spaced, and that the mix is unknown."""
        return replace(
            self,
            clock=_LONG_AGO + np.arange(len(self)),
            clock_by_domain=np.zeros((len(self), 0)),
            domain_shares=self.domain_shares[:, :0],
        )

    def gap(self, horizon: int) -> int:
        """Choose the length of the transitions that stand for a horizon."""
        return max(min(horizon, LONGEST_GAP, len(self) - LEAST_TRANSITIONS), 1)

    def origins(self, gap: int) -> Int[np.ndarray, " transition"]:
        """List the checkpoints at which transitions of that length start."""
        return np.arange(max(len(self) - gap, 0))

    def plan_between(self, origin: int, end: int) -> Plan:
        """Give the training that did happen in a transition, as a plan made at its origin."""
        return Plan(end - origin, self.clock[end], self.clock_by_domain[end])
