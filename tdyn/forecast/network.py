"""A few small networks, trained side by side, that give the centre and width of an edge's change of level."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import silu, softplus

# A network is learned for every cutoff and horizon, so these sizes trade a closer fit against a backtest's time.
_MEMBERS = 3
_HIDDEN = 32
_BATCH = 256
_STEPS = 300
_LEARNING_RATE = 0.01
"""It falls linearly to zero over the steps."""
_DECAY_HIDDEN, _DECAY_LINEAR = 6.0, 1.0
"""The hidden layer's weights decay harder, so that the network stays near linear unless the rows say otherwise."""
_LINEAR_GAIN = 0.3
"""This scales the linear path, and so how fast it learns beside the hidden layer."""
_USUAL_LOG_WIDTH = -0.35
"""A logistic distribution of about this log width has a mean absolute value of 1."""
_LEAST_SPREAD = 0.05
"""No input is divided by less, so that one that is nearly constant is not blown up."""
_WILDEST_INPUT, _WILDEST_CHANGE = 5, 12
"""Scaled inputs and changes are clipped here, so that a few outliers cannot steer the fit."""


@dataclass(frozen=True)
class Network:
    """An ensemble whose members each add a linear path and one hidden layer. A term is a scaled input or the bias."""

    spreads: Float[Tensor, " predictor"]
    linear: Float[Tensor, "member term 2"]
    first: Float[Tensor, "member term hidden"]
    second: Float[Tensor, "member hidden 2"]

    @classmethod
    def learn(
        cls, inputs: Float[np.ndarray, "row predictor"], changes: Float[np.ndarray, " row"], seed: int
    ) -> "Network":
        """Maximise the likelihood of change / width − centre under the standard logistic distribution, with AdamW.

        Each change is in units of the square root of its variance, as the volatility model gives that.
        """
        generator = torch.Generator().manual_seed(seed)
        rows = torch.from_numpy(inputs)
        targets = torch.from_numpy(changes).clamp(-_WILDEST_CHANGE, _WILDEST_CHANGE)
        network = cls._untrained(rows, generator)
        groups: list[dict] = [
            {"params": [network.first, network.second], "weight_decay": _DECAY_HIDDEN},
            {"params": [network.linear], "weight_decay": _DECAY_LINEAR},
        ]
        optimiser = torch.optim.AdamW(groups, fused=True)
        terms = network._terms(rows)
        with torch.enable_grad():
            for step in range(_STEPS):
                for group in optimiser.param_groups:
                    group["lr"] = _LEARNING_RATE * (1 - step / _STEPS)
                batch = torch.randint(len(terms), (_MEMBERS, _BATCH), generator=generator)
                centre, log_width = network._forward(terms[batch])
                miss = targets[batch] / log_width.exp() - centre
                (log_width + miss + 2 * softplus(-miss)).mean().backward()
                optimiser.step()
                optimiser.zero_grad()
        return network

    @classmethod
    def _untrained(cls, rows: Float[Tensor, "row predictor"], generator: torch.Generator) -> "Network":
        """Start from a network that gives every row no shift and the usual width."""
        terms = rows.shape[1] + 1
        first = torch.randn(_MEMBERS, terms, _HIDDEN, generator=generator) / (3 * terms) ** 0.5
        return cls(
            spreads=rows.square().mean(0).sqrt().clamp_min(_LEAST_SPREAD),
            linear=torch.zeros(_MEMBERS, terms, 2, requires_grad=True),
            first=first.requires_grad_(),
            second=torch.zeros(_MEMBERS, _HIDDEN, 2, requires_grad=True),
        )

    def _terms(self, rows: Float[Tensor, "row predictor"]) -> Float[Tensor, "row predictor+1"]:
        return torch.cat([(rows / self.spreads).clamp(-_WILDEST_INPUT, _WILDEST_INPUT), torch.ones(len(rows), 1)], 1)

    def _forward(
        self, terms: Float[Tensor, "*batch row term"]
    ) -> tuple[Float[Tensor, "member row"], Float[Tensor, "member row"]]:
        """The rows are either shared by the members, or a batch for each."""
        centre, log_width = (_LINEAR_GAIN * terms @ self.linear + silu(terms @ self.first) @ self.second).unbind(-1)
        return centre, log_width + _USUAL_LOG_WIDTH

    @torch.no_grad()
    def __call__(
        self, inputs: Float[np.ndarray, "row predictor"]
    ) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """Give each row's centre, in units of its width, and its width, in the units of the changes."""
        centre, log_width = self._forward(self._terms(torch.from_numpy(inputs)))
        return centre.mean(0).numpy(), log_width.mean(0).exp().numpy()
