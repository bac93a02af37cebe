"""Presence: the probability that an edge's true strength is at least the threshold."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from crosscoders.evidence import StrengthDensity
from crosscoders.layout import Layout
from crosscoders.prior import MaskModel, Prior
from crosscoders.strength import Strength

_POWERS = (1.0, 0.8, 0.6, 0.4)
_FEATURES_FOR_PRIOR, _FEATURES_FOR_POWER = 1024, 192


@dataclass(frozen=True)
class Presence:
    probability: Tensor
    """[step, component, feature], smoothed: it has read every checkpoint."""
    prior: Prior
    power: float
    """What the likelihood was raised to."""


def infer_presence(
    strength: Strength,
    threshold: float,
    layout: Layout,
    intervals: Tensor,
    hierarchy: bool,
    generator: torch.Generator,
    device: torch.device,
) -> Presence:
    """`intervals` is the training exposure between consecutive checkpoints, in any unit."""
    measured = (strength.value != 0) | (strength.error != 0)
    live = measured.any(0).any(0).nonzero()[:, 0]
    live = live[torch.randperm(len(live), generator=generator)]
    value, error, gap = (each[..., live].to(device) / threshold for each in vars(strength).values())
    density = StrengthDensity.fit(value, error, generator)
    model = MaskModel(layout, intervals, device)

    few = (..., slice(_FEATURES_FOR_POWER))
    halves = [density.evidence(value[few] + sign * gap[few], error[few] * 2**0.5) for sign in (1, -1)]
    power = _choose_power(model, halves[0], halves[1], hierarchy)
    evidence = power * density.evidence(value, error)
    prior = model.learn(evidence[..., :_FEATURES_FOR_PRIOR], hierarchy)
    probability = torch.zeros_like(strength.value)
    probability[..., live] = model.presence(evidence, prior).cpu()
    return Presence(probability * measured, prior, power)


def _choose_power(model: MaskModel, first: Tensor, second: Tensor, hierarchy: bool) -> float:
    """The power under which one half of the documents best predicts the other half's evidence.

    One probe serves all checkpoints, so its errors recur, and a chain would count them again each time.
    """
    prior = model.learn(first, hierarchy)

    def score(power: float) -> float:
        log_odds = model.presence(power * first, prior).logit(eps=1e-6)
        return float((softplus(log_odds + second) - softplus(log_odds)).mean())

    return max(_POWERS, key=score)
