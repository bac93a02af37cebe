"""Sparse-times-dense products, as embedding bags: fast and deterministic on the CPU and on CUDA."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

_STRIP = 64
"""Columns that a CPU takes at once. For a span of 4,096 tokens that is 1 MB, which stays in a core's cache."""


def places_above(scores: Float[Tensor, "*shape"], threshold: float) -> Int[Tensor, " entry"]:
    """Find the scores above the threshold, as rising indices into the flattened scores."""
    above = (scores > threshold).flatten()
    return torch.from_numpy(np.flatnonzero(above.numpy())) if above.is_cpu else above.nonzero()[:, 0]


@dataclass(frozen=True)
class CsrPattern:
    """Where a sparse matrix has entries, in order of row. Its values are passed beside it, in the same order."""

    rows: Int[Tensor, " entry"]
    columns: Int[Tensor, " entry"]
    offsets: Int[Tensor, " row_end"]
    """Row i has the entries from offsets[i] up to offsets[i + 1]."""

    @classmethod
    def of(cls, rows: Int[Tensor, " entry"], columns: Int[Tensor, " entry"], height: int) -> "CsrPattern":
        """The rows must be in rising order."""
        starts = torch.arange(height + 1, device=rows.device, dtype=rows.dtype)
        return cls(rows, columns, torch.searchsorted(rows, starts, out_int32=rows.dtype == torch.int32))

    @classmethod
    def at(cls, places: Int[Tensor, " entry"], shape: torch.Size) -> "CsrPattern":
        """The places are rising indices into the flattened matrix."""
        height, width = shape
        # Integer division is not vectorised. CUDA multiplies by a rounded 1 / width, so without the half a row's
        # first place could fall just short of it.
        rows = places.double().add_(0.5).div_(width).long()
        return cls.of(rows, places - rows * width, height)

    def transposed(self, width: int) -> tuple["CsrPattern", Int[Tensor, " entry"]]:
        """Give the transposed pattern, and the order in which it takes this one's values."""
        if self.columns.is_cpu and width <= 2**16:  # NumPy has a radix sort for short integers, 20 times as fast
            order = torch.from_numpy(self.columns.numpy().astype(np.uint16).argsort(kind="stable"))
        else:
            order = self.columns.argsort(stable=True)
        return CsrPattern.of(self.columns.index_select(0, order), self.rows.index_select(0, order), width), order

    def matmul(
        self, values: Float[Tensor, " entry"], dense: Float[Tensor, "column width"]
    ) -> Float[Tensor, "row width"]:
        return embedding_bag(
            self.columns, dense, self.offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )

    def add_product(
        self, into: Float[Tensor, "row width"], values: Float[Tensor, " entry"], dense: Float[Tensor, "column width"]
    ) -> None:
        """Add `matmul` of a wide matrix to `into`. A CPU takes it in strips, which is up to four times as fast."""
        width = _STRIP if dense.is_cpu else dense.shape[1]
        for sums, strip in zip(into.split(width, 1), dense.split(width, 1), strict=True):
            sums += self.matmul(values, strip.contiguous())

    def sums(self, values: Float[Tensor, " entry"]) -> Float[Tensor, " row"]:
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True)

    def sampled_matmul(
        self, left: Float[Tensor, "row inner"], right: Float[Tensor, "column inner"]
    ) -> Float[Tensor, " entry"]:
        """Compute left @ right.T at this pattern's entries alone."""
        zeros = left.new_zeros(len(self.columns))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            places = torch.sparse_csr_tensor(
                self.offsets, self.columns, zeros, (len(left), len(right)), device=left.device, check_invariants=False
            )
        return torch.sparse.sampled_addmm(places, left, right.T, beta=0).values() if len(zeros) else zeros
