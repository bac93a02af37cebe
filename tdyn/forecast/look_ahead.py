"""What short trainings of the latest checkpoints add to the history. They arrive here as changes of level."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

STEADY_LOOK_AHEADS = 3
"""One is from the cutoff. That before it is rehearsed against what happened, and each has the one before as control."""
_TREND = 0.8
"""The network's own forecast keeps this weight, since a look-ahead foresees part of the same change."""
_RISE = 0.3
"""The code has not seen a look-ahead either, so that shows most of the rise that the default model corrects for."""
_USUAL_WEIGHTS, _WEIGHT_PRECISION = np.array([0.5, -0.17]), 0.1
"""The rehearsal shrinks the weights of a look-ahead and its control towards the first, as strongly as the second."""
_WILDEST = 6
"""In the rehearsal, changes are clipped at this many widths, so that a few outliers cannot steer it."""
_SHOCK_SIZE, _SHOCK_WEIGHTS = 0.06, (0.45, 1.8)
"""A brief look-ahead overstates a sudden shock, such as new text, and understates slow forgetting. So a shock is
weighted to have about this mean size, within these bounds. Both were chosen on reference run a."""
_SHOCK_DOUBT = 0.45
"""A foreseen shock adds this share of its size to the width."""


@dataclass(frozen=True)
class LookAhead:
    """The look-aheads that bear on one plan."""

    steady: Float[np.ndarray, "origin component feature"]
    """Each of the latest checkpoints, the cutoff last, was trained on as it had been trained before."""
    planned: Float[np.ndarray, "component feature"] | None
    """The cutoff was trained as the plan says. It is None if the plan goes on as before."""
    coverage: float
    """Each saw this share of the tokens of a real interval between checkpoints."""
    ablated: Bool[np.ndarray, " component"]
    intervenes: bool
    """The plan freezes, ablates or adds text, of which the history can say nothing."""
    only_freezes: bool = False
    """It trains on as before, but for what it freezes."""


class Rehearsal(NamedTuple):
    """The transition into the cutoff, with what the history alone makes of it."""

    change: Float[np.ndarray, "component feature"]
    centre: Float[np.ndarray, "component feature"]
    width: Float[np.ndarray, "component feature"]
    weight: Float[np.ndarray, "component feature"]


class Foresight(NamedTuple):
    """How look-aheads alter a forecast of each edge's change of level. The defaults alter nothing."""

    shift: Float[np.ndarray, "component feature"] | float = 0.0
    trend: float = 1.0
    """The network's centre is multiplied by this."""
    rise: float = 1.0
    """This share of the base variance still counts towards the rise that a code which has seen the history hides."""
    base: Float[np.ndarray, "component 1"] | float = 1.0
    """The two parts of the variance are multiplied by this and the next."""
    mix_change: Float[np.ndarray, "component 1"] | float = 1.0
    added_variance: Float[np.ndarray, "component feature"] | float = 0.0


def foresee(
    look_ahead: LookAhead, weight: Float[np.ndarray, "component feature"], rehearsal: Rehearsal | None, amount: float
) -> Foresight:
    """`weight` picks the edges near the threshold. `amount`, from 0 to 1, says how much of an interval is planned."""
    steady = look_ahead.steady
    foresight, weights = Foresight(), _USUAL_WEIGHTS
    if rehearsal and len(steady) > 1:
        controlled = steady if len(steady) == STEADY_LOOK_AHEADS else np.concatenate([0 * steady[:1], steady])
        weights, left = _rehearse(controlled[:2][::-1], rehearsal)
        shift = np.tensordot(weights[: len(steady) - 1], steady[::-1][: len(steady) - 1], 1)
        foresight = Foresight(amount * shift, _TREND, _RISE, base=left**2)
    if look_ahead.planned is None:
        return foresight

    def size(changes: Float[np.ndarray, "component feature"]) -> Float[np.ndarray, "component 1"]:
        return np.average(np.abs(changes), axis=1, weights=weight + 1e-9, keepdims=True)

    # A component that the plan slows, as by freezing it, keeps that much less of its usual movement.
    pace = np.minimum((size(look_ahead.planned) + 1e-6) / (size(steady[-1]) + 1e-6), 1)
    shock = (look_ahead.planned - pace * steady[-1]) * ~look_ahead.ablated[:, None]
    if look_ahead.only_freezes:
        # No new pull acts on the weights, so this look-ahead is worth what a steady one is.
        return foresight._replace(
            shift=pace * foresight.shift + amount * weights[0] * shock, base=pace**2 * foresight.base
        )
    brevity = 1 - look_ahead.coverage**0.5
    gain = np.clip(_SHOCK_SIZE / (size(shock).mean() + 1e-9), *_SHOCK_WEIGHTS) ** brevity
    shock = shock * gain * (1 if look_ahead.ablated.any() else amount)
    return Foresight(
        shift=pace * foresight.shift + shock,
        trend=foresight.trend,
        rise=foresight.rise,
        base=pace**2 * foresight.base,
        mix_change=pace**2 * brevity,
        added_variance=_SHOCK_DOUBT**2 * (shock**2 + size(shock) ** 2) / 2,
    )


def _rehearse(
    look_aheads: Float[np.ndarray, "2 component feature"], rehearsal: Rehearsal
) -> tuple[Float[np.ndarray, "2"], float]:
    """Regress what happened on a look-ahead and its control, and give the share of the history's miss that is left.

    Look-aheads on text unlike the real training's get little weight, or only their difference does.
    """
    weight, width = rehearsal.weight.ravel() / rehearsal.weight.sum(), rehearsal.width + 1e-9
    inputs = (look_aheads / width).clip(-_WILDEST, _WILDEST).reshape(2, -1)
    miss = ((rehearsal.change - _TREND * rehearsal.centre) / width).clip(-_WILDEST, _WILDEST).ravel()
    gram = (inputs * weight) @ inputs.T + _WEIGHT_PRECISION * np.eye(2)
    weights = np.linalg.solve(gram, (inputs * weight) @ miss + _WEIGHT_PRECISION * _USUAL_WEIGHTS)
    return weights, min(float(np.abs(miss - weights @ inputs) @ weight / max(np.abs(miss) @ weight, 1e-9)), 1)
