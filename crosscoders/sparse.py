"""Sparse-times-dense products, as embedding bags: fast and deterministic on the CPU and on CUDA."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True)
class Pattern:
    """The places of a sparse matrix's entries, in order of row. Values are passed beside it."""

    rows: Tensor
    columns: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, height: int) -> "Pattern":
        starts = torch.arange(height + 1, device=rows.device, dtype=rows.dtype)
        return cls(rows, columns, torch.searchsorted(rows, starts, out_int32=rows.dtype == torch.int32))

    def transposed(self, width: int) -> tuple["Pattern", Tensor]:
        """The transposed pattern, and the order in which it takes this one's values."""
        columns, order = self.columns.sort(stable=True)
        return Pattern.of(columns, self.rows[order], width), order

    def times(self, values: Tensor, dense: Tensor) -> Tensor:
        """The product of this matrix and a dense one."""
        return embedding_bag(
            self.columns, dense, self.offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )

    def sums(self, values: Tensor) -> Tensor:
        """Of each row."""
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of left @ right.T at these places."""
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(
            left, right, self.columns, self.offsets, self.rows, 0
        )
