"""The sums that stand in for the activations: AᵀA once, and AᵀR from one pass over each checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, FOLDS
from crosscoders.data.source import Source, read_centred
from crosscoders.data.statistics import ActivationStats
from crosscoders.sparse import CsrPattern
from crosscoders.tensors import reciprocal


@dataclass(frozen=True)
class Moments:
    """One checkpoint, centred and scaled on its training tokens. The fold axis ends with the held-out text."""

    mean: Tensor
    """[width], in the checkpoint's own units."""
    scale: Tensor
    """[component]"""
    cross: Tensor
    """[fold, feature, width]: centred AᵀR."""
    energy: Tensor
    """[fold, component]: Σ‖r‖²."""
    firing_energy: Tensor
    """[fold, feature, component]: Σ‖r‖² over the tokens where the feature fires."""


@dataclass(frozen=True)
class _Block:
    """The transposed code of the tokens that one span gives to one fold."""

    fold: int
    pattern: CsrPattern
    values: Tensor


class LatentMoments:
    """A code arranged for sums by fold. A constant last feature makes each product give plain sums too."""

    def __init__(self, codes: csr_array, folds: Tensor, source: Source, device: torch.device) -> None:
        self.source, self.device = source, device
        self.features = codes.shape[1]
        self._blocks: list[list[_Block]] = []
        raw = torch.zeros(FOLDS + 1, self.features + 1, self.features + 1, device=device)
        for span in source.spans:
            padded = hstack([codes[span], csr_array(np.ones((len(folds[span]), 1), np.float32))], format="csr")
            entries = padded.tocoo()
            rows, columns, values = (torch.from_numpy(a).to(device) for a in (*entries.coords, entries.data))
            dense = torch.zeros(padded.shape, device=device).index_put_((rows, columns), values)
            entry_folds = folds[span].to(device)[rows]
            self._blocks.append([])
            for fold in sorted(set(folds[span].tolist()) - {EXCLUDED}):
                inside = entry_folds == fold
                by_token = CsrPattern.of(rows[inside].int(), columns[inside].int(), len(dense))
                pattern, order = by_token.transposed(self.features + 1)
                self._blocks[-1].append(_Block(fold, pattern, values[inside][order]))
                pattern.add_product(raw[fold], self._blocks[-1][-1].values, dense)
        self.counts = raw[:, -1, -1].clone()
        sums = raw[:, -1, :-1].clone()
        self.mean = sums[:FOLDS].sum(0) / self.counts[:FOLDS].sum()
        self.squares = raw.diagonal(dim1=1, dim2=2)[:, :-1].clone()
        """[fold, feature]: Σa², not centred."""
        self._centred_sums = sums - self.counts[:, None] * self.mean
        self.gram = self._centre(raw[:, :, :-1], self.mean)
        """[fold, feature, feature]: centred AᵀA."""

    def _centre(self, products: Tensor, mean: Tensor) -> Tensor:
        """Σ(a − ā)(y − mean)ᵀ by fold, in place, from Σ[a, 1]yᵀ."""
        for product, centred_sum in zip(products, self._centred_sums, strict=True):
            product[:-1].addr_(self.mean, product[-1], alpha=-1).addr_(centred_sum, mean, alpha=-1)
        return products[:, :-1]

    def moments(
        self, checkpoint: int, stats: ActivationStats, watch: Callable[[slice, Tensor], None] | None = None
    ) -> Moments:
        """`watch` is shown each span's activations, less the survey's mean."""
        layout, device = self.source.layout, self.device
        origin = stats.mean.to(device)
        cross = torch.zeros(FOLDS + 1, self.features + 1, layout.width, device=device)
        energy = torch.zeros(FOLDS + 1, self.features + 1, len(layout.components), device=device)
        spans = self.source.spans
        room = torch.empty(max(span.stop - span.start for span in spans), layout.width, device=device)
        chunks = read_centred(self.source, checkpoint, spans, origin)
        for span, blocks, offsets in zip(spans, self._blocks, chunks, strict=True):
            chunk = offsets.restored(room)
            if watch:
                watch(span, chunk)
            token_energy = layout.energy(chunk)
            for block in blocks:
                block.pattern.add_product(cross[block.fold], block.values, chunk)
                energy[block.fold] += block.pattern.matmul(torch.ones_like(block.values), token_energy)

        sums, tokens = cross[:, -1], self.counts[:FOLDS].sum()
        shift = sums[:FOLDS].sum(0) / tokens
        total = energy[:, -1] + layout.total(shift * (self.counts[:, None] * shift - 2 * sums))
        variance = total[:FOLDS].sum(0).clamp_min(0) / tokens / layout.widths.to(device)
        scale = variance.sqrt() * (stats.scale > 0).to(device)
        factor = reciprocal(scale)
        return Moments(
            mean=origin + shift,
            scale=scale,
            cross=self._centre(cross, shift).mul_(layout.spread(factor)),
            energy=total * factor * factor,
            firing_energy=energy[:, :-1] * factor * factor,
        )
