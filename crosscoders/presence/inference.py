"""Presence: the probability that an edge's true strength is at least the threshold.

    logit presence = alone + power · (what the chain adds) + tilt · (how much the component holds at that step)

`alone` is from the edge's own measurement. The two weights are those with which half of the documents best predict
the other half: one probe's errors recur at every checkpoint, and a chain takes them for new evidence each time.
"""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.presence.likelihood import Evidence, StrengthDensity
from crosscoders.priors import Family, MaskModel, Prior, Setting, learn_prior
from crosscoders.strength.jackknife import Strength

_WARPS = (1.0, 0.5, 0.25)
_WARP_MARGIN = 3.0
"""The nats by which a warp must beat the plain clock."""
_OVERLAPS = (0.0, 0.4, 1.0)
_OVERLAP_MARGIN = 1.01
"""The widest overlap with a loss within this factor of the best is taken: a sharp chain chosen by luck is too sure."""
_FEATURES_FOR_PRIOR, _FEATURES_FOR_CHOICES = 1024, 256
_EDGE_STEPS_FOR_PRIOR, _EDGE_STEPS_FOR_CHOICES, _EDGE_STEPS_AT_ONCE = 2**23, 2**20, 2**23
_USUAL_EDGES = 5
"""A component's prevalence is shrunk to that of all by this many edges' worth."""


@dataclass(frozen=True)
class Presence:
    probability: Tensor
    """[step, component, feature], smoothed: it has read every checkpoint."""
    prior: Prior
    power: float
    """What the chain's word on an edge was raised to."""
    tilt: float
    """The weight of the component's own prevalence. It is 0 under a flat prior."""
    warp: float
    """The chain's clock is exposure to this power. Below 1, a token counts for more early in training."""
    overlap: float
    """Octaves of strength about the threshold that both of the chain's states can give."""


def warped(layout: Layout, clock: Tensor, warp: float, exposure: Tensor | None = None) -> Setting:
    """With intervals in units of their mean."""
    intervals = (clock.double() ** warp).diff()
    return Setting(layout, (intervals / intervals.mean().clamp_min(1e-300)).tolist(), exposure)


def choose_warp(start: Prior, layout: Layout, clock: Tensor, evidence: Tensor) -> tuple[float, Prior]:
    """The one that best explains the evidence, and its prior. One interval cannot tell them apart."""
    warps = _WARPS if (clock.diff() > 0).sum() > 1 else _WARPS[:1]
    learned = {warp: learn_prior(start, warped(layout, clock, warp), evidence) for warp in warps}
    best = max(warps, key=lambda warp: learned[warp][1] - _WARP_MARGIN / evidence.shape[2] * (warp != 1))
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
    first, error_of_half, in_few = value + gap, error * 2**0.5, (..., slice(len(few)))
    half_density = StrengthDensity.fit(first, error_of_half, generator)
    half = first[in_few], error_of_half[in_few]
    warp, prior = choose_warp(family.guess(layout, len(live)), layout, clock, half_density.evidence(*half).log_ratio)
    setting = warped(layout, clock, warp, exposure)
    alone = half_density.evidence(first, error_of_half).alone
    holding = _holding(_tally(alone), len(sample)) * family.hierarchy
    trials = []
    for overlap in _OVERLAPS:
        evidence = half_density.evidence(*half, overlap)
        learned = learn_prior(prior, setting.of(few), evidence.log_ratio)[0]
        added = _chain_log_odds(MaskModel(learned, setting.of(few)), evidence, exact=True) - alone[in_few]
        trials.append((*_weigh(alone[in_few], added, holding, (value - gap)[in_few] >= 1), overlap, learned))
    least = min(trial[0] for trial in trials)
    _, power, tilt, overlap, prior = [trial for trial in trials if trial[0] <= _OVERLAP_MARGIN * least][-1]
    prior, _ = learn_prior(prior, setting.of(sample), density.evidence(value, error, overlap).log_ratio)

    log_odds, tally = torch.full_like(strength.value, -torch.inf), torch.zeros((), device=device)
    for features in live.sort().values.split(max(_EDGE_STEPS_AT_ONCE // per_feature, 1)):
        value, error, _ = measured(features)
        model, evidence = MaskModel(prior, setting.of(features)), density.evidence(value, error, overlap)
        alone, unmeasured = evidence.alone, (value == 0) & (error == 0)
        tally = tally + _tally(alone.masked_fill(unmeasured, -torch.inf))
        alone.lerp_(_chain_log_odds(model, evidence, exact=log_odds.numel() <= _EDGE_STEPS_AT_ONCE), power)
        log_odds.index_copy_(2, features, alone.masked_fill_(unmeasured, -torch.inf).cpu())
    probability = log_odds.add_(tilt * _holding(tally, len(live)).cpu()).sigmoid_()
    return Presence(probability, prior, power, tilt, warp, overlap)


def _chain_log_odds(model: MaskModel, evidence: Evidence, exact: bool) -> Tensor:
    return evidence.log_odds(model.smooth(evidence.log_ratio, exact).probability)


def _tally(log_odds: Tensor) -> Tensor:
    """[2, step, component, 1]: the features that each one holds, and how many are in doubt."""
    held = log_odds.sigmoid()
    return torch.stack([held.sum(2, keepdim=True), (held * (1 - held)).sum(2, keepdim=True)])


def _holding(tally: Tensor, features: int) -> Tensor:
    """[step, component, 1]: the logit of each one's prevalence, centred so that it tips as many edges on as off."""
    held, doubtful = tally
    usual = (held.mean() / features).clamp(1e-6, 1 - 1e-6)
    logit = ((held + _USUAL_EDGES * usual) / (features + _USUAL_EDGES)).logit()
    return logit - (logit * doubtful).sum() / doubtful.sum().clamp_min(1e-30)


def _weigh(alone: Tensor, added: Tensor, holding: Tensor, other_half: Tensor) -> tuple[float, float, float]:
    """The log loss on the other half, and the weights of `added` and `holding`.

    The other half's noise shrinks all weights. That of `added` is taken relative to that of `alone`, so that errors
    that do not recur give the chain its full weight. That of `holding` is left shrunk, which predicts better.
    """
    inputs = torch.stack(torch.broadcast_tensors(alone, added, holding), -1).flatten(0, 2).double().cpu().numpy()
    outcome = other_half.flatten().cpu().numpy()
    if outcome.all() or not outcome.any():
        return 0.0, 1.0, 0.0
    fitted = LogisticRegression(solver="newton-cholesky").fit(inputs, outcome)
    own, chain, component = fitted.coef_[0]
    power, tilt = np.clip([chain / max(own, 1e-9), component], 0, 1).tolist()
    return log_loss(outcome, fitted.predict_proba(inputs)), power, tilt
