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
_WARPS = (1.0, 0.5, 0.25)
_FEATURES_FOR_PRIOR, _FEATURES_FOR_CHOICES = 1024, 128


@dataclass(frozen=True)
class Presence:
    probability: Tensor
    """[step, component, feature], smoothed: it has read every checkpoint."""
    prior: Prior
    power: float
    """What the likelihood was raised to."""
    warp: float
    """The chain's clock is exposure to this power. Below 1, a token counts for more early in training."""


def infer_presence(
    strength: Strength,
    threshold: float,
    layout: Layout,
    exposure: Tensor,
    hierarchy: bool,
    generator: torch.Generator,
    device: torch.device,
) -> Presence:
    """`exposure` is the training done by each checkpoint, in any unit."""
    measured = (strength.value != 0) | (strength.error != 0)
    live = measured.any(0).any(0).nonzero()[:, 0]
    live = live[torch.randperm(len(live), generator=generator)]
    value, error, gap = (each[..., live].to(device) / threshold for each in vars(strength).values())
    density = StrengthDensity.fit(value, error, generator)

    few = (..., slice(_FEATURES_FOR_CHOICES))
    halves = [density.evidence(value[few] + sign * gap[few], error[few] * 2**0.5) for sign in (1, -1)]
    models = {warp: MaskModel(layout, (exposure**warp).diff(), device) for warp in _WARPS}
    learned = {warp: model.learn(halves[0], hierarchy) for warp, model in models.items()}
    warp = max(learned, key=lambda each: learned[each][1])
    model = models[warp]
    power = _choose_power(model, learned[warp][0], halves[0], halves[1])

    evidence = power * density.evidence(value, error)
    prior, _ = model.learn(evidence[..., :_FEATURES_FOR_PRIOR], hierarchy)
    probability = torch.zeros_like(strength.value)
    probability[..., live] = model.presence(evidence, prior).cpu()
    return Presence(probability * measured, prior, power, warp)


def _choose_power(model: MaskModel, prior: Prior, first: Tensor, second: Tensor) -> float:
    """The power under which one half of the documents best predicts the other half's evidence.

    One probe serves all checkpoints, so its errors recur, and a chain would count them again each time.
    """

    def score(power: float) -> float:
        log_odds = model.presence(power * first, prior).logit(eps=1e-6)
        return float((softplus(log_odds + second) - softplus(log_odds)).mean())

    return max(_POWERS, key=score)
