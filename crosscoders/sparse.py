"""Sparse-times-dense products, as embedding bags: fast and deterministic on the CPU and on CUDA."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_STRIP = 64


def places_above(scores: Tensor, threshold: float) -> Tensor:
    """In the flattened scores."""
    above = (scores > threshold).flatten()
    return torch.from_numpy(np.flatnonzero(above.numpy())) if above.is_cpu else above.nonzero()[:, 0]


@dataclass(frozen=True)
class CsrPattern:
    """The places of a sparse matrix's entries, in order of row. Values are passed beside it."""

    rows: Tensor
    columns: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, height: int) -> "CsrPattern":
        starts = torch.arange(height + 1, device=rows.device, dtype=rows.dtype)
        return cls(rows, columns, torch.searchsorted(rows, starts, out_int32=rows.dtype == torch.int32))

    @classmethod
    def at(cls, places: Tensor, shape: torch.Size) -> "CsrPattern":
        """From places in the flattened matrix."""
        rows = (places.double() / shape[1]).long()  # integer division is not vectorised
        return cls.of(rows, places - rows * shape[1], shape[0])

    def transposed(self, width: int) -> tuple["CsrPattern", Tensor]:
        """The transposed pattern, and the order in which it takes this one's values."""
        if self.columns.is_cpu and width <= 2**16:  # NumPy has a radix sort for short integers, 20 times as fast
            order = torch.from_numpy(self.columns.numpy().astype(np.uint16).argsort(kind="stable"))
        else:
            order = self.columns.argsort(stable=True)
        return CsrPattern.of(self.columns.index_select(0, order), self.rows.index_select(0, order), width), order

    def matmul(self, values: Tensor, dense: Tensor) -> Tensor:
        """The product of this matrix and a dense one."""
        return embedding_bag(
            self.columns, dense, self.offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )

    def add_product(self, into: Tensor, values: Tensor, dense: Tensor) -> None:
        """For a wide matrix. A CPU takes it in strips that stay in its cache, which is up to four times as fast."""
        width = _STRIP if dense.is_cpu else dense.shape[1]
        for sums, strip in zip(into.split(width, 1), dense.split(width, 1), strict=True):
            sums += self.matmul(values, strip.contiguous())

    def sums(self, values: Tensor) -> Tensor:
        """Of each row."""
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True)

    def sampled_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of left @ right.T at these places."""
        zeros, shape = left.new_zeros(len(self.columns)), (len(left), len(right))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            places = torch.sparse_csr_tensor(self.offsets, self.columns, zeros, shape, check_invariants=False)
        return torch.sparse.sampled_addmm(places, left, right.T, beta=0).values() if len(zeros) else zeros
