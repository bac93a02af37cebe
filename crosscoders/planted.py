"""Activations with known features and a known mask, and how well a fit recovers them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.data.layout import Layout
from crosscoders.dictionary.matching import code_correlation
from crosscoders.errors import InputError
from crosscoders.fitting import Fit
from crosscoders.priors import OneParameter, Prior, Refresh, Setting

_RECOVERED = 0.8
"""A planted feature is recovered above this code correlation, which is stricter than `SAME_FEATURE`."""
_RATE_SPREAD = 0.5
"""This is the standard deviation of the features' log firing rates."""
_VALUE_SPREAD = 0.3
"""This is the standard deviation of a feature's log value where it fires."""
_ROTATION = 0.3
"""A step adds noise of about this norm to each unit direction."""
_SCALE_DRIFT = 0.5
"""This is the standard deviation of a step in a component's log scale."""
_ON_AMPLITUDES = (0.8, 1.25)
"""An edge that is on has an amplitude in this range, which leaves a wide gap above 0."""
_KEEP_STATE = 0.8
"""With a gap, an edge keeps its state over a step with this probability, and is otherwise drawn afresh."""
_AUTOCORRELATION = 0.9
"""With a hump, this is the correlation of an edge's own part of its log amplitude from one step to the next."""

SMALL_CASE: dict[str, Any] = {
    "prior": Prior(OneParameter(features=16, mass=3), {"head": 5, "mlp": 5}, Refresh(rate=0.1, rate_spread=0)),
    "layers": 2,
    "heads": 5,
    "steps": 64,
    "active": 2,
    "width": 8,
    "tokens": 4096,
}
"""These arguments of `plant` give 12 components in 4 groups, with few enough features for exact inference."""


@dataclass(frozen=True)
class Planted:
    """`checkpoints` can be given to `fit`, and the rest is the truth that the fit should recover."""

    checkpoints: list[dict[str, Float[Tensor, "token component_width"]]]
    codes: Float[Tensor, "token feature"]
    strength: Float[Tensor, "step component feature"]
    """It is computed from the true codes and directions."""
    mask: Bool[Tensor, "step component feature"]
    clear: Bool[Tensor, "step component feature"]
    """These edges are scored: with a hump, those a factor of two clear of the threshold, and otherwise all."""


@dataclass(frozen=True)
class Recovery:
    features: float
    """This is the share of planted features whose match in the fit has a code correlation above 0.8."""
    mask_f1: float
    """It covers all planted features: one that was not recovered counts as never present."""


def plant(
    *,
    features: int = 64,
    active: int = 4,
    layers: int = 4,
    heads: int = 3,
    width: int = 16,
    steps: int = 10,
    tokens: int = 32768,
    noise: float = 0.1,
    strengths: Literal["gap", "hump"] = "gap",
    prior: Prior | None = None,
    seed: int = 0,
) -> Planted:
    """Draw activations from the model that `fit` assumes, for `steps` checkpoints and `tokens` tokens.

    At step s, component c writes

        r_sc = scale_sc · (mean_sc + Σ_k amplitude_sck · (a_k − ā_k) · v_sck + Gaussian noise).

    Each of the `layers` layers has `heads` heads and an MLP, all `width` wide. On average `active` of the `features`
    fire on a token. The unit directions v rotate and the scales drift from step to step. `noise` is the share of each
    component's variance that no feature explains.

    With `strengths="gap"`, the default, an edge is either on or exactly zero. With `"hump"`, log amplitudes wander
    continuously, as real ones do, and the mask is the true strength cut at 1/(2·active). With a `prior`, the mask is
    drawn from it, with a gap, and `features` is the prior's.
    """
    rng = np.random.default_rng(seed)
    features = prior.allocation.features if prior else features
    if prior and strengths != "gap":
        raise InputError("a prior draws edges that are on or off, so `strengths` must be 'gap'")

    parts = [*(f"H{head}" for head in range(heads)), "MLP"]
    names = [f"L{layer}.{part}" for layer in range(layers) for part in parts]
    rates = np.exp(_RATE_SPREAD * rng.standard_normal(features))
    firing = torch.from_numpy(rng.random((tokens, features)) < rates * active / rates.sum())
    codes = firing * (_VALUE_SPREAD * _normal(rng, tokens, features)).exp()

    if prior:
        mask = prior.sample(Setting(Layout.of(dict.fromkeys(names, width)), [1.0] * (steps - 1)), rng)
        amplitudes = mask * torch.from_numpy(rng.uniform(*_ON_AMPLITUDES, mask.shape)).float()
    else:
        draw = _switching_amplitudes if strengths == "gap" else _wandering_amplitudes
        by_layer = torch.from_numpy(draw(rng, steps, layers, len(parts), features)).float()
        amplitudes = rearrange(by_layer, "step layer part feature -> step (layer part) feature")
    directions = _normal(rng, len(names), features, width)
    log_scales = _normal(rng, len(names), 1, 1)
    checkpoints, true_strength = [], []
    for amplitude in amplitudes:
        rotation = _ROTATION * _normal(rng, *directions.shape) / width**0.5
        directions = normalize(normalize(directions, dim=2) + rotation, dim=2)
        log_scales = log_scales + _SCALE_DRIFT * _normal(rng, len(names), 1, 1)
        signal = (codes - codes.mean(0)) @ (amplitude[..., None] * directions)
        variance = signal.square().mean((1, 2), keepdim=True)
        centred = signal + _normal(rng, *signal.shape) * (variance * noise / (1 - noise)).sqrt()
        energy = (centred.square().sum(2) @ firing.float()).clamp_min(1e-30)
        true_strength.append(codes.square().sum(0) * amplitude.square() / energy)
        writes = (centred + variance.sqrt() * _normal(rng, len(names), 1, width)) * log_scales.exp()
        checkpoints.append(dict(zip(names, writes, strict=True)))

    strength = torch.stack(true_strength)
    if strengths == "gap":
        return Planted(checkpoints, codes, strength, amplitudes > 0, torch.ones_like(strength, dtype=torch.bool))
    relative = strength * 2 * active
    return Planted(checkpoints, codes, strength, relative >= 1, (relative >= 2) | (relative <= 0.5))


def _normal(rng: np.random.Generator, *shape: int) -> Float[Tensor, "..."]:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def _switching_amplitudes(
    rng: np.random.Generator, steps: int, layers: int, parts: int, features: int
) -> Float[np.ndarray, "step layer part feature"]:
    """Draw edges that switch on and off. Each feature has a prevalence, about which each layer has its own."""
    shared = rng.beta(4, 10, features)
    prevalence = rng.beta(8 * shared, 8 * (1 - shared), (layers, 1, features))
    mask = rng.random((steps, layers, parts, features)) < prevalence
    for step in range(1, steps):
        mask[step] = np.where(rng.random(mask[step].shape) < _KEEP_STATE, mask[step - 1], mask[step])
    # A feature that nothing ever holds is not in the data at all, so it gets one edge at one step.
    for feature in np.flatnonzero(~mask.any((0, 1, 2))):
        mask[(*rng.integers([steps, layers, parts]), feature)] = True
    return mask * rng.uniform(*_ON_AMPLITUDES, mask.shape)


def _wandering_amplitudes(
    rng: np.random.Generator, steps: int, layers: int, parts: int, features: int
) -> Float[np.ndarray, "step layer part feature"]:
    """Draw log amplitudes that follow a stationary AR(1) process, about a level for each layer and feature."""
    logs = rng.standard_normal((steps, layers, parts, features))
    for step in range(1, steps):
        logs[step] = _AUTOCORRELATION * logs[step - 1] + (1 - _AUTOCORRELATION**2) ** 0.5 * logs[step]
    return np.exp(0.8 * logs + 0.3 * rng.standard_normal((layers, 1, features)))


def score_recovery(planted: Planted, fit: Fit) -> Recovery:
    """Match planted and fitted features one to one by their code correlation, and compare their masks."""
    correlation = code_correlation(planted.codes.numpy(), fit.code.values)
    true, fitted = linear_sum_assignment(correlation, maximize=True)
    recovered = correlation[true, fitted] > _RECOVERED
    mask = torch.zeros_like(planted.mask)
    mask[..., true[recovered]] = fit.mask[..., fitted[recovered]]
    guess = mask[planted.clear]
    truth = planted.mask[planted.clear]
    f1 = 2 * (guess & truth).sum() / (guess.sum() + truth.sum())
    return Recovery(float(recovered.sum() / planted.codes.shape[1]), float(f1))
