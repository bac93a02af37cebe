"""Roles: the share of a component's write that each view explains beyond the simpler views. No dictionary is used."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Integer
from torch import Tensor

from crosscoders import Layout
from crosscoders.sparse import CsrPattern
from crosscoders.tensors import reciprocal
from tdyn.interpret.views import View

_SHRINKAGES = (0.25, 1.0, 4.0, 16.0, 64.0, 256.0, float("inf"))
"""A key's mean is taken as if it had this many more tokens of 0. The best is chosen, and the last explains nothing."""


class RoleMeter:
    """It measures roles on the `chosen` tokens, whose documents it splits into two halves by their `folds`.

    The views are taken out in turn. With m and m′ the two halves' means of what is left of a write, over the n tokens
    of one key, the role is Σ n m·m′ over the write's sum of squares. The halves' noise is independent, so it adds
    nothing. A key that only one half has adds nothing either.
    """

    def __init__(
        self,
        views: Sequence[View],
        folds: Integer[np.ndarray, " token"],
        chosen: Bool[np.ndarray, " token"],
        device: torch.device,
    ) -> None:
        halves = folds[chosen] % 2
        self._cells = [_Cells(view.keys[chosen], halves, device) for view in views]
        self._device = device

    def measure(
        self, writes: Float[Tensor, "row width"], layout: Layout, rows: Int[Tensor, " chosen"] | None = None
    ) -> Float[Tensor, "component view"]:
        """These `rows` of the writes, by default all, are the chosen tokens. A constant component has roles of 0."""
        roles = torch.zeros(len(layout.names), len(self._cells), device=self._device)
        for component, columns in enumerate(layout.columns):
            left = writes[slice(None) if rows is None else rows, columns].to(self._device, torch.float32)
            left = left - left.mean(0)
            inverse_variance = reciprocal(left.square().sum())
            for view, cells in enumerate(self._cells):
                roles[component, view] = cells.take_out(left) * inverse_variance
        return roles.clamp(0, 1).cpu()


class _Cells:
    """A cell holds the tokens of one key in one half."""

    def __init__(
        self, keys: Integer[np.ndarray, " token"], halves: Integer[np.ndarray, " token"], device: torch.device
    ) -> None:
        distinct, keys = np.unique(keys, return_inverse=True)
        self._cell_of: Int[Tensor, " token"] = torch.from_numpy(halves * len(distinct) + keys).to(device)
        self._members = CsrPattern.of(*self._cell_of.sort(stable=True), 2 * len(distinct))
        self._counts = self._members.offsets.diff().float().unflatten(0, (2, -1))
        self._weights = 1 / (self._counts.flip(0) + torch.tensor(_SHRINKAGES, device=device)[:, None, None])

    def take_out(self, left: Float[Tensor, "token column"]) -> Float[Tensor, ""]:
        """Return Σ n m·m′, and subtract from each token the other half's shrunk mean, in place."""
        sums = self._members.matmul(left.new_ones(len(left)), left).unflatten(0, (2, -1))
        others = sums.flip(0)
        agreement, size = torch.linalg.vecdot(sums, others), others.square().sum(2)
        falls = (self._weights * (2 * agreement - self._weights * self._counts * size)).sum((1, 2))
        best = falls.argmax(0, keepdim=True)
        means = others * self._weights.index_select(0, best)[0, ..., None]
        left -= means.flatten(0, 1).index_select(0, self._cell_of)
        return (agreement * reciprocal(self._counts.flip(0))).sum()
