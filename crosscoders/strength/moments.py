"""The sums that stand in for the activations: AᵀA once, and AᵀR from one pass over each checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array, hstack
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, FOLDS
from crosscoders.data.outliers import limit_deviations
from crosscoders.data.source import Source, read_centred
from crosscoders.data.statistics import ActivationStats
from crosscoders.sparse import CompressedRows, CsrPattern, entries_of
from crosscoders.tensors import add_up, reciprocal

SpanWatcher = Callable[[slice, Float[Tensor, "token width"]], None]


@dataclass(frozen=True)
class Moments:
    """These are one checkpoint's sums, with its activations R limited, and centred and scaled on the training tokens.

    The fold axis ends with the held-out text.
    """

    mean: Float[Tensor, " width"]
    """It is in the checkpoint's own units."""
    scale: Float[Tensor, " component"]
    """This is the standard deviation per dimension, and 0 for a constant component."""
    cross: Float[Tensor, "fold feature width"]
    """This is AᵀR, with the code A centred too."""
    energy: Float[Tensor, "fold component"]
    """This is Σ‖r‖² over all tokens."""
    firing_energy: Float[Tensor, "fold feature component"]
    """This is Σ‖r‖² over the tokens where the feature fires, with r taken about the mean in `ActivationStats`."""
    limited: Int[Tensor, " component"]
    """This is the number of usable tokens on which the component's write was outlying."""
    limited_tokens: int
    """This is the number on which any component's was."""


@dataclass(frozen=True)
class _Block:
    """A block is the transposed code of the tokens that one span gives to one fold."""

    fold: int
    pattern: CompressedRows
    values: Float[Tensor, " entry"]


class LatentMoments:
    """A [token, feature] code is arranged here for sums by fold. The fold axis ends with the held-out text.

    The code is padded with a last feature that is always 1, so that each product with it gives plain sums too.
    """

    counts: Float[Tensor, " fold"]
    """This is the number of tokens."""
    mean: Float[Tensor, " feature"]
    """This is ā, over the training tokens."""
    squares: Float[Tensor, "fold feature"]
    """This is Σa², not centred."""
    variance: Float[Tensor, "fold feature"]
    """This is Σ(a − ā)²."""
    gram: Float[Tensor, "feature feature"]
    """This is AᵀA over the training tokens, centred on ā."""
    blocks: dict[int, list[_Block]]
    """Each span's blocks are kept under its first token."""

    def __init__(self, codes: csr_array, folds: Int[Tensor, " token"], source: Source, device: torch.device) -> None:
        self.source = source
        self.device = device
        self.features = codes.shape[1]
        self.usable = (folds != EXCLUDED).to(device)
        # Each fold's is an array of its own, so that they can be freed one by one.
        products = [torch.zeros(self.features + 1, self.features + 1, device=device) for _ in range(FOLDS + 1)]
        self.blocks = {span.start: self._add_span(products, codes[span], folds[span]) for span in source.spans}
        totals = torch.stack([product[-1] for product in products])
        self.counts, sums = totals[:, -1], totals[:, :-1]
        self.mean = sums[:FOLDS].sum(0) / self.counts[:FOLDS].sum()
        self.squares = torch.stack([product.diagonal()[:-1] for product in products])
        self._centred_sums = sums - self.counts[:, None] * self.mean
        self._centre([product[:, :-1] for product in products], self.mean)
        self._grams = [product[:-1, :-1] for product in products]
        self.variance = torch.stack([gram.diagonal() for gram in self._grams])
        self.gram = add_up(self._grams[:FOLDS])

    def give_up_grams(self) -> list[Float[Tensor, "feature feature"]]:
        """Hand over each fold's centred AᵀA, once. They are too large to keep beside their inverses."""
        return vars(self).pop("_grams")

    def _add_span(
        self, products: list[Float[Tensor, "padded padded"]], codes: csr_array, folds: Int[Tensor, " token"]
    ) -> list[_Block]:
        """Add one span's Σ[a, 1][a, 1]ᵀ to its folds' `products`, and return its blocks."""
        padded = hstack([codes, csr_array(np.ones((len(folds), 1), np.float32))], format="csr")
        pattern, values = entries_of(padded, self.device)
        dense = pattern.to_dense(values, self.features + 1)
        entry_folds = folds.to(self.device)[pattern.rows]
        blocks = []
        for fold in sorted(set(folds.tolist()) - {EXCLUDED}):
            inside = (entry_folds == fold).nonzero()[:, 0]
            by_token = CsrPattern.of(pattern.rows[inside].int(), pattern.columns[inside].int(), len(dense))
            by_feature, order = by_token.transposed(self.features + 1)
            block = _Block(fold, CompressedRows(by_feature.columns, by_feature.offsets), values[inside[order]])
            by_feature.add_product(products[fold], block.values, dense)
            blocks.append(block)
        return blocks

    def _centre(self, products: Sequence[Float[Tensor, "padded column"]], mean: Float[Tensor, " column"]) -> None:
        """Turn each fold's Σ[a, 1]yᵀ into Σ(a − ā)(y − mean)ᵀ, in place. The last row stays as it is."""
        for product, centred_sum in zip(products, self._centred_sums, strict=True):
            product[:-1].addr_(self.mean, product[-1], alpha=-1).addr_(centred_sum, mean, alpha=-1)

    def moments(self, checkpoint: int, stats: ActivationStats, *watchers: SpanWatcher) -> Moments:
        """Do as `measure_moments` does, for this code alone."""
        return measure_moments([self], checkpoint, stats, *watchers)[0]

    def moments_of(self, sums: "_CheckpointSums", stats: ActivationStats) -> Moments:
        """Centre and scale a checkpoint's sums, in place."""
        layout, cross, energy = self.source.layout, sums.cross, sums.energy

        # The origin is near the mean but not on it, because the limit on outliers was known only once the origin was.
        totals = cross[:, -1]
        tokens = self.counts[:FOLDS].sum()
        shift = totals[:FOLDS].sum(0) / tokens
        centred_energy = energy[:, -1] + layout.total(shift * (self.counts[:, None] * shift - 2 * totals))
        variance = centred_energy[:FOLDS].sum(0).clamp_min(0) / tokens / layout.widths.to(self.device)
        scale = variance.sqrt() * (stats.scale > 0).to(self.device)
        factor = reciprocal(scale)
        self._centre(cross.unbind(), shift)
        return Moments(
            mean=stats.mean.to(self.device) + shift,
            scale=scale,
            cross=cross[:, :-1].mul_(layout.spread(factor)),
            energy=centred_energy * factor * factor,
            firing_energy=energy[:, :-1].mul_(factor).mul_(factor),
            limited=sums.limited.cpu(),
            limited_tokens=int(sums.limited_tokens),
        )


class _CheckpointSums:
    """These are Σ[a, 1]rᵀ, Σ‖r‖² where each feature fires, and the counts of limited writes, for one code.

    Here r is the limited activations, less the mean in `ActivationStats`.
    """

    def __init__(self, code: LatentMoments) -> None:
        self._code = code
        layout, device = code.source.layout, code.device
        self.cross = torch.zeros(FOLDS + 1, code.features + 1, layout.width, device=device)
        self.energy = torch.zeros(FOLDS + 1, code.features + 1, len(layout.components), device=device)
        self.limited = torch.zeros(len(layout.components), dtype=torch.long, device=device)
        self.limited_tokens = self.limited.new_zeros(())

    def add(
        self,
        span: slice,
        chunk: Float[Tensor, "token width"],
        energy: Float[Tensor, "token component"],
        limited: Bool[Tensor, "token component"],
    ) -> None:
        limited = limited & self._code.usable[span, None]
        self.limited += limited.sum(0)
        self.limited_tokens += limited.any(1).sum()
        for block in self._code.blocks[span.start]:
            block.pattern.add_product(self.cross[block.fold], block.values, chunk)
            self.energy[block.fold] += block.pattern.matmul(torch.ones_like(block.values), energy)


def measure_moments(
    codes: Sequence[LatentMoments], checkpoint: int, stats: ActivationStats, *watchers: SpanWatcher
) -> list[Moments]:
    """Read a checkpoint once for all these codes of one source.

    `watchers` are shown each span's limited activations, less the mean in `stats`.
    """
    source, device = codes[0].source, codes[0].device
    all_sums = [_CheckpointSums(code) for code in codes]
    buffer = torch.empty(max(span.stop - span.start for span in source.spans), source.layout.width, device=device)
    chunks = read_centred(source, checkpoint, source.spans, stats.mean.to(device))
    for span, packed in zip(source.spans, chunks, strict=True):
        chunk = packed.restored(buffer)
        energy, limited = limit_deviations(chunk, source.layout, stats.usual_norm)
        for watch in watchers:
            watch(span, chunk)
        for sums in all_sums:
            sums.add(span, chunk, energy, limited)
    return [code.moments_of(sums, stats) for code, sums in zip(codes, all_sums, strict=True)]
