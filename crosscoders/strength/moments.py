"""The sums that stand in for the activations: AᵀA once, and AᵀR from one pass over each checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array, hstack
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, FOLDS
from crosscoders.data.source import Source, read_centred
from crosscoders.data.statistics import ActivationStats
from crosscoders.sparse import CsrPattern
from crosscoders.tensors import reciprocal

SpanWatcher = Callable[[slice, Float[Tensor, "token width"]], None]


@dataclass(frozen=True)
class Moments:
    """These are one checkpoint's sums, with its activations R centred and scaled on the training tokens.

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


@dataclass(frozen=True)
class _Block:
    """A block is the transposed code of the tokens that one span gives to one fold."""

    fold: int
    pattern: CsrPattern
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
    gram: Float[Tensor, "fold feature feature"]
    """This is AᵀA, centred on ā."""

    def __init__(self, codes: csr_array, folds: Int[Tensor, " token"], source: Source, device: torch.device) -> None:
        self.source = source
        self.device = device
        self.features = codes.shape[1]
        products = torch.zeros(FOLDS + 1, self.features + 1, self.features + 1, device=device)
        self._blocks = [self._add_span(products, codes[span], folds[span]) for span in source.spans]
        self.counts = products[:, -1, -1].clone()
        sums = products[:, -1, :-1].clone()
        self.mean = sums[:FOLDS].sum(0) / self.counts[:FOLDS].sum()
        self.squares = products.diagonal(dim1=1, dim2=2)[:, :-1].clone()
        self._centred_sums = sums - self.counts[:, None] * self.mean
        self.gram = self._centre(products[:, :, :-1], self.mean)

    def _add_span(
        self, products: Float[Tensor, "fold padded padded"], codes: csr_array, folds: Int[Tensor, " token"]
    ) -> list[_Block]:
        """Add one span's Σ[a, 1][a, 1]ᵀ to `products`, and return its blocks."""
        padded = hstack([codes, csr_array(np.ones((len(folds), 1), np.float32))], format="csr")
        entries = padded.tocoo()
        rows, columns, values = (torch.from_numpy(array).to(self.device) for array in (*entries.coords, entries.data))
        dense = torch.zeros(padded.shape, device=self.device).index_put_((rows, columns), values)
        entry_folds = folds.to(self.device)[rows]
        blocks = []
        for fold in sorted(set(folds.tolist()) - {EXCLUDED}):
            inside = entry_folds == fold
            by_token = CsrPattern.of(rows[inside].int(), columns[inside].int(), len(dense))
            by_feature, order = by_token.transposed(self.features + 1)
            block = _Block(fold, by_feature, values[inside][order])
            by_feature.add_product(products[fold], block.values, dense)
            blocks.append(block)
        return blocks

    def _centre(
        self, products: Float[Tensor, "fold padded column"], mean: Float[Tensor, " column"]
    ) -> Float[Tensor, "fold feature column"]:
        """Turn each fold's Σ[a, 1]yᵀ into Σ(a − ā)(y − mean)ᵀ, in place."""
        for product, centred_sum in zip(products, self._centred_sums, strict=True):
            product[:-1].addr_(self.mean, product[-1], alpha=-1).addr_(centred_sum, mean, alpha=-1)
        return products[:, :-1]

    def moments(self, checkpoint: int, stats: ActivationStats, watch: SpanWatcher | None = None) -> Moments:
        """Read a checkpoint once. `watch` is shown each span's activations, less the mean in `stats`."""
        layout = self.source.layout
        origin = stats.mean.to(self.device)
        cross, energy = self._sum_checkpoint(checkpoint, origin, watch)

        # The origin is near the mean but not on it, because the code leaves out other checkpoints' sinks too.
        sums = cross[:, -1]
        tokens = self.counts[:FOLDS].sum()
        shift = sums[:FOLDS].sum(0) / tokens
        centred_energy = energy[:, -1] + layout.total(shift * (self.counts[:, None] * shift - 2 * sums))
        variance = centred_energy[:FOLDS].sum(0).clamp_min(0) / tokens / layout.widths.to(self.device)
        scale = variance.sqrt() * (stats.scale > 0).to(self.device)
        factor = reciprocal(scale)
        return Moments(
            mean=origin + shift,
            scale=scale,
            cross=self._centre(cross, shift).mul_(layout.spread(factor)),
            energy=centred_energy * factor * factor,
            firing_energy=energy[:, :-1] * factor * factor,
        )

    def _sum_checkpoint(
        self, checkpoint: int, origin: Float[Tensor, " width"], watch: SpanWatcher | None
    ) -> tuple[Float[Tensor, "fold padded width"], Float[Tensor, "fold padded component"]]:
        """Return Σ[a, 1]rᵀ, and Σ‖r‖² where each feature fires, for r the activations less `origin`."""
        layout = self.source.layout
        spans = self.source.spans
        cross = torch.zeros(FOLDS + 1, self.features + 1, layout.width, device=self.device)
        energy = torch.zeros(FOLDS + 1, self.features + 1, len(layout.components), device=self.device)
        buffer = torch.empty(max(span.stop - span.start for span in spans), layout.width, device=self.device)
        chunks = read_centred(self.source, checkpoint, spans, origin)
        for span, blocks, packed in zip(spans, self._blocks, chunks, strict=True):
            chunk = packed.restored(buffer)
            if watch:
                watch(span, chunk)
            token_energy = layout.energy(chunk)
            for block in blocks:
                block.pattern.add_product(cross[block.fold], block.values, chunk)
                energy[block.fold] += block.pattern.matmul(torch.ones_like(block.values), token_energy)
        return cross, energy
