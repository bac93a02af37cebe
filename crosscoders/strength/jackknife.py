"""Strength: the share of a component's energy that a feature writes, on the tokens where it fires."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from crosscoders.data.folds import FOLDS
from crosscoders.strength.decoders import DecoderRegression
from crosscoders.strength.moments import Moments
from crosscoders.tensors import reciprocal


@dataclass(frozen=True)
class Strength:
    """Tensors of [component, feature], or of [step, component, feature] once stacked."""

    value: Tensor
    error: Tensor
    """The standard error, by jackknife over folds of documents."""
    split_half_deviation: Tensor
    """One half of the documents measures value + half_gap, and the other value − half_gap."""

    @classmethod
    def stack(cls, strengths: Sequence["Strength"]) -> "Strength":
        return cls(*(torch.stack([vars(each)[name] for each in strengths]) for name in vars(strengths[0])))


def measure_strength(regression: DecoderRegression, moments: Moments) -> tuple[Strength, Tensor]:
    """With the decoders. ‖v‖² is the mean product of estimates from disjoint folds, so noise adds nothing to it."""
    total, energy = regression.layout.total, regression.layout.energy
    whole = regression.solve(moments.cross[:FOLDS].sum(0))
    drift, scatter, along = torch.zeros_like(whole), [], []
    for decoders in regression.solve_without_each_fold(moments.cross):
        deviation = decoders.sub_(whole)
        drift.add_(deviation, alpha=1 / FOLDS)
        along.append(total(deviation * whole))
        scatter.append(energy(deviation))
    noise = (FOLDS - 1) * (torch.stack(scatter).mean(0) - energy(drift))
    square_norm = energy(drift.add_(whole)) - noise
    square_norms = square_norm + 2 * (torch.stack(along) - torch.stack(along).mean(0))

    squares, energies = regression.code.squares[:FOLDS, :, None], moments.firing_energy[:FOLDS]
    square, firing = squares.sum(0), energies.sum(0)
    value = square_norm * square * reciprocal(firing)
    replicates = square_norms * (square - squares) * reciprocal(firing - energies)
    influence = (FOLDS - 1) * (replicates.mean(0) - replicates)
    error = (influence.square().sum(0) / FOLDS / (FOLDS - 1)).sqrt()
    return Strength(*(each.T.contiguous().cpu() for each in (value, error, influence[: FOLDS // 2].mean(0)))), whole
