"""Presence: the probability that an edge's true strength is at least the threshold. docs/priors.md has the model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int, Real
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.presence.likelihood import Evidence, StrengthDensity
from crosscoders.priors import Family, MaskModel, Prior, Setting, learn_prior
from crosscoders.strength.jackknife import Strength

_WARPS = (1.0, 0.5, 0.25)
"""The powers of the clock that are tried. The first leaves it as it is."""
_WARP_MARGIN = 3.0
"""A warp must beat the plain clock by this many nats in all, so that luck alone seldom chooses one."""
_OVERLAPS = (0.0, 0.4, 1.0)
"""The overlaps that are tried, in octaves, from the narrowest. Each costs the learning of one prior."""
_OVERLAP_MARGIN = 1.01
"""The widest overlap with a loss within this factor of the best is taken: a sharp chain chosen by luck is too sure."""
_FEATURES_FOR_PRIOR, _EDGE_STEPS_FOR_PRIOR = 1024, 2**23
"""The prior is learned from a sample within both limits, which trade the noise of its few numbers against time."""
_FEATURES_FOR_CHOICES, _EDGE_STEPS_FOR_CHOICES = 256, 2**20
"""The warp and the overlap are chosen on a smaller sample, because every candidate needs a prior of its own."""
_EDGE_STEPS_AT_ONCE = 2**23
"""This bounds the memory of smoothing. A series that fits within it is smoothed on the whole grid."""
_USUAL_EDGES = 5
"""A component's prevalence is shrunk to that of all by this many edges' worth, which keeps its logit finite."""


@dataclass(frozen=True)
class Presence:
    """The result of `infer_presence`, whose docstring has the formula that these numbers enter."""

    probability: Float[Tensor, "step component feature"]
    """P(B = 1). It is smoothed, so each step's value has read every checkpoint."""
    prior: Prior
    power: float
    """The weight of what the chain adds to an edge's own measurement, from 0 to 1."""
    tilt: float
    """The weight of the component's own prevalence. It is 0 under a flat prior."""
    warp: float
    """The chain's clock is exposure to this power. Below 1, a token counts for more early in training."""
    overlap: float
    """The octaves of strength about the threshold that both of the chain's states can give."""


@dataclass(frozen=True)
class _Halves:
    """What the first half of the documents measures of a few features, and the mask that the second half measures."""

    density: StrengthDensity
    value: Float[Tensor, "step component feature"]
    error: Float[Tensor, "step component feature"]
    alone: Float[Tensor, "step component feature"]
    prevalence_logit: Float[Tensor, "step component 1"]
    second_mask: Bool[Tensor, "step component feature"]

    def evidence(self, overlap: float = 0.0) -> Evidence:
        return self.density.evidence(self.value, self.error, overlap)


class _Weights(NamedTuple):
    power: float
    tilt: float
    loss: float
    """The log loss with which the first half of the documents predicts the second."""


def infer_presence(
    strength: Strength,
    threshold: float,
    layout: Layout,
    clock: Real[Tensor, " step"],
    family: Family,
    generator: torch.Generator,
    device: torch.device,
    exposure: Float[Tensor, "interval feature"] | None = None,
) -> Presence:
    """Infer the probability that each edge's true strength reaches the threshold at each checkpoint.

        logit presence = alone + power · (chain − alone) + tilt · logit(the component's prevalence at that step)

    `alone` is the log odds from the edge's own measurement, and `chain` is the log odds once the edge's hidden chain
    is smoothed over all checkpoints. One probe's errors recur at every checkpoint, and a chain takes them for new
    evidence each time. So `power` and `tilt` are those with which half of the documents best predict the other half.
    An edge that was not measured has a presence of 0.

    Args:
        strength: The measurements, stacked over the checkpoints.
        threshold: The true strength from which an edge is present.
        layout: The components, whose layers and kinds give the prior's groups.
        clock: The training done by each checkpoint, in any unit.
        family: The form of the prior. Its numbers are learned from a random sample of the features.
        generator: The source of the random samples.
        device: Where the work is done. The result is on the CPU.
        exposure: See `Setting.exposure`. Only the sticky prior uses it, and by default that term is left out.
    """
    live = live_features(strength.value, strength.error, generator)
    sample = live[: _features_within(strength, _EDGE_STEPS_FOR_PRIOR)][:_FEATURES_FOR_PRIOR]
    few = sample[: _features_within(strength, _EDGE_STEPS_FOR_CHOICES)][:_FEATURES_FOR_CHOICES]
    sampled = _in_threshold_units(strength, sample, threshold, device)
    density = StrengthDensity.fit(sampled.value, sampled.error, generator)

    # Choose the warp, the overlap and the weights on half of the documents.
    halves = _split_halves(sampled, len(few), family.hierarchy, generator)
    warp, prior = choose_warp(family.guess(layout, len(live)), layout, clock, halves.evidence().log_ratio)
    setting = warped(layout, clock, warp, exposure)
    overlap, weights, prior = _choose_overlap(prior, setting.of(few), halves)

    # Learn the prior again from all of the documents, and smooth every feature under it.
    prior, _ = learn_prior(prior, setting.of(sample), density.evidence(sampled.value, sampled.error, overlap).log_ratio)
    del sampled, halves  # smoothing needs the room
    probability = _smooth_features(strength, live, threshold, density, prior, setting, overlap, weights, device)
    return Presence(probability, prior, weights.power, weights.tilt, warp, overlap)


def live_features(
    value: Float[Tensor, "step component feature"],
    error: Float[Tensor, "step component feature"],
    generator: torch.Generator,
) -> Int[Tensor, " live"]:
    """List the features that were measured anywhere. The order is random, so the first few are a sample."""
    live = (value.any(0) | error.any(0)).any(0).nonzero()[:, 0]
    return live[torch.randperm(len(live), generator=generator)]


def _features_within(strength: Strength, edge_steps: int) -> int:
    """Count the features whose measurements fit in this many edge-steps. One always does."""
    return max(edge_steps // strength.value[..., 0].numel(), 1)


def _in_threshold_units(
    strength: Strength, features: Int[Tensor, " chosen"], threshold: float, device: torch.device
) -> Strength:
    return Strength(*(field.index_select(2, features).to(device).div_(threshold) for field in vars(strength).values()))


def _split_halves(sampled: Strength, count: int, hierarchy: bool, generator: torch.Generator) -> _Halves:
    """Keep the first `count` features. The density and the components' prevalences use the whole sample."""
    value = sampled.value + sampled.split_half_deviation
    error = sampled.error * 2**0.5
    density = StrengthDensity.fit(value, error, generator)
    alone = density.evidence(value, error).alone
    return _Halves(
        density=density,
        value=value[..., :count],
        error=error[..., :count],
        alone=alone[..., :count],
        prevalence_logit=_prevalence_logit(_tally(alone), features=alone.shape[2]) * hierarchy,
        second_mask=(sampled.value - sampled.split_half_deviation)[..., :count] >= 1,
    )


def warped(
    layout: Layout, clock: Real[Tensor, " step"], warp: float, exposure: Float[Tensor, "interval feature"] | None = None
) -> Setting:
    """Make the setting whose intervals are the changes in clock ** warp, in units of their mean."""
    intervals = (clock.double() ** warp).diff()
    return Setting(layout, (intervals / intervals.mean().clamp_min(1e-300)).tolist(), exposure)


def choose_warp(
    start: Prior, layout: Layout, clock: Real[Tensor, " step"], evidence: Float[Tensor, "step component feature"]
) -> tuple[float, Prior]:
    """Return the warp that gives the evidence the highest marginal likelihood, and the prior learned under it."""
    warps = _WARPS if (clock.diff() > 0).sum() > 1 else _WARPS[:1]  # one interval cannot tell them apart
    margin_per_feature = _WARP_MARGIN / evidence.shape[2]
    priors, scores = {}, {}
    for warp in warps:
        priors[warp], log_likelihood = learn_prior(start, warped(layout, clock, warp), evidence)
        scores[warp] = log_likelihood - margin_per_feature * (warp != 1)
    best = max(warps, key=lambda warp: scores[warp])
    return best, priors[best]


def _choose_overlap(start: Prior, setting: Setting, halves: _Halves) -> tuple[float, _Weights, Prior]:
    """Return the overlap with which the first half best predicts the second, with its weights and its prior."""
    priors, weights = {}, {}
    for overlap in _OVERLAPS:
        evidence = halves.evidence(overlap)
        priors[overlap], _ = learn_prior(start, setting, evidence.log_ratio)
        chain = _chain_log_odds(MaskModel(priors[overlap], setting), evidence, exact=True)
        weights[overlap] = _fit_weights(halves, added=chain - halves.alone)
    least_loss = min(candidate.loss for candidate in weights.values())
    widest = max(overlap for overlap in _OVERLAPS if weights[overlap].loss <= _OVERLAP_MARGIN * least_loss)
    return widest, weights[widest], priors[widest]


def _fit_weights(halves: _Halves, added: Float[Tensor, "step component feature"]) -> _Weights:
    """Regress the second half's mask on the three terms of presence. `added` is what the chain adds to `alone`.

    The second half's noise shrinks all weights. The chain's is taken relative to that of `alone`, so that errors that
    do not recur give the chain its full weight. The prevalence's is left shrunk, which predicts better.
    """
    terms = torch.stack(torch.broadcast_tensors(halves.alone, added, halves.prevalence_logit), -1)
    inputs = rearrange(terms, "step component feature term -> (step component feature) term").double().cpu().numpy()
    outcome = halves.second_mask.flatten().cpu().numpy()
    if outcome.all() or not outcome.any():
        return _Weights(power=1.0, tilt=0.0, loss=0.0)
    regression = LogisticRegression(solver="newton-cholesky").fit(inputs, outcome)
    alone_weight, chain_weight, prevalence_weight = regression.coef_[0]
    power, tilt = np.clip([chain_weight / max(alone_weight, 1e-9), prevalence_weight], 0, 1).tolist()
    return _Weights(power, tilt, log_loss(outcome, regression.predict_proba(inputs)))


def _smooth_features(
    strength: Strength,
    live: Int[Tensor, " live"],
    threshold: float,
    density: StrengthDensity,
    prior: Prior,
    setting: Setting,
    overlap: float,
    weights: _Weights,
    device: torch.device,
) -> Float[Tensor, "step component feature"]:
    """Apply the formula of `infer_presence` to all live features, as many at a time as the memory allows."""
    exact = strength.value.numel() <= _EDGE_STEPS_AT_ONCE
    log_odds = torch.full_like(strength.value, -torch.inf)
    tally = torch.zeros((), device=device)
    for features in live.sort().values.split(_features_within(strength, _EDGE_STEPS_AT_ONCE)):
        measured = _in_threshold_units(strength, features, threshold, device)
        unmeasured = (measured.value == 0) & (measured.error == 0)
        evidence = density.evidence(measured.value, measured.error, overlap)
        alone = evidence.alone
        tally = tally + _tally(alone.masked_fill(unmeasured, -torch.inf))
        blended = alone.lerp_(_chain_log_odds(MaskModel(prior, setting.of(features)), evidence, exact), weights.power)
        log_odds.index_copy_(2, features, blended.masked_fill_(unmeasured, -torch.inf).cpu())
    return log_odds.add_(weights.tilt * _prevalence_logit(tally, len(live)).cpu()).sigmoid_()


def _chain_log_odds(model: MaskModel, evidence: Evidence, exact: bool) -> Float[Tensor, "step component feature"]:
    return evidence.log_odds(model.smooth(evidence.log_ratio, exact).probability)


def _tally(log_odds: Float[Tensor, "step component feature"]) -> Float[Tensor, "2 step component 1"]:
    """Count the features that each component holds, Σp, and those that are in doubt, Σp(1 − p)."""
    held = log_odds.sigmoid()
    return torch.stack([held.sum(2, keepdim=True), (held * (1 - held)).sum(2, keepdim=True)])


def _prevalence_logit(tally: Float[Tensor, "2 step component 1"], features: int) -> Float[Tensor, "step component 1"]:
    """Return the logit of each component's prevalence, centred so that it tips as many edges on as off."""
    held, doubtful = tally
    usual = (held.mean() / features).clamp(1e-6, 1 - 1e-6)
    logit = ((held + _USUAL_EDGES * usual) / (features + _USUAL_EDGES)).logit()
    return logit - (logit * doubtful).sum() / doubtful.sum().clamp_min(1e-30)
