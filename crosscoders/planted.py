"""Activations with known features and a known mask, and how well a fit recovers them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.data.layout import Layout
from crosscoders.dictionary.matching import code_correlation
from crosscoders.errors import InputError
from crosscoders.fitting import Fit
from crosscoders.priors import OneParameter, Prior, Refresh, Setting

_RECOVERED = 0.8
SMALL_CASE: dict[str, Any] = {
    "prior": Prior(OneParameter(features=16, mass=3), {"head": 5, "mlp": 5}, Refresh(rate=0.1, rate_spread=0)),
    **{"layers": 2, "heads": 5, "steps": 64, "active": 2, "width": 8, "tokens": 4096},
}
"""For `plant`: 12 components in 4 groups, with few enough features for exact inference."""


@dataclass(frozen=True)
class Planted:
    checkpoints: list[dict[str, Tensor]]
    codes: Tensor
    """[token, feature]"""
    strength: Tensor
    """[step, component, feature], from the true codes and directions."""
    mask: Tensor
    clear: Tensor
    """The edges to score: with one hump, those a factor of two clear of the threshold; otherwise all."""


@dataclass(frozen=True)
class Recovery:
    features: float
    """The share of planted features whose match in the fit has a code correlation above 0.8."""
    mask_f1: float
    """Over all planted features: one that was not recovered counts as never present."""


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
    """Each layer has `heads` heads and an MLP. Directions rotate and scales drift from step to step.

    With a `gap`, an edge is either on or exactly zero. With a `hump`, log amplitudes wander
    continuously, as real ones do, and the mask is the true strength cut at 1/(2·active).
    `noise` is the share of each component's variance that no feature explains.
    With a `prior`, the mask is drawn from it, with a gap, and `features` is the prior's.
    """
    rng, features = np.random.default_rng(seed), prior.allocation.features if prior else features
    if prior and strengths != "gap":
        raise InputError("a prior draws edges that are on or off, so `strengths` must be 'gap'")

    def normal(*shape: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))

    names = [f"L{layer}.{part}" for layer in range(layers) for part in [*(f"H{h}" for h in range(heads)), "MLP"]]
    rates = np.exp(0.5 * rng.standard_normal(features))
    firing = torch.from_numpy(rng.random((tokens, features)) < rates * active / rates.sum())
    codes = firing * (0.3 * normal(tokens, features)).exp()

    if prior:
        mask = prior.sample(Setting(Layout.of(dict.fromkeys(names, width)), [1.0] * (steps - 1)), rng)
        amplitudes = mask * torch.from_numpy(rng.uniform(0.8, 1.25, mask.shape)).float()
    else:
        draw = _switching_amplitudes if strengths == "gap" else _wandering_amplitudes
        amplitudes = torch.from_numpy(draw(rng, steps, layers, heads + 1, features)).float().flatten(1, 2)
    directions, log_scales = normal(len(names), features, width), normal(len(names), 1, 1)
    checkpoints, true_strength = [], []
    for amplitude in amplitudes:
        directions = normalize(normalize(directions, dim=2) + 0.3 * normal(*directions.shape) / width**0.5, dim=2)
        log_scales = log_scales + 0.5 * normal(len(names), 1, 1)
        signal = (codes - codes.mean(0)) @ (amplitude[..., None] * directions)
        variance = signal.square().mean((1, 2), keepdim=True)
        centred = signal + normal(*signal.shape) * (variance * noise / (1 - noise)).sqrt()
        energy = (centred.square().sum(2) @ firing.float()).clamp_min(1e-30)
        true_strength.append(codes.square().sum(0) * amplitude.square() / energy)
        writes = (centred + variance.sqrt() * normal(len(names), 1, width)) * log_scales.exp()
        checkpoints.append(dict(zip(names, writes, strict=True)))

    strength = torch.stack(true_strength)
    if strengths == "gap":
        return Planted(checkpoints, codes, strength, amplitudes > 0, torch.ones_like(strength, dtype=torch.bool))
    relative = strength * 2 * active
    return Planted(checkpoints, codes, strength, relative >= 1, (relative >= 2) | (relative <= 0.5))


def _switching_amplitudes(rng: np.random.Generator, steps: int, layers: int, parts: int, features: int) -> np.ndarray:
    shared = rng.beta(4, 10, features)
    prevalence = rng.beta(8 * shared, 8 * (1 - shared), (layers, 1, features))
    mask = rng.random((steps, layers, parts, features)) < prevalence
    for step in range(1, steps):
        mask[step] = np.where(rng.random(mask[step].shape) < 0.8, mask[step - 1], mask[step])
    # A feature that nothing ever holds is not in the data at all, so it gets one edge at one step.
    for feature in np.flatnonzero(~mask.any((0, 1, 2))):
        mask[(*rng.integers([steps, layers, parts]), feature)] = True
    return mask * rng.uniform(0.8, 1.25, mask.shape)


def _wandering_amplitudes(rng: np.random.Generator, steps: int, layers: int, parts: int, features: int) -> np.ndarray:
    logs = rng.standard_normal((steps, layers, parts, features))
    for step in range(1, steps):
        logs[step] = 0.9 * logs[step - 1] + (1 - 0.9**2) ** 0.5 * logs[step]
    return np.exp(0.8 * logs + 0.3 * rng.standard_normal((layers, 1, features)))


def score_recovery(planted: Planted, fit: Fit) -> Recovery:
    correlation = code_correlation(planted.codes.numpy(), fit.code.values)
    true, found = linear_sum_assignment(correlation, maximize=True)
    recovered = correlation[true, found] > _RECOVERED
    mask = torch.zeros_like(planted.mask)
    mask[..., true[recovered]] = fit.mask[..., found[recovered]]
    guess, truth = mask[planted.clear], planted.mask[planted.clear]
    f1 = 2 * (guess & truth).sum() / (guess.sum() + truth.sum())
    return Recovery(float(recovered.sum() / planted.codes.shape[1]), float(f1))
