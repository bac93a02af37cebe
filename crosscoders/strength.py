"""Strength: the share of a component's energy that a feature writes, on the tokens where it fires."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from crosscoders.decoders import Regression
from crosscoders.folds import FOLDS
from crosscoders.moments import Moments
from crosscoders.survey import reciprocal


@dataclass(frozen=True)
class Strength:
    """Tensors of [component, feature], or of [step, component, feature] once stacked."""

    value: Tensor
    error: Tensor
    """The standard error, by jackknife over folds of documents."""
    half_gap: Tensor
    """One half of the documents measures value + half_gap, and the other value − half_gap."""

    @classmethod
    def stack(cls, strengths: Sequence["Strength"]) -> "Strength":
        return cls(*(torch.stack([vars(each)[name] for each in strengths]) for name in vars(strengths[0])))


def measure_strength(regression: Regression, moments: Moments) -> Strength:
    """‖v‖² is the mean product of estimates from disjoint folds, so noise adds nothing to it on average."""
    total = regression.layout.total
    deviations = regression.solve_without_each_fold(moments.cross)
    centre = deviations.mean(0)
    deviations -= centre
    noise = torch.stack([total(each.square()) for each in deviations]).sum(0) * (FOLDS - 1) / FOLDS
    square_norm = total(centre.square()) - noise
    square_norms = square_norm + 2 * total(deviations.mul_(centre))

    squares, energies = regression.code.squares[:FOLDS, :, None], moments.firing_energy[:FOLDS]
    square, energy = squares.sum(0), energies.sum(0)
    value = square_norm * square * reciprocal(energy)
    replicates = square_norms * (square - squares) * reciprocal(energy - energies)
    influence = (FOLDS - 1) * (replicates.mean(0) - replicates)
    error = (influence.square().sum(0) / FOLDS / (FOLDS - 1)).sqrt()
    return Strength(*(each.T.contiguous().cpu() for each in (value, error, influence[: FOLDS // 2].mean(0))))
