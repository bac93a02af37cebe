"""Sparse-times-dense products, as embedding bags: fast and deterministic on the CPU and on CUDA."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

_STRIP = 64
"""Columns that a CPU takes at once. For a span of 4,096 tokens that is 1 MB, which stays in a core's cache."""
ROWS_AT_ONCE = 8192
"""A GPU makes this many rows of a code dense at once: 0.5 GB at 16,384 features. Fewer would add up more products."""


def places_above(scores: Float[Tensor, "*shape"], threshold: float) -> Int[Tensor, " entry"]:
    """Find the scores above the threshold, as rising indices into the flattened scores."""
    above = (scores > threshold).flatten()
    return torch.from_numpy(np.flatnonzero(above.numpy())) if above.is_cpu else above.nonzero()[:, 0]


def kth_largest(values: Float[Tensor, " entry"], k: int) -> float:
    """Count from 1. Torch's own `kthvalue` is many times slower, on either device."""
    if values.is_cpu:
        return float(np.partition(values.numpy(), -k)[-k])
    return float(values.topk(k, sorted=False).values.min())


@dataclass(frozen=True)
class CompressedRows:
    """Where a sparse matrix has entries, in order of row. Its values are passed beside it, in the same order."""

    columns: Int[Tensor, " entry"]
    offsets: Int[Tensor, " row_end"]
    """Row i has the entries from offsets[i] up to offsets[i + 1]."""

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


@dataclass(frozen=True)
class CsrPattern(CompressedRows):
    """It also has each entry's row, which takes more memory."""

    rows: Int[Tensor, " entry"]

    @classmethod
    def of(cls, rows: Int[Tensor, " entry"], columns: Int[Tensor, " entry"], height: int) -> "CsrPattern":
        """The rows must be in rising order."""
        starts = torch.arange(height + 1, device=rows.device, dtype=rows.dtype)
        return cls(columns, torch.searchsorted(rows, starts, out_int32=rows.dtype == torch.int32), rows)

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

    def to_dense(self, values: Float[Tensor, " entry"], width: int) -> Float[Tensor, "row width"]:
        return values.new_zeros(len(self.offsets) - 1, width).index_put_((self.rows, self.columns), values)


def entries_of(matrix: csr_array, device: torch.device) -> tuple[CsrPattern, Float[Tensor, " entry"]]:
    """Bring SciPy's matrix to the device, with float32 values."""
    entries = matrix.tocoo()
    rows, columns, values = (torch.from_numpy(array).to(device) for array in (*entries.coords, entries.data))
    return CsrPattern.of(rows, columns, matrix.shape[0]), values.float()


def cross_product(first: csr_array, second: csr_array, device: torch.device) -> Float[Tensor, "feature other_feature"]:
    """Return firstᵀ · second in float64, for two [token, feature] codes.

    SciPy touches only the pairs that fire together, which suits a CPU. That is minutes on a large code, and a GPU takes
    seconds to multiply by dense rows.
    """
    if device.type == "cpu":
        return torch.from_numpy((first.astype(float, copy=False).T @ second.astype(float, copy=False)).toarray())
    product = torch.zeros(first.shape[1], second.shape[1], dtype=torch.float64, device=device)
    for start in range(0, first.shape[0], ROWS_AT_ONCE):
        left, right = (code[start : start + ROWS_AT_ONCE] for code in (first, second))
        by_token, values = entries_of(left, device)
        by_feature, order = by_token.transposed(first.shape[1])
        pattern, right_values = entries_of(right, device)
        by_feature.add_product(product, values[order], pattern.to_dense(right_values, second.shape[1]))
    return product
