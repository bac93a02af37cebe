"""The fraction of variance unexplained, from held-out sums of squares in the scaled space."""

from typing import TypeVar

import numpy as np
from torch import Tensor

from crosscoders.tensors import reciprocal

Sums = TypeVar("Sums", Tensor, np.ndarray)


def total_fvu(error: Sums, variance: Sums) -> float:
    """FVU = Σ error / Σ variance, over all steps and components."""
    return float(error.sum() / variance.sum())


def fvu_by_component(error: Tensor, variance: Tensor) -> Tensor:
    """Each component's own error / variance. One that never varies leaves nothing unexplained, and gets 0."""
    return error * reciprocal(variance)
