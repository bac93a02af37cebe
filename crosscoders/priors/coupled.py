"""Exact inference over one component's features together, to measure what taking edges one by one loses.

At each step R = A V + noise, where the rows of V are N(0, signal²) for the features held and zero for the others.
Features whose codes overlap explain each other away, so the likelihood is no product over edges.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from crosscoders.errors import InputError
from crosscoders.priors.chains import Smoothed

_MOST_FEATURES = 16
"""Time and memory double with each feature, because every combination of them is a state."""


@dataclass(frozen=True)
class CoupledModel:
    """One component's features as a single chain, on the CPU. Its methods take `cross`, which is AᵀR at each step."""

    gram: Float[Tensor, "feature feature"]
    """AᵀA."""
    signal: float
    """The standard deviation of each entry of a held feature's direction."""
    noise: float
    """The standard deviation of the noise in each entry of R."""

    def __post_init__(self) -> None:
        if len(self.gram) > _MOST_FEATURES:
            raise InputError(f"exact inference takes at most {_MOST_FEATURES} features, not {len(self.gram)}")

    @cached_property
    def _states(self) -> Float[Tensor, "state feature"]:
        """Every combination of features held, with the first feature as the highest bit of the state's index."""
        count = len(self.gram)
        return (torch.arange(2**count)[:, None] >> torch.arange(count - 1, -1, -1) & 1).double()

    @cached_property
    def _solved(self) -> tuple[Float[Tensor, "state pair"], Float[Tensor, " state"]]:
        """For each state, the inverse of I + (signal / noise)² AᵀA on its features, and half its log determinant."""
        held = self._states[:, :, None] * self._states[:, None]
        factor = torch.linalg.cholesky(held * self.gram * (self.signal / self.noise) ** 2 + torch.eye(len(self.gram)))
        inverses = rearrange(torch.cholesky_inverse(factor) * held, "state feature other -> state (feature other)")
        return inverses, factor.diagonal(dim1=1, dim2=2).log().sum(1)

    def log_likelihood(self, cross: Float[Tensor, "step feature width"]) -> Float[Tensor, "step state"]:
        """Return each state's log likelihood, relative to holding nothing."""
        inverses, half_log_determinants = self._solved
        cross = cross.double()
        products = rearrange(cross @ cross.mT, "step feature other -> step (feature other)")
        explained = products @ inverses.T * self.signal**2 / self.noise**4 / 2
        return explained - cross.shape[2] * half_log_determinants

    def edge_evidence(self, cross: Float[Tensor, "step feature width"]) -> Float[Tensor, "step feature"]:
        """Return log L₁/L₀ from each unmasked decoder alone, which is all that an edge's chain sees."""
        inverse = torch.linalg.inv(self.gram.double())
        square_norm = (inverse @ cross.double()).square().sum(2)
        variance_off = self.noise**2 * inverse.diagonal()
        variance_on = variance_off + self.signal**2
        log_determinant_ratio = cross.shape[2] * (variance_on / variance_off).log()
        return (square_norm * (1 / variance_off - 1 / variance_on) - log_determinant_ratio) / 2

    def smooth(
        self,
        cross: Float[Tensor, "step feature width"],
        prevalence: Float[Tensor, " feature"],
        keep: Float[Tensor, "interval feature"],
    ) -> Smoothed:
        """Return the probability that each feature is held at each step, under refresh chains.

        Over each interval a feature keeps its state with the probability `keep`, or is drawn anew from `prevalence`.
        """
        likelihood = self.log_likelihood(cross).softmax(1)
        fresh = torch.stack([1 - prevalence, prevalence], 1).double()
        start = torch.where(self._states > 0, fresh[:, 1], fresh[:, 0]).prod(1)
        joint = _predict(start, fresh, likelihood, keep) * likelihood
        # The chain is reversible, so the backward pass is the filter run from the other end.
        joint *= _predict(start, fresh, likelihood.flip(0), keep.flip(0)).flip(0) / start.clamp_min(1e-300)
        return Smoothed(joint @ self._states / joint.sum(1, keepdim=True))


def _predict(
    start: Float[Tensor, " state"],
    fresh: Float[Tensor, "feature 2"],
    likelihood: Float[Tensor, "step state"],
    keep: Float[Tensor, "interval feature"],
) -> Float[Tensor, "step state"]:
    """Return each step's distribution given the earlier steps. `fresh` is what a refreshed feature is drawn from."""
    predicted = [start]
    for step_likelihood, chances in zip(likelihood[:-1], keep, strict=True):
        state = predicted[-1] * step_likelihood
        state /= state.sum()
        for feature, chance in enumerate(chances.tolist()):
            state = rearrange(state, "(higher bit lower) -> higher bit lower", higher=2**feature, bit=2)
            state = (chance * state + (1 - chance) * state.sum(1, keepdim=True) * fresh[feature, :, None]).flatten()
        predicted.append(state)
    return torch.stack(predicted)
