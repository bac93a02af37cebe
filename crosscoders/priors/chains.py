"""Hidden Markov chains, one for each edge and each point of a grid.

`ratio` is the likelihood ratio L₁/L₀ of each measurement. A chain's own arrays broadcast to
[point, component, feature], so one call serves every edge at every point.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

PerChain = Float[Tensor, "*#chain"]
"""A number for each chain, in any shape that broadcasts to [point, component, feature]."""
_Distribution = Float[Tensor, "point component feature bin"]
"""The state of a `LatentChain`."""

_PRODUCTS_PER_LOG = 4
"""Logs are slow, so likelihoods are multiplied first. Four at `MaskModel`'s limit of e^±14 still fit in float32."""
_TINY = 1e-30


@dataclass(frozen=True)
class Filtered:
    """What is known at each step from that step and the earlier ones."""

    probability: Float[Tensor, "step component feature"]


@dataclass(frozen=True)
class Smoothed:
    """What is known at each step from all steps, later ones included."""

    probability: Float[Tensor, "step *component feature"]
    """`CoupledModel` is of one component, and gives no such axis."""


class Chain(ABC):
    """The forward and backward passes. A subclass says what a state is, and how it moves."""

    @abstractmethod
    def _forward(
        self, ratio: Float[Tensor, "step component feature"]
    ) -> Iterator[tuple[Float[Tensor, "*state"], PerChain]]:
        """Yield each step's filtered state, and the likelihood of its evidence given the past."""

    @abstractmethod
    def _on(self, state: Float[Tensor, "*state"]) -> PerChain:
        """Return the probability that the edge is on."""

    @abstractmethod
    def _back(
        self, step: int, filtered: Float[Tensor, "*state"], following: Float[Tensor, "*state"]
    ) -> Float[Tensor, "*state"]:
        """Return the state at a step, given that at the next."""

    @abstractmethod
    def _draw(self, state: Float[Tensor, "*state"], generator: torch.Generator) -> Float[Tensor, "*state"]:
        """Return a state that is certain of one value, drawn from this one."""

    def filter(self, ratio: Float[Tensor, "step component feature"]) -> Iterator[tuple[PerChain, PerChain]]:
        """Yield each step's probability of being on, and the likelihood of its evidence given the past."""
        return ((self._on(state), likelihood) for state, likelihood in self._forward(ratio))

    def log_likelihood(
        self, ratio: Float[Tensor, "step component feature"]
    ) -> Float[Tensor, "*point component feature"]:
        """Return the log likelihood of all the evidence, relative to a path that is always off."""
        total = ratio.new_zeros(())
        product = None
        for step, (_, likelihood) in enumerate(self._forward(ratio), 1):
            product = likelihood if product is None else product.mul_(likelihood)
            if step % _PRODUCTS_PER_LOG == 0 or step == len(ratio):
                total = product.log_().add_(total)
                product = None
        return total

    def backward(
        self, ratio: Float[Tensor, "step component feature"], generator: torch.Generator | None = None
    ) -> Iterator[PerChain]:
        """Yield the smoothed probability of being on, from the last step to the first. A generator draws a path."""
        filtered = [state for state, _ in self._forward(ratio)]
        state = filtered.pop()
        while True:
            state = state if generator is None else self._draw(state, generator)
            yield self._on(state)
            if not filtered:
                return
            state = self._back(len(filtered) - 1, filtered.pop(), state)


def _uniform(like: Float[Tensor, "*shape"], generator: torch.Generator) -> Float[Tensor, "*shape"]:
    return torch.rand(like.shape, generator=generator).to(like)


@dataclass(frozen=True)
class TwoStateChain(Chain):
    """The state is the probability of being on."""

    start: PerChain
    transition: Callable[[int], tuple[PerChain, PerChain]]
    """It gives (turn_on, keep) after a step, with P(on at the next step) = turn_on + keep · P(on at this one)."""

    def _forward(self, ratio: Float[Tensor, "step component feature"]) -> Iterator[tuple[PerChain, PerChain]]:
        predicted = self.start
        for step, step_ratio in enumerate(ratio):
            state = predicted * step_ratio
            likelihood = state + (1 - predicted)  # in this order, rounding cannot take the state above 1
            yield state.div_(likelihood), likelihood
            if step + 1 < len(ratio):
                turn_on, keep = self.transition(step)
                predicted = torch.addcmul(turn_on, keep, state)

    def _on(self, state: PerChain) -> PerChain:
        return state

    def _back(self, step: int, filtered: PerChain, following: PerChain) -> PerChain:
        turn_on, keep = self.transition(step)
        predicted = torch.addcmul(turn_on, keep, filtered)
        on_at_both = filtered * (turn_on + keep)
        if_next_off = (filtered - on_at_both).div_((1 - predicted).clamp_min_(_TINY)).clamp_(0, 1)
        if_next_on = on_at_both.div_(predicted.clamp_min_(_TINY))
        return if_next_off.lerp_(if_next_on, following)

    def _draw(self, state: PerChain, generator: torch.Generator) -> PerChain:
        return (_uniform(state, generator) < state).to(state)


@dataclass(frozen=True)
class LatentChain(Chain):
    """The state is a distribution over the bins of a latent value."""

    start: Float[Tensor, " bin"]
    held: Float[Tensor, "point 1 1 bin"]
    """It is 1 in the bins in which the edge is on."""
    transition: Callable[[int], Float[Tensor, "point bin bin"]]
    """It gives the probability of moving from a row's bin to a column's, after a step."""

    def _times(self, state: _Distribution, matrix: Float[Tensor, "point bin bin"]) -> _Distribution:
        by_edge = rearrange(state, "point component feature bin -> point (component feature) bin")
        return (by_edge @ matrix).view_as(state)

    def _forward(self, ratio: Float[Tensor, "step component feature"]) -> Iterator[tuple[_Distribution, PerChain]]:
        predicted = self.start
        for step, step_ratio in enumerate(ratio):
            state = torch.addcmul(predicted, predicted * self.held, step_ratio[..., None] - 1)
            likelihood = state.sum(-1)
            yield state.div_(likelihood[..., None]), likelihood
            if step + 1 < len(ratio):
                predicted = self._times(state, self.transition(step))

    def _on(self, state: _Distribution) -> Float[Tensor, "point component feature"]:
        return (state * self.held).sum(-1)

    def _back(self, step: int, filtered: _Distribution, following: _Distribution) -> _Distribution:
        matrix = self.transition(step)
        return filtered * self._times(following / self._times(filtered, matrix).clamp_min_(_TINY), matrix.mT)

    def _draw(self, state: _Distribution, generator: torch.Generator) -> _Distribution:
        return torch.zeros_like(state).scatter_(-1, draw_index(state, generator)[..., None], 1)


def draw_index(weights: Float[Tensor, "*batch choice"], generator: torch.Generator) -> Int[Tensor, "*batch"]:
    """Draw a choice in proportion to the weights, which need not sum to 1."""
    totals = weights.cumsum(-1)
    return (totals[..., :-1] <= totals[..., -1:] * _uniform(totals[..., :1], generator)).sum(-1)
