"""A few small networks, trained side by side, that give the centre and width of an edge's change of level."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

_MEMBERS, _HIDDEN, _BATCH, _STEPS = 3, 32, 256, 300
_RATE, _DECAY_HIDDEN, _DECAY_LINEAR = 0.01, 6.0, 1.0
_USUAL_LOG_WIDTH = -0.35
"""Of a logistic distribution whose mean absolute value is 1."""
_WILDEST_INPUT, _WILDEST_CHANGE = 5, 12


@dataclass(frozen=True)
class Network:
    spreads: Tensor
    linear: Tensor
    first: Tensor
    second: Tensor

    @classmethod
    def learn(cls, inputs: np.ndarray, changes: np.ndarray, seed: int) -> "Network":
        """From [row, input] and each row's change in units of its pace, by logistic likelihood."""
        generator = torch.Generator().manual_seed(seed)
        rows, targets = torch.from_numpy(inputs), torch.from_numpy(changes).clamp(-_WILDEST_CHANGE, _WILDEST_CHANGE)
        count = rows.shape[1] + 1
        first = torch.randn(_MEMBERS, count, _HIDDEN, generator=generator) / (3 * count) ** 0.5
        linear, second = torch.zeros(_MEMBERS, count, 2), torch.zeros(_MEMBERS, _HIDDEN, 2)
        network = cls(
            rows.square().mean(0).sqrt().clamp_min(0.05), *(p.requires_grad_() for p in (linear, first, second))
        )
        groups: list[dict] = [{"params": [first, second], "weight_decay": _DECAY_HIDDEN}, {"params": [linear]}]
        optimiser = torch.optim.AdamW(groups, weight_decay=_DECAY_LINEAR, fused=True)
        rows = network._scaled(rows)
        with torch.enable_grad():
            for step in range(_STEPS):
                for group in optimiser.param_groups:
                    group["lr"] = _RATE * (1 - step / _STEPS)
                chosen = torch.randint(len(rows), (_MEMBERS, _BATCH), generator=generator)
                centre, log_width = network._forward(rows[chosen])
                miss = targets[chosen] / log_width.exp() - centre
                (log_width + miss + 2 * softplus(-miss)).mean().backward()
                optimiser.step()
                optimiser.zero_grad()
        return network

    def _scaled(self, rows: Tensor) -> Tensor:
        return torch.cat([(rows / self.spreads).clamp(-_WILDEST_INPUT, _WILDEST_INPUT), torch.ones(len(rows), 1)], 1)

    def _forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        centre, log_width = (0.3 * rows @ self.linear + silu(rows @ self.first) @ self.second).unbind(-1)
        return centre, log_width + _USUAL_LOG_WIDTH

    @torch.no_grad()
    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's centre, in units of its width, and its width, in units of its pace."""
        centre, log_width = self._forward(self._scaled(torch.from_numpy(inputs)))
        return centre.mean(0).numpy(), log_width.mean(0).exp().numpy()
