"""Decoders in closed form: given the code, they are a ridge regression."""

from collections.abc import Iterator

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from crosscoders.data.folds import FOLDS, HELD_OUT
from crosscoders.data.layout import Layout
from crosscoders.strength.moments import LatentMoments
from crosscoders.tensors import reciprocal

_RIDGE = 1e-3
"""As a share of each feature's own variance, it keeps near copies solvable and shrinks other decoders very little."""


class DecoderRegression:
    """The normal equations of one code are inverted once, and serve all checkpoints.

    With A the centred code and R a checkpoint's centred and scaled activations, the decoders are

        V = (AᵀA + ridge · diag(AᵀA))⁻¹ AᵀR.

    A feature that never varies on the training tokens gets a decoder of 0. `cross` is AᵀR throughout.
    """

    def __init__(self, code: LatentMoments) -> None:
        self.code = code
        self.layout = code.source.layout
        self._gram = code.gram[:FOLDS].sum(0)
        diagonal = self._gram.diagonal()
        diagonal += torch.where(diagonal > 0, _RIDGE * diagonal, 1)
        self._inverse = _invert(self._gram)
        self._inverses_without = [_invert(self._gram - gram) for gram in code.gram[:FOLDS]]

    def solve(self, cross: Float[Tensor, "feature width"]) -> Float[Tensor, "feature width"]:
        """Return the decoders, given the training tokens' AᵀR."""
        return self._inverse @ cross

    def solve_without_each_fold(
        self, cross_by_fold: Float[Tensor, "fold feature width"]
    ) -> Iterator[Float[Tensor, "feature width"]]:
        cross = cross_by_fold[:FOLDS].sum(0)
        return (inverse @ (cross - cross_by_fold[fold]) for fold, inverse in enumerate(self._inverses_without))

    def solve_by_parts(
        self, cross_by_fold: Float[Tensor, "fold feature width"], parts: int
    ) -> Float[Tensor, "part feature width"]:
        """Return the decoders that each of `parts` equal runs of folds would give alone.

        They are taken to first order about the decoders of all folds, so that no part's equations are singular.
        """
        whole = self.solve(cross_by_fold[:FOLDS].sum(0))
        crosses = rearrange(cross_by_fold[:FOLDS], "(part fold) ... -> part fold ...", part=parts)
        grams = rearrange(self.code.gram[:FOLDS], "(part fold) ... -> part fold ...", part=parts)
        residuals = (cross.sum(0) - gram.sum(0) @ whole for cross, gram in zip(crosses, grams, strict=True))
        return torch.stack([whole + parts * self.solve(residual) for residual in residuals])

    def solve_masked(
        self, cross: Float[Tensor, "feature width"], mask: Bool[Tensor, "component feature"]
    ) -> Float[Tensor, "feature width"]:
        """Solve for each component with only the features that it holds. The other decoders are 0."""
        decoders = torch.zeros_like(cross)
        for columns, held in zip(self.layout.columns, mask.to(cross.device), strict=True):
            support = held.nonzero()[:, 0]
            factor = torch.linalg.cholesky(self._gram[support[:, None], support].double())
            decoders[support, columns] = torch.cholesky_solve(cross[support, columns].double(), factor).float()
        return decoders

    def held_out_error(
        self,
        decoders: Float[Tensor, "feature width"],
        cross: Float[Tensor, "feature width"],
        energy: Float[Tensor, " component"],
    ) -> Float[Tensor, " component"]:
        """Return the squared error ‖R − AV‖² on the held-out tokens, given their AᵀR and Σ‖r‖²."""
        change = (decoders * (self.code.gram[HELD_OUT] @ decoders - 2 * cross)).sum(0)
        return (energy + self.layout.total(change)).clamp_min(0)


def relative_change(
    layout: Layout, before: Float[Tensor, "feature width"] | None, after: Float[Tensor, "feature width"]
) -> Float[Tensor, "component feature"]:
    """Return ‖after − before‖² / (‖after‖² + ‖before‖²) for each edge's decoder, or 0 if there is nothing before."""
    before = after if before is None else before
    change = layout.energy(after - before)
    size = layout.energy(after) + layout.energy(before)
    return (change * reciprocal(size)).T.contiguous().cpu()


def _invert(gram: Float[Tensor, "feature feature"]) -> Float[Tensor, "feature feature"]:
    return torch.cholesky_inverse(torch.linalg.cholesky(gram.double())).float()
