"""Strength: the share of a component's energy that a feature writes, on the tokens where it fires."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.data.folds import FOLDS
from crosscoders.strength.decoders import DecoderRegression
from crosscoders.strength.moments import Moments
from crosscoders.tensors import reciprocal


@dataclass(frozen=True)
class Strength:
    """Each edge's strength and its uncertainty are given for one checkpoint or, once stacked, for a series."""

    value: Float[Tensor, "*step component feature"]
    error: Float[Tensor, "*step component feature"]
    """This is the standard error, by jackknife over folds of documents."""
    split_half_deviation: Float[Tensor, "*step component feature"]
    """To first order, one half of the documents measures the value plus this, and the other the value less this."""

    @classmethod
    def stack(cls, strengths: Sequence["Strength"]) -> "Strength":
        return cls(*(torch.stack([vars(strength)[name] for strength in strengths]) for name in vars(strengths[0])))


def measure_strength(
    regression: DecoderRegression, moments: Moments
) -> tuple[Strength, Float[Tensor, "feature width"]]:
    """Return one checkpoint's strengths, and the decoders that they come from.

    The strength of feature k in component c is

        Σ a_k² ‖v_ck‖² / Σ ‖r_c‖²,

    with both sums over the training tokens on which k fires. ‖v‖² is the mean product of estimates from disjoint
    folds, so noise adds nothing to it and it can be negative. The standard error comes from leaving out each fold.
    """
    decoders = regression.solve(moments.cross[:FOLDS].sum(0))
    square_norm, square_norm_replicates = _square_norms(regression, moments, decoders)

    squares_by_fold = regression.code.squares[:FOLDS, :, None]
    energy_by_fold = moments.firing_energy[:FOLDS]
    squares = squares_by_fold.sum(0)
    energy = energy_by_fold.sum(0)
    value = square_norm * squares * reciprocal(energy)
    replicates = square_norm_replicates * (squares - squares_by_fold) * reciprocal(energy - energy_by_fold)
    influence = (FOLDS - 1) * (replicates.mean(0) - replicates)
    error = (influence.square().sum(0) / FOLDS / (FOLDS - 1)).sqrt()
    split_half_deviation = influence[: FOLDS // 2].mean(0)
    return Strength(*(field.T.contiguous().cpu() for field in (value, error, split_half_deviation))), decoders


def _square_norms(
    regression: DecoderRegression, moments: Moments, decoders: Float[Tensor, "feature width"]
) -> tuple[Float[Tensor, "feature component"], Float[Tensor, "fold feature component"]]:
    """Return ‖v‖² less the jackknife's estimate of its noise, and the same to first order without each fold."""
    layout = regression.layout
    mean_deviation = torch.zeros_like(decoders)
    scatter, along = [], []
    for replicate in regression.solve_without_each_fold(moments.cross):
        deviation = replicate.sub_(decoders)
        mean_deviation.add_(deviation, alpha=1 / FOLDS)
        scatter.append(layout.energy(deviation))
        along.append(layout.total(deviation.mul_(decoders)))
    noise = (FOLDS - 1) * (torch.stack(scatter).mean(0) - layout.energy(mean_deviation))
    square_norm = layout.energy(mean_deviation.add_(decoders)) - noise
    return square_norm, square_norm + 2 * (torch.stack(along) - torch.stack(along).mean(0))
