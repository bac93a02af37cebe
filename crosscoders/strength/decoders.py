"""Decoders in closed form: given the code, they are a ridge regression."""

from collections.abc import Iterator

import torch
from torch import Tensor

from crosscoders.data.folds import FOLDS, HELD_OUT
from crosscoders.data.layout import Layout
from crosscoders.strength.moments import LatentMoments
from crosscoders.tensors import reciprocal

_RIDGE = 1e-3


class DecoderRegression:
    """The normal equations of one code, inverted once for all checkpoints."""

    def __init__(self, code: LatentMoments) -> None:
        self.code = code
        self.layout = code.source.layout
        self._gram = code.gram[:FOLDS].sum(0)
        diagonal = self._gram.diagonal()
        diagonal += torch.where(diagonal > 0, _RIDGE * diagonal, 1)
        self._inverse = _invert(self._gram)
        self._inverses_without = [_invert(self._gram - gram) for gram in code.gram[:FOLDS]]

    def solve(self, cross: Tensor) -> Tensor:
        """[feature, width] decoders from the training tokens' AᵀR."""
        return self._inverse @ cross

    def solve_without_each_fold(self, cross_by_fold: Tensor) -> Iterator[Tensor]:
        cross = cross_by_fold[:FOLDS].sum(0)
        return (inverse @ (cross - cross_by_fold[fold]) for fold, inverse in enumerate(self._inverses_without))

    def solve_by_parts(self, cross_by_fold: Tensor, parts: int) -> Tensor:
        """[part, feature, width]: what each run of folds would give alone, to first order, so that none is singular."""
        whole = self.solve(cross_by_fold[:FOLDS].sum(0))
        crosses, grams = (each[:FOLDS].unflatten(0, (parts, -1)) for each in (cross_by_fold, self.code.gram))
        residuals = (cross.sum(0) - gram.sum(0) @ whole for cross, gram in zip(crosses, grams, strict=True))
        return torch.stack([whole + parts * self.solve(residual) for residual in residuals])

    def solve_masked(self, cross: Tensor, mask: Tensor) -> Tensor:
        """As `solve`, with each component using only its features in the [component, feature] mask."""
        decoders = torch.zeros_like(cross)
        for columns, held in zip(self.layout.columns, mask.to(cross.device), strict=True):
            support = held.nonzero()[:, 0]
            factor = torch.linalg.cholesky(self._gram[support[:, None], support].double())
            decoders[support, columns] = torch.cholesky_solve(cross[support, columns].double(), factor).float()
        return decoders

    def held_out_error(self, decoders: Tensor, cross: Tensor, energy: Tensor) -> Tensor:
        """[component] squared error, from the held-out tokens' AᵀR and Σ‖r‖²."""
        change = (decoders * (self.code.gram[HELD_OUT] @ decoders - 2 * cross)).sum(0)
        return (energy + self.layout.total(change)).clamp_min(0)


def relative_change(layout: Layout, before: Tensor | None, after: Tensor) -> Tensor:
    """[component, feature]: ‖Δv‖² over the sum of the two ‖v‖², and 0 if there is nothing before."""
    before = after if before is None else before
    change, size = layout.energy(after - before), layout.energy(after) + layout.energy(before)
    return (change * reciprocal(size)).T.contiguous().cpu()


def _invert(gram: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(gram.double())).float()
