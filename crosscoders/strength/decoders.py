"""Decoders in closed form: given the code, they are a ridge regression."""

from collections.abc import Iterator
from itertools import batched

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from crosscoders.data.folds import FOLDS
from crosscoders.data.layout import Layout
from crosscoders.strength.moments import LatentMoments
from crosscoders.tensors import add_up, reciprocal

_RIDGE = 1e-3
"""As a share of each feature's own variance, it keeps near copies solvable and shrinks other decoders very little."""


class DecoderRegression:
    """The normal equations of one code are inverted once, and serve all checkpoints.

    With A the centred code and R a checkpoint's centred and scaled activations, the decoders are

        V = (AᵀA + ridge · diag(AᵀA))⁻¹ AᵀR.

    A feature that never varies on the training tokens gets a decoder of 0. `cross` is AᵀR throughout. With
    `parts`, the Gram matrices of that many equal runs of folds are kept too, for `solve_by_parts`.
    """

    def __init__(self, code: LatentMoments, parts: int = 0) -> None:
        self.code = code
        self.layout = code.source.layout
        diagonal = code.gram.diagonal()
        self._ridge = torch.where(diagonal > 0, _RIDGE * diagonal, 1)
        grams = code.give_up_grams()
        self._held_out_gram = grams.pop()
        self._grams_of_parts = [add_up(run) for run in batched(grams, FOLDS // parts)] if parts else []
        self._inverses_without = [_invert(code.gram - grams.pop(0), self._ridge) for _ in range(FOLDS)]
        self._inverse = _invert(code.gram, self._ridge)

    def solve(self, cross: Float[Tensor, "feature width"]) -> Float[Tensor, "feature width"]:
        """Return the decoders, given the training tokens' AᵀR."""
        return self._inverse @ cross

    def solve_without_each_fold(
        self, cross_by_fold: Float[Tensor, "fold feature width"]
    ) -> Iterator[Float[Tensor, "feature width"]]:
        """Each result is written over the one before."""
        cross = cross_by_fold[:FOLDS].sum(0)
        rest, decoders = torch.empty_like(cross), torch.empty_like(cross)
        for fold, inverse in enumerate(self._inverses_without):
            yield torch.mm(inverse, torch.sub(cross, cross_by_fold[fold], out=rest), out=decoders)

    def solve_by_parts(
        self, cross_by_fold: Float[Tensor, "fold feature width"], whole: Float[Tensor, "feature width"]
    ) -> Float[Tensor, "part feature width"]:
        """Return the decoders that each part would give alone, which are written over `cross_by_fold`.

        They are taken to first order about `whole`, those of all folds, so that no part's equations are singular.
        """
        parts = len(self._grams_of_parts)
        for part, (crosses, gram) in enumerate(
            zip(cross_by_fold[:FOLDS].chunk(parts), self._grams_of_parts, strict=True)
        ):
            residual = crosses.sum(0).addmm_(gram, whole, alpha=-1)
            cross_by_fold[part].copy_(whole).addmm_(self._inverse, residual, alpha=parts)
        return cross_by_fold[:parts]

    def solve_masked(
        self, cross: Float[Tensor, "feature width"], mask: Bool[Tensor, "component feature"]
    ) -> Float[Tensor, "feature width"]:
        """Solve for each component with only the features that it holds. The other decoders are 0."""
        decoders = torch.zeros_like(cross)
        for columns, held in zip(self.layout.columns, mask.to(cross.device), strict=True):
            support = held.nonzero()[:, 0]
            factor = _factorise(self.code.gram[support[:, None], support], self._ridge[support])
            decoders[support, columns] = torch.cholesky_solve(cross[support, columns].double(), factor).float()
        return decoders

    def held_out_error(
        self,
        decoders: Float[Tensor, "feature width"],
        cross: Float[Tensor, "feature width"],
        energy: Float[Tensor, " component"],
    ) -> Float[Tensor, " component"]:
        """Return the squared error ‖R − AV‖² on the held-out tokens, given their AᵀR and Σ‖r‖²."""
        change = (self._held_out_gram @ decoders).sub_(cross, alpha=2).mul_(decoders).sum(0)
        return (energy + self.layout.total(change)).clamp_min(0)


def relative_change(
    layout: Layout, before: Float[Tensor, "feature width"] | None, after: Float[Tensor, "feature width"]
) -> Float[Tensor, "component feature"]:
    """Return ‖after − before‖² / (‖after‖² + ‖before‖²) for each edge's decoder, or 0 if there is nothing before."""
    before = after if before is None else before
    change = layout.energy(after - before)
    size = layout.energy(after) + layout.energy(before)
    return (change * reciprocal(size)).T.contiguous().cpu()


def _factorise(
    gram: Float[Tensor, "feature feature"], ridge: Float[Tensor, " feature"]
) -> Float[Tensor, "feature feature"]:
    """Return the Cholesky factor of gram + diag(ridge), in float64."""
    ridged = gram.double()
    ridged.diagonal().add_(ridge)
    return torch.linalg.cholesky(ridged)


def _invert(
    gram: Float[Tensor, "feature feature"], ridge: Float[Tensor, " feature"]
) -> Float[Tensor, "feature feature"]:
    return torch.cholesky_inverse(_factorise(gram, ridge)).float()
