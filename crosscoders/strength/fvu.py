"""The fraction of variance unexplained, from held-out sums of squares in the scaled space."""

import numpy as np
from jaxtyping import Float
from torch import Tensor

from crosscoders.tensors import reciprocal

Sums = Float[Tensor, "*step component"] | Float[np.ndarray, "*step component"]


def total_fvu(error: Sums, variance: Sums) -> float:
    """Return Σ error / Σ variance, over all steps and components."""
    return float(error.sum() / variance.sum())


def fvu_by_component(
    error: Float[Tensor, "*step component"], variance: Float[Tensor, "*step component"]
) -> Float[Tensor, "*step component"]:
    """Return each component's error / variance. One that never varies leaves nothing unexplained, and gets 0."""
    return error * reciprocal(variance)
