"""A ridge regression of a sparse code on wide inputs, within the memory budget however many rows there are."""

import torch
from jaxtyping import Float
from scipy.sparse import csr_array
from torch import Tensor
from torch.linalg import cholesky, solve_triangular

from crosscoders.runtime.workspace import Workspace
from crosscoders.sparse import entries_of
from crosscoders.tensors import cut_spans

_PANEL = 512
"""This many rows of the Gram matrix are on the device at once: enough for fast products, and 75 MB at width 18,432."""


class StreamingRidge:
    """It takes the rows a chunk at a time, and keeps only their sums. The Gram matrix may lie on disk."""

    def __init__(self, width: int, features: int, workspace: Workspace) -> None:
        self._device = workspace.device
        self._panels = cut_spans(width, _PANEL)
        self._gram = workspace.zeros(width, width, dtype=torch.float64)
        """Only its upper triangle is kept."""
        self._cross = torch.zeros(features, width, device=self._device)
        self._input_sum = torch.zeros(width, device=self._device)
        self._code_sum = torch.zeros(features, device=self._device)
        self._count = 0

    def add(self, inputs: Float[Tensor, "token width"], codes: csr_array) -> None:
        if not len(inputs):
            return
        pattern, values = entries_of(csr_array(codes.T), self._device)
        pattern.add_product(self._cross, values, inputs)
        self._code_sum += pattern.sums(values)
        self._input_sum += inputs.sum(0)
        self._count += len(inputs)
        for panel in self._panels:
            self._gram[panel, panel.start :].add_((inputs[:, panel].T @ inputs[:, panel.start :]).to(self._gram))

    def solve(self, penalty: float) -> Float[Tensor, "width feature"]:
        """Return the W that minimises ‖inputs · W − centred code‖² + penalty · ‖W‖². This uses up the sums."""
        self._gram.diagonal().add_(penalty)
        self._factorise()
        weights = self._cross.addr_(self._code_sum, self._input_sum, alpha=-1 / max(self._count, 1)).T.double()
        for panel in self._panels:
            corner, rest = self._factor(panel)
            weights[panel] = solve_triangular(corner.T, weights[panel], upper=False)
            weights[panel.stop :].addmm_(rest.T, weights[panel], alpha=-1)
        for panel in reversed(self._panels):
            corner, rest = self._factor(panel)
            weights[panel] = solve_triangular(corner, weights[panel] - rest @ weights[panel.stop :], upper=True)
        return weights.float()

    def _factorise(self) -> None:
        """Overwrite the Gram matrix G with the upper triangular U for which UᵀU = G, a panel at a time (Cholesky)."""
        for done, panel in enumerate(self._panels):
            size = panel.stop - panel.start
            rows = self._gram[panel, panel.start :].to(self._device)
            for earlier in self._panels[:done]:
                above = self._gram[earlier, panel.start :].to(self._device)
                rows.addmm_(above[:, :size].T, above, alpha=-1)
            solved = solve_triangular(cholesky(rows[:, :size]), rows, upper=False)
            self._gram[panel, panel.start :] = solved.to(self._gram.device)

    def _factor(self, panel: slice) -> tuple[Float[Tensor, "row row"], Float[Tensor, "row later"]]:
        """Bring a panel of U to the device, as its block on the diagonal and what lies to the right of that."""
        return self._gram[panel, panel].to(self._device), self._gram[panel, panel.stop :].to(self._device)
