"""Presence: the probability that an edge's true strength is at least the threshold."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import softplus

from crosscoders.evidence import StrengthDensity
from crosscoders.layout import Layout
from crosscoders.priors import Family, MaskModel, Prior, Setting, learn_prior
from crosscoders.strength import Strength

_POWERS = (1.0, 0.7, 0.4)
_WARPS = (1.0, 0.5, 0.25)
_OVERLAPS = (0.0, 0.15, 0.4, 1.0)
_FEATURES_FOR_PRIOR, _FEATURES_FOR_CHOICES = 1024, 128
_EDGE_STEPS_FOR_PRIOR, _EDGE_STEPS_FOR_CHOICES, _EDGE_STEPS_AT_ONCE = 2**23, 2**20, 2**23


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


def warped(layout: Layout, clock: Tensor, warp: float, exposure: Tensor | None = None) -> Setting:
    """With intervals in units of their mean."""
    intervals = (clock.double() ** warp).diff()
    return Setting(layout, (intervals / intervals.mean().clamp_min(1e-300)).tolist(), exposure)


def choose_warp(start: Prior, layout: Layout, clock: Tensor, evidence: Tensor) -> tuple[float, Prior]:
    """The one that best explains the evidence, and its prior."""
    learned = {}
    for warp in _WARPS:
        learned[warp] = learn_prior(start, warped(layout, clock, warp), evidence)
        start = learned[warp][0]
    best = max(_WARPS, key=lambda each: learned[each][1])
    return best, learned[best][0]


def live_features(value: Tensor, error: Tensor, generator: torch.Generator) -> Tensor:
    """Those that were measured anywhere, in random order."""
    live = (value.any(0) | error.any(0)).any(0).nonzero()[:, 0]
    return live[torch.randperm(len(live), generator=generator)]


def infer_presence(
    strength: Strength,
    threshold: float,
    layout: Layout,
    clock: Tensor,
    family: Family,
    generator: torch.Generator,
    device: torch.device,
    exposure: Tensor | None = None,
) -> Presence:
    """`clock` is the training done by each checkpoint, in any unit. `exposure` is as in `Setting`."""
    live, per_feature = live_features(strength.value, strength.error, generator), strength.value[..., 0].numel()

    def some(most: int, edge_steps: int) -> Tensor:
        return live[: max(min(most, edge_steps // per_feature), 1)]

    def measured(features: Tensor) -> list[Tensor]:
        return [each.index_select(2, features).to(device).div_(threshold) for each in vars(strength).values()]

    sample, few = some(_FEATURES_FOR_PRIOR, _EDGE_STEPS_FOR_PRIOR), some(_FEATURES_FOR_CHOICES, _EDGE_STEPS_FOR_CHOICES)
    value, error, gap = measured(sample)
    density = StrengthDensity.fit(value, error, generator)
    halves = [((value + sign * gap)[..., : len(few)], error[..., : len(few)] * 2**0.5) for sign in (1, -1)]
    warp, prior = choose_warp(family.guess(layout, len(live)), layout, clock, density.evidence(*halves[0]).log_ratio)
    setting = warped(layout, clock, warp, exposure)
    overlap, power, prior = _choose_likelihood(prior, setting.of(few), density, halves)
    prior, _ = learn_prior(prior, setting.of(sample), power * density.evidence(value, error, overlap).log_ratio)

    probability, exact = torch.zeros_like(strength.value), strength.value.numel() <= _EDGE_STEPS_AT_ONCE
    for features in live.sort().values.split(max(_EDGE_STEPS_AT_ONCE // per_feature, 1)):
        value, error, _ = measured(features)
        evidence = density.evidence(value, error, overlap)
        on = MaskModel(prior, setting.of(features)).smooth(power * evidence.log_ratio, exact).probability
        probability.index_copy_(2, features, (evidence.presence(on) * ((value != 0) | (error != 0))).cpu())
    return Presence(probability, prior, power, warp, overlap)


def _choose_likelihood(
    start: Prior, setting: Setting, density: StrengthDensity, halves: list[tuple[Tensor, Tensor]]
) -> tuple[float, float, Prior]:
    """The overlap and power with which half of the documents best predict the other half, and their prior."""
    first = {overlap: density.evidence(*halves[0], overlap) for overlap in _OVERLAPS}
    second = density.evidence(*halves[1]).log_ratio
    priors = {overlap: learn_prior(start, setting, first[overlap].log_ratio)[0] for overlap in _OVERLAPS}

    @cache
    def score(overlap: float, power: float) -> float:
        on = MaskModel(priors[overlap], setting).smooth(power * first[overlap].log_ratio).probability
        log_odds = first[overlap].presence(on).logit(eps=1e-6)
        return float((softplus(log_odds + second) - softplus(log_odds)).mean())

    overlap = max(_OVERLAPS, key=lambda each: score(each, 1.0))
    return overlap, max(_POWERS, key=lambda each: score(overlap, each)), priors[overlap]
