"""What lineage reads from a series, measured in one pass on two halves of the documents.

Nothing here uses the prior, the order of the code's columns or their scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Integer
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import FOLDS, is_training
from crosscoders.data.statistics import ActivationStats
from crosscoders.dictionary.latents import Latents
from crosscoders.lineage.readability import Readability
from crosscoders.lineage.support import Support
from crosscoders.strength.jackknife import Strength
from crosscoders.strength.measure import StrengthMeter
from crosscoders.tensors import cut_spans, reciprocal

ALIKE, APART = 0.9, 0.8
"""Two directions, over all components together, are alike or apart at these cosines. The gap keeps out noise."""
_NESTED_SHARE = 0.8
"""A feature is part of another that fires on this share of its tokens. It is below 1 because a fitted code errs."""
_NESTED_SIZES = (0.05, 0.8)
"""A part fires this often, relative to its parent. Any rare feature lies in a dense one, and an equal is no part."""
_PAIRS_AT_ONCE = 1024
"""This bounds the memory of comparing pairs."""
_QUARTERS = 4
"""Each half of the documents needs two disjoint estimates of a direction, whose product leaves out the noise."""


@dataclass(frozen=True)
class Pairs:
    """Pairs of features, and their geometry in the scaled space at each step."""

    members: Int[Tensor, "pair 2"]
    cosine: Float[Tensor, "step half pair"]
    """It is corrected for noise."""
    lengths: Float[Tensor, "step pair 2"]
    """The length of each member's mean write, ā·v."""

    def summed_write(self, step: int, pair: int) -> float:
        """Return the length of the sum of the two members' mean writes."""
        first, second = self.lengths[step, pair]
        cosine = self.cosine[step, :, pair].mean()
        return float((first**2 + second**2 + 2 * first * second * cosine).clamp_min(0) ** 0.5)


@dataclass(frozen=True)
class Traces:
    """All the measurements from which events are named."""

    strength: Strength
    """It is stacked over the steps."""
    energy: Float[Tensor, "step component feature"]
    """Σ‖r‖² where the feature fires, in the checkpoint's own units."""
    supported: Bool[Tensor, "step component feature"]
    """Whether the edge's measurement rests on more than a few tokens and documents. See `Support`."""
    readable: Float[Tensor, "step half feature"]
    """The share of the feature's variance that the activations give. See `Readability`."""
    knows_tokens: bool
    """Whether `readable` leaves out what token identity gives."""
    parallel: Pairs
    """The pairs whose directions are alike, or nearly so, at some step."""
    nested: Pairs
    """Each pair is a feature, and another that nearly always fires when it does."""
    gram: Float[Tensor, "feature feature"]
    """The centred AᵀA."""
    mean: Float[Tensor, " feature"]
    """The code's mean, ā."""


def measure_traces(
    meter: StrengthMeter,
    series_stats: Sequence[ActivationStats],
    tokens: Integer[Tensor, " token"] | None,
    floor: float,
) -> Traces:
    """Read each checkpoint once, and measure strengths, readability and the geometry of related pairs.

    `tokens` gives each token's type, where it is known. At each step, parallel pairs are sought only among the features
    that have an edge as strong as `floor`.
    """
    code = meter.code
    latent_moments = meter.latent_moments
    workspace = meter.workspace
    readability = Readability(latent_moments, code.values, code.folds, tokens, workspace)
    series_writes = workspace.zeros(len(series_stats), _QUARTERS, latent_moments.features, meter.source.layout.width)
    strengths, energies, supported, readable, alike = [], [], [], [], []
    for step in workspace.progress(range(len(series_stats)), "Tracing features"):
        support = Support(latent_moments, series_stats[step])
        measured = meter.measure(step, series_stats[step], readability.watch, support.watch)
        moments = measured.moments
        strengths.append(measured.strength)
        energies.append((moments.firing_energy[:FOLDS].sum(0) * moments.scale.square()).T.cpu())
        supported.append(support.measure())
        readable.append(readability.measure(moments, series_stats[step].mean))
        writes = meter.regression.solve_by_parts(moments.cross, _QUARTERS).mul_(latent_moments.mean[:, None])
        series_writes[step] = writes
        alike.append(_find_alike(writes, (measured.strength.value >= floor).any(0).to(writes.device)))
        del measured, moments, writes  # or two checkpoints' sums would be held at once
    return Traces(
        strength=Strength.stack(strengths),
        energy=torch.stack(energies),
        supported=torch.stack(supported),
        readable=torch.stack(readable),
        knows_tokens=tokens is not None,
        parallel=_measure_pairs(torch.cat(alike).unique(dim=0), series_writes, workspace.device),
        nested=_measure_pairs(_find_nested(code), series_writes, workspace.device),
        gram=latent_moments.gram[:FOLDS].sum(0).cpu(),
        mean=latent_moments.mean.cpu(),
    )


def _find_alike(
    writes: Float[Tensor, "quarter feature width"], compared: Bool[Tensor, " feature"]
) -> Int[Tensor, "pair 2"]:
    """Find the pairs whose cosine is nearer to ALIKE than to APART, by products of estimates from disjoint halves."""
    first, second = writes[:2].sum(0), writes[2:].sum(0)
    inverse_length = (reciprocal(torch.linalg.vecdot(first, second)).sqrt() * compared)[:, None]
    cosines = (first * inverse_length) @ (second * inverse_length).T
    return (cosines + cosines.T >= ALIKE + APART).triu_(1).nonzero().cpu()


def _find_nested(code: Latents) -> Int[Tensor, "pair 2"]:
    """Find the pairs (child, parent) in which the parent fires on nearly all of the child's tokens."""
    firing = csr_array(code.values[is_training(code.folds).numpy()] > 0, dtype=np.float32)
    together = (firing.T @ firing).tocoo()
    counts = firing.sum(axis=0)
    child, parent = together.coords
    size = counts[child] / counts[parent]
    smallest, largest = _NESTED_SIZES
    nested = (together.data >= _NESTED_SHARE * counts[child]) & (size >= smallest) & (size <= largest)
    return torch.from_numpy(np.stack([child[nested], parent[nested]], 1)).long()


def _measure_pairs(
    members: Int[Tensor, "pair 2"], series_writes: Float[Tensor, "step quarter feature width"], device: torch.device
) -> Pairs:
    """Measure each pair at each step. In each half, one quarter's mean writes are multiplied by the other's."""
    products = torch.zeros(len(series_writes), 2, len(members), 2, 2)  # [step, half, pair, member, member]
    for step, writes in enumerate(series_writes):
        for span in cut_spans(len(members), _PAIRS_AT_ONCE):
            chosen = writes[:, members[span].to(writes.device)].to(device)
            products[step, :, span] = (chosen[::2] @ chosen[1::2].mT).cpu()
    squares = products.diagonal(dim1=3, dim2=4).clamp_min(0)
    cosine = (products[..., 0, 1] + products[..., 1, 0]) / 2 * reciprocal(squares.sqrt().prod(3))
    return Pairs(members, cosine.clamp(-1, 1), squares.mean(1).sqrt())
