"""Hidden Markov chains, one for each edge and each point of a grid.

`ratio` is the likelihood ratio L₁/L₀ as [step, component, feature]. A chain's own arrays broadcast to
[point, component, feature], so one call serves every edge at every point.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_PRODUCTS_PER_LOG = 4
_TINY = 1e-30


@dataclass(frozen=True)
class Filtered:
    """What is known at each step from that step and the earlier ones."""

    probability: Tensor


@dataclass(frozen=True)
class Smoothed:
    """What is known at each step from all steps, later ones included."""

    probability: Tensor


class Chain(ABC):
    @abstractmethod
    def _forward(self, ratio: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """At each step, the filtered state and the evidence's likelihood given the past."""

    @abstractmethod
    def _on(self, state: Tensor) -> Tensor: ...

    @abstractmethod
    def _back(self, step: int, filtered: Tensor, following: Tensor) -> Tensor:
        """The state at a step, given that at the next."""

    @abstractmethod
    def _draw(self, state: Tensor, generator: torch.Generator) -> Tensor: ...

    def filter(self, ratio: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """At each step, the probability of being on and the evidence's likelihood given the past."""
        return ((self._on(state), likelihood) for state, likelihood in self._forward(ratio))

    def log_likelihood(self, ratio: Tensor) -> Tensor:
        """Relative to a path that is always off."""
        total, product = ratio.new_zeros(()), None
        for step, (_, likelihood) in enumerate(self._forward(ratio), 1):
            product = likelihood if product is None else product.mul_(likelihood)
            if step % _PRODUCTS_PER_LOG == 0 or step == len(ratio):
                total, product = product.log_().add_(total), None
        return total

    def backward(self, ratio: Tensor, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        """From the last step to the first: the smoothed probability of being on, or with a generator a drawn path."""
        filtered = [state for state, _ in self._forward(ratio)]
        state = filtered.pop()
        while True:
            state = state if generator is None else self._draw(state, generator)
            yield self._on(state)
            if not filtered:
                return
            state = self._back(len(filtered) - 1, filtered.pop(), state)


def _uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator).to(like)


@dataclass(frozen=True)
class TwoStateChain(Chain):
    """The state is the probability of being on."""

    start: Tensor
    transition: Callable[[int], tuple[Tensor, Tensor]]
    """After a step: P(on | was off), and how much likelier it is if it was on."""

    def _forward(self, ratio: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        predicted = self.start
        for step, each in enumerate(ratio):
            state = predicted * each
            likelihood = state + (1 - predicted)  # in this order, rounding cannot take the state above 1
            yield state.div_(likelihood), likelihood
            if step + 1 < len(ratio):
                turn_on, keep = self.transition(step)
                predicted = torch.addcmul(turn_on, keep, state)

    def _on(self, state: Tensor) -> Tensor:
        return state

    def _back(self, step: int, filtered: Tensor, following: Tensor) -> Tensor:
        turn_on, keep = self.transition(step)
        predicted, stayed = torch.addcmul(turn_on, keep, filtered), filtered * (turn_on + keep)
        if_off = (filtered - stayed).div_((1 - predicted).clamp_min_(_TINY)).clamp_(0, 1)
        return if_off.lerp_(stayed.div_(predicted.clamp_min_(_TINY)), following)

    def _draw(self, state: Tensor, generator: torch.Generator) -> Tensor:
        return (_uniform(state, generator) < state).to(state)


@dataclass(frozen=True)
class LatentChain(Chain):
    """The state is a distribution over bins of a latent value, as [point, component, feature, bin]."""

    start: Tensor
    """[bin]"""
    held: Tensor
    """[point, 1, 1, bin]: 1 where the edge is on."""
    transition: Callable[[int], Tensor]
    """After a step: [point, bin, next bin]."""

    def _times(self, state: Tensor, matrix: Tensor) -> Tensor:
        return (state.flatten(1, 2) @ matrix).view_as(state)

    def _forward(self, ratio: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        predicted = self.start
        for step, each in enumerate(ratio):
            state = torch.addcmul(predicted, predicted * self.held, each[..., None] - 1)
            likelihood = state.sum(-1)
            yield state.div_(likelihood[..., None]), likelihood
            if step + 1 < len(ratio):
                predicted = self._times(state, self.transition(step))

    def _on(self, state: Tensor) -> Tensor:
        return (state * self.held).sum(-1)

    def _back(self, step: int, filtered: Tensor, following: Tensor) -> Tensor:
        matrix = self.transition(step)
        return filtered * self._times(following / self._times(filtered, matrix).clamp_min_(_TINY), matrix.mT)

    def _draw(self, state: Tensor, generator: torch.Generator) -> Tensor:
        return torch.zeros_like(state).scatter_(-1, draw_index(state, generator)[..., None], 1)


def draw_index(weights: Tensor, generator: torch.Generator) -> Tensor:
    """Along the last axis."""
    totals = weights.cumsum(-1)
    return (totals[..., :-1] <= totals[..., -1:] * _uniform(totals[..., :1], generator)).sum(-1)
