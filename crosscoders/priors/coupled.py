"""Exact inference over one component's features together, to measure what taking edges one by one loses.

At each step R = A V + noise, where the rows of V are N(0, signal²) for the features held and zero for the others.
Features whose codes overlap explain each other away, so the likelihood is no product over edges.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from crosscoders.errors import InputError
from crosscoders.priors.chains import Smoothed

_MOST_FEATURES = 16


@dataclass(frozen=True)
class CoupledModel:
    gram: Tensor
    """[feature, feature]: AᵀA"""
    signal: float
    noise: float

    def __post_init__(self) -> None:
        if len(self.gram) > _MOST_FEATURES:
            raise InputError(f"exact inference takes at most {_MOST_FEATURES} features, not {len(self.gram)}")

    @cached_property
    def _states(self) -> Tensor:
        """[state, feature], with the first feature as the highest bit."""
        count = len(self.gram)
        return (torch.arange(2**count)[:, None] >> torch.arange(count - 1, -1, -1) & 1).double()

    @cached_property
    def _solved(self) -> tuple[Tensor, Tensor]:
        held = self._states[:, :, None] * self._states[:, None]
        factor = torch.linalg.cholesky(held * self.gram * (self.signal / self.noise) ** 2 + torch.eye(len(self.gram)))
        return (torch.cholesky_inverse(factor) * held).flatten(1), factor.diagonal(dim1=1, dim2=2).log().sum(1)

    def log_likelihood(self, cross: Tensor) -> Tensor:
        """[step, state] relative to holding nothing, from [step, feature, width] AᵀR."""
        (inverses, half_log_determinants), cross = self._solved, cross.double()
        fit = (cross @ cross.mT).flatten(1) @ inverses.T * self.signal**2 / self.noise**4 / 2
        return fit - cross.shape[2] * half_log_determinants

    def edge_evidence(self, cross: Tensor) -> Tensor:
        """[step, feature] log L₁/L₀ from each unmasked decoder alone, which is all that an edge's chain sees."""
        inverse = torch.linalg.inv(self.gram.double())
        size, off = (inverse @ cross.double()).square().sum(2), self.noise**2 * inverse.diagonal()
        on = off + self.signal**2
        return (size * (1 / off - 1 / on) - cross.shape[2] * (on / off).log()) / 2

    def smooth(self, cross: Tensor, prevalence: Tensor, keep: Tensor) -> Smoothed:
        """[step, feature] under refresh chains with [feature] prevalences, kept with [interval, feature] chances."""
        likelihood, fresh = self.log_likelihood(cross).softmax(1), torch.stack([1 - prevalence, prevalence], 1).double()
        start = torch.where(self._states > 0, fresh[:, 1], fresh[:, 0]).prod(1)

        def predictions(steps: Tensor, keeps: Tensor) -> Tensor:
            predicted = [start]
            for each, kept in zip(steps[:-1], keeps, strict=True):
                state = predicted[-1] * each
                state /= state.sum()
                for feature, chance in enumerate(kept.tolist()):
                    state = state.view(2**feature, 2, -1)
                    state = chance * state + (1 - chance) * state.sum(1, keepdim=True) * fresh[feature, :, None]
                predicted.append(state.flatten())
            return torch.stack(predicted)

        # The chain is reversible, so the backward pass is the filter run from the other end.
        joint = predictions(likelihood, keep) * likelihood
        joint *= predictions(likelihood.flip(0), keep.flip(0)).flip(0) / start.clamp_min(1e-300)
        return Smoothed(joint @ self._states / joint.sum(1, keepdim=True))
