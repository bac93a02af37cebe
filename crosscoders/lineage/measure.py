"""What lineage reads from a series, measured in one pass on two halves of the documents.

Nothing here uses the prior, the order of the code's columns or their scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import FOLDS, is_training
from crosscoders.data.statistics import ActivationStats
from crosscoders.dictionary.latents import Latents
from crosscoders.lineage.readability import Readability
from crosscoders.strength.jackknife import Strength
from crosscoders.strength.measure import StrengthMeter
from crosscoders.tensors import cut_spans, reciprocal

ALIKE, APART = 0.9, 0.8
"""Cosines between two features' directions, taken over all components together."""
_NESTED_SHARE, _NESTED_SIZES = 0.8, (0.05, 0.8)
_PAIRS_AT_ONCE = 1024


@dataclass(frozen=True)
class Pairs:
    """Pairs of features, and their geometry in the scaled space at each step."""

    members: Tensor
    """[pair, 2]"""
    cosine: Tensor
    """[step, half, pair], corrected for noise."""
    lengths: Tensor
    """[step, pair, 2]: of each member's mean write, ā·v."""

    def summed_write(self, step: int, pair: int) -> float:
        first, second = self.lengths[step, pair]
        return float(
            (first**2 + second**2 + 2 * first * second * self.cosine[step, :, pair].mean()).clamp_min(0) ** 0.5
        )


@dataclass(frozen=True)
class Traces:
    strength: Strength
    """[step, component, feature]"""
    energy: Tensor
    """[step, component, feature]: Σ‖r‖² where the feature fires, in the checkpoint's own units."""
    readable: Tensor
    """[step, half, feature]"""
    knows_tokens: bool
    """Whether `readable` leaves out what token identity gives."""
    parallel: Pairs
    """Those that are alike at some step."""
    nested: Pairs
    """A feature, and another that nearly always fires when it does."""
    gram: Tensor
    """[feature, feature]: centred AᵀA."""
    mean: Tensor
    """[feature]: ā."""


def measure_traces(
    meter: StrengthMeter, series_stats: Sequence[ActivationStats], tokens: Tensor | None, floor: float
) -> Traces:
    """Features with no edge as strong as `floor` are not compared with others."""
    code, latent_moments, workspace = meter.code, meter.latent_moments, meter.workspace
    readability = Readability(latent_moments, code.values, code.folds, tokens, workspace)
    quarters = workspace.zeros(len(series_stats), 4, latent_moments.features, meter.source.layout.width)
    strengths, energies, readable, alike = [], [], [], []
    for step in workspace.progress(range(len(series_stats)), "Tracing features"):
        measured = meter.measure(step, series_stats[step], readability.watch)
        moments = measured.moments
        strengths.append(measured.strength)
        energies.append((moments.firing_energy[:FOLDS].sum(0) * moments.scale.square()).T.cpu())
        readable.append(readability.measure(moments, series_stats[step].mean))
        quarters[step] = writes = meter.regression.solve_by_parts(moments.cross, 4).mul_(latent_moments.mean[:, None])
        alike.append(_find_alike(writes, (measured.strength.value >= floor).any(0).to(writes.device)))
        del measured, moments, writes  # or two checkpoints' sums would be held at once
    return Traces(
        strength=Strength.stack(strengths),
        energy=torch.stack(energies),
        readable=torch.stack(readable),
        knows_tokens=tokens is not None,
        parallel=_follow(torch.cat(alike).unique(dim=0), quarters, workspace.device),
        nested=_follow(_find_nested(code), quarters, workspace.device),
        gram=latent_moments.gram[:FOLDS].sum(0).cpu(),
        mean=latent_moments.mean.cpu(),
    )


def _find_alike(quarters: Tensor, held: Tensor) -> Tensor:
    """[pair, 2]. Products of estimates from disjoint documents leave out the noise."""
    first, second = quarters[:2].sum(0), quarters[2:].sum(0)
    inverse = (reciprocal(torch.linalg.vecdot(first, second)).sqrt() * held)[:, None]
    products = (first * inverse) @ (second * inverse).T
    return (products + products.T >= ALIKE + APART).triu_(1).nonzero().cpu()


def _find_nested(code: Latents) -> Tensor:
    firing = csr_array(code.values[is_training(code.folds).numpy()] > 0, dtype=np.float32)
    together, counts = (firing.T @ firing).tocoo(), firing.sum(axis=0)
    child, parent = together.coords
    size = counts[child] / counts[parent]
    nested = (together.data >= _NESTED_SHARE * counts[child]) & (size >= _NESTED_SIZES[0]) & (size <= _NESTED_SIZES[1])
    return torch.from_numpy(np.stack([child[nested], parent[nested]], 1)).long()


def _follow(members: Tensor, quarters: Tensor, device: torch.device) -> Pairs:
    """From each step's [quarter, feature, width] mean writes."""
    products = torch.zeros(len(quarters), 2, len(members), 2, 2)
    for step, writes in enumerate(quarters):
        for span in cut_spans(len(members), _PAIRS_AT_ONCE):
            chosen = writes[:, members[span].to(writes.device)].to(device)
            products[step, :, span] = (chosen[::2] @ chosen[1::2].mT).cpu()
    squares = products.diagonal(dim1=3, dim2=4).clamp_min(0)
    cosine = (products[..., 0, 1] + products[..., 1, 0]) / 2 * reciprocal(squares.sqrt().prod(3))
    return Pairs(members, cosine.clamp(-1, 1), squares.mean(1).sqrt())
