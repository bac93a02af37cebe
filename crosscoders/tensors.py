"""Small operations on tensors and their indices, which every layer needs."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

CPU = torch.device("cpu")


def reciprocal(values: Shaped[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Give 1/x, and 0 where x is not positive, so that what never varies holds nothing."""
    return torch.where(values > 0, 1 / values, 0)


def add_up(arrays: Sequence[Float[Tensor, "*shape"]]) -> Float[Tensor, "*shape"]:
    """Add arrays into one new one, with no others in between."""
    total = arrays[0].clone(memory_format=torch.contiguous_format)
    for array in arrays[1:]:
        total += array
    return total


def spread_evenly(count: int, wanted: int) -> list[int]:
    """Choose at most `wanted` indices below `count`, evenly spaced and ending on the last."""
    return sorted(set(torch.linspace(count - 1, 0, min(count, wanted)).round().long().tolist()))


def cut_spans(tokens: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]
