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
from crosscoders.sparse import CsrPattern
from crosscoders.tensors import reciprocal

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
    blocks: dict[int, list[_Block]]
    """Each span's blocks are kept under its first token."""

    def __init__(self, codes: csr_array, folds: Int[Tensor, " token"], source: Source, device: torch.device) -> None:
        self.source = source
        self.device = device
        self.features = codes.shape[1]
        self._usable = (folds != EXCLUDED).to(device)
        products = torch.zeros(FOLDS + 1, self.features + 1, self.features + 1, device=device)
        self.blocks = {span.start: self._add_span(products, codes[span], folds[span]) for span in source.spans}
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

    def moments(self, checkpoint: int, stats: ActivationStats, *watchers: SpanWatcher) -> Moments:
        """Read a checkpoint once. `watchers` are shown each span's limited activations, less the mean in `stats`."""
        layout = self.source.layout
        origin = stats.mean.to(self.device)
        cross, energy, limited = self._sum_checkpoint(checkpoint, stats, watchers)

        # The origin is near the mean but not on it, because the limit on outliers was known only once the origin was.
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
            limited=limited.sum(0).cpu(),
            limited_tokens=int(limited.any(1).sum()),
        )

    def _sum_checkpoint(
        self, checkpoint: int, stats: ActivationStats, watchers: Sequence[SpanWatcher]
    ) -> tuple[
        Float[Tensor, "fold padded width"], Float[Tensor, "fold padded component"], Bool[Tensor, "outlier component"]
    ]:
        """Return Σ[a, 1]rᵀ, Σ‖r‖² where each feature fires, and which writes were limited on each token that had any.

        Here r is the limited activations, less the mean in `stats`.
        """
        layout = self.source.layout
        spans = self.source.spans
        cross = torch.zeros(FOLDS + 1, self.features + 1, layout.width, device=self.device)
        energy = torch.zeros(FOLDS + 1, self.features + 1, len(layout.components), device=self.device)
        buffer = torch.empty(max(span.stop - span.start for span in spans), layout.width, device=self.device)
        chunks = read_centred(self.source, checkpoint, spans, stats.mean.to(self.device))
        outliers = []
        for span, packed in zip(spans, chunks, strict=True):
            chunk = packed.restored(buffer)
            token_energy, limited = limit_deviations(chunk, layout, stats.usual_norm)
            outliers.append(limited[limited.any(1) & self._usable[span]])
            for watch in watchers:
                watch(span, chunk)
            for block in self.blocks[span.start]:
                block.pattern.add_product(cross[block.fold], block.values, chunk)
                energy[block.fold] += block.pattern.matmul(torch.ones_like(block.values), token_energy)
        return cross, energy, torch.cat(outliers)
