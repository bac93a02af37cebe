"""The refresh chain: keep the state with probability `keep`, or else draw it anew from the prevalence.

`evidence` is log L₁/L₀ with steps first, and `keep` has a row for each interval between them.
All other axes broadcast, so one call serves every edge and every point of a grid.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Filtered:
    """What is known at each step from that step and the earlier ones."""

    predicted_odds: Tensor
    """Before the step's own evidence."""
    odds: Tensor

    @property
    def log_likelihood(self) -> Tensor:
        """Of all the evidence, relative to a path that is always off."""
        return ((1 + self.odds) / (1 + self.predicted_odds)).log().sum(0)


@dataclass(frozen=True)
class Smoothed:
    """What is known at each step from all steps, later ones included."""

    probability: Tensor


def filter_chain(evidence: Tensor, keep: Tensor, prevalence: Tensor) -> Filtered:
    ratio = evidence.exp()
    shape = torch.broadcast_shapes(evidence.shape[1:], keep.shape[1:], prevalence.shape)
    predicted = evidence.new_empty(len(evidence), *shape)
    odds = torch.empty_like(predicted)
    predicted[0] = prevalence / (1 - prevalence)
    for step in range(len(evidence)):
        torch.mul(predicted[step], ratio[step], out=odds[step])
        if step < len(keep):
            turn_on, turn_off = (1 - keep[step]) * prevalence, (1 - keep[step]) * (1 - prevalence)
            on = torch.addcmul(turn_on, odds[step], 1 - turn_off)
            torch.div(on, torch.addcmul(1 - turn_on, odds[step], turn_off), out=predicted[step + 1])
    return Filtered(predicted, odds)


def smooth_chain(evidence: Tensor, keep: Tensor, prevalence: Tensor) -> Smoothed:
    """The chain is reversible, so the backward pass is the filter run from the other end."""
    odds = filter_chain(evidence, keep, prevalence).odds
    odds *= filter_chain(evidence.flip(0), keep.flip(0), prevalence).predicted_odds.flip(0)
    return Smoothed(odds.div_(odds + prevalence / (1 - prevalence)))
