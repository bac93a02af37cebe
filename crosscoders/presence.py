"""Presence: the probability that an edge's true strength is at least the threshold."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import softplus

from crosscoders.evidence import StrengthDensity
from crosscoders.layout import Layout
from crosscoders.prior import MaskModel, Prior
from crosscoders.strength import Strength

_POWERS = (1.0, 0.7, 0.4)
WARPS = (1.0, 0.5, 0.25)
_OVERLAPS = (0.0, 0.15, 0.4, 1.0)
_FEATURES_FOR_PRIOR, _FEATURES_FOR_CHOICES = 1024, 128


@dataclass(frozen=True)
class Presence:
    probability: Tensor
    """[step, component, feature], smoothed: it has read every checkpoint."""
    prior: Prior
    power: float
    """What the likelihood was raised to, because one probe's errors recur at every checkpoint."""
    warp: float
    """The chain's clock is exposure to this power. Below 1, a token counts for more early in training."""
    overlap: float
    """Octaves of strength about the threshold that both of the chain's states can give."""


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
    halves = [(value[few] + sign * gap[few], error[few] * 2**0.5) for sign in (1, -1)]
    models = {warp: MaskModel(layout, (exposure**warp).diff(), device) for warp in WARPS}
    warp, overlap, power = _choose(models, density, halves, hierarchy)

    evidence = density.evidence(value, error, overlap)
    prior, _ = models[warp].learn(power * evidence.log_ratio[..., :_FEATURES_FOR_PRIOR], hierarchy)
    probability = torch.zeros_like(strength.value)
    probability[..., live] = evidence.presence(models[warp].smooth(power * evidence.log_ratio, prior)).cpu()
    return Presence(probability * measured, prior, power, warp, overlap)


def _choose(
    models: dict[float, MaskModel], density: StrengthDensity, halves: list[tuple[Tensor, Tensor]], hierarchy: bool
) -> tuple[float, float, float]:
    """The warp that best explains half of the documents; the overlap and power that best predict the other half."""
    first = {overlap: density.evidence(*halves[0], overlap) for overlap in _OVERLAPS}
    second = density.evidence(*halves[1]).log_ratio

    @cache
    def learn(warp: float, overlap: float) -> tuple[Prior, float]:
        return models[warp].learn(first[overlap].log_ratio, hierarchy)

    warp = max(WARPS, key=lambda each: learn(each, 0.0)[1])

    @cache
    def score(overlap: float, power: float) -> float:
        on = models[warp].smooth(power * first[overlap].log_ratio, learn(warp, overlap)[0])
        log_odds = first[overlap].presence(on).logit(eps=1e-6)
        return float((softplus(log_odds + second) - softplus(log_odds)).mean())

    overlap = max(_OVERLAPS, key=lambda each: score(each, 1.0))
    return warp, overlap, max(_POWERS, key=lambda each: score(overlap, each))
