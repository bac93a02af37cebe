"""On how many tokens, and how many folds of documents, the measurement of an edge rests.

A token on which feature k fires weighs w = a_k² ‖r_c‖² in its edge to component c, so a few can outweigh the rest
through their code or through their writes. Weights are worth (Σw)² / Σw² equal ones, and so are the folds' sums.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from crosscoders.data.folds import FOLDS
from crosscoders.data.statistics import ActivationStats
from crosscoders.strength.moments import LatentMoments
from crosscoders.tensors import reciprocal

_FEW_TOKENS = 16
"""An edge must rest on more tokens than this, two to a fold. More would leave rare features undecided."""
_FEW_FOLDS = 3
"""It must rest on more of the eight folds than this. Ten documents that are dealt at random are worth nearly five."""


class Support:
    """Show every span of one checkpoint to `watch`, and then call `measure`."""

    def __init__(self, latent_moments: LatentMoments, stats: ActivationStats) -> None:
        self._code = latent_moments
        self._layout = layout = latent_moments.source.layout
        # Writes are scaled, or their fourth powers could leave the range of float32.
        self._factor = reciprocal(stats.scale.square() * layout.widths).to(latent_moments.device)
        self._sums = self._factor.new_zeros(FOLDS, latent_moments.features + 1, len(layout.components))
        self._squares = torch.zeros_like(self._sums[0])

    def watch(self, span: slice, chunk: Float[Tensor, "token width"]) -> None:
        energy = self._layout.energy(chunk).mul_(self._factor)
        for block in self._code.blocks[span.start]:
            if block.fold < FOLDS:
                self._sums[block.fold] += block.pattern.matmul(block.values**2, energy)
                self._squares += block.pattern.matmul(block.values**4, energy.square())

    def measure(self) -> Bool[Tensor, "component feature"]:
        """Mark the edges that rest on more than a few training tokens, and on more than a few folds."""
        by_fold = self._sums.double()
        total = by_fold.sum(0).square()
        broad = (total > _FEW_TOKENS * self._squares) & (total > _FEW_FOLDS * by_fold.square().sum(0))
        return broad[:-1].T.cpu()
