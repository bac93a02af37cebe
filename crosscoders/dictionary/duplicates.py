"""Merging copies of a feature, each of which would show only a fraction of its strength."""

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.tensors import reciprocal

SAME_CODE = 0.95
"""Features whose codes correlate above this are copies. A lower limit would merge some that only overlap."""
SAME_DIRECTION = 0.95
"""Features whose directions have a cosine above this are copies. A lower limit would merge some that are only akin."""


def correlation_of(gram: Float[Tensor, "feature feature"]) -> Float[Tensor, "feature feature"]:
    """Turn the centred AᵀA into correlations. A feature that never varies correlates with nothing."""
    inverse = reciprocal(gram.diagonal()).sqrt()
    return gram * inverse * inverse[:, None]


def group_copies(
    same: Bool[np.ndarray, "feature feature"], seniority: Real[np.ndarray, " feature"]
) -> Int[np.ndarray, " feature"]:
    """Return the feature that each one goes into, which is itself if it stays.

    In order of falling seniority, each feature that is still free takes all the free ones that are the same as it.
    Ties go to the lowest number.
    """
    features = np.arange(len(same))
    into = features.copy()
    settled = ~(same & (features[:, None] != features)).any(1)
    for feature in np.argsort(-seniority, kind="stable"):
        if not settled[feature]:
            group = (same[feature] | (features == feature)) & ~settled
            into[group] = feature
            settled[group] = True
    return into


def merge_copies(
    codes: csr_array, into: Int[np.ndarray, " feature"], weights: Float[np.ndarray, " feature"]
) -> csr_array:
    """Add each column, weighted, to the one that it goes into, and leave its own empty."""
    count = len(into)
    if (into == np.arange(count)).all() and (weights != 0)[codes.indices].all():
        return codes
    return codes @ csr_array((weights.astype(np.float32), (np.arange(count), into)), shape=(count, count))


def find_duplicates(
    gram: Float[Tensor, "feature feature"], decoder: Float[Tensor, "feature rank"]
) -> Int[np.ndarray, " feature"]:
    """Return the feature that each one goes into, which is its copy with the most variance.

    Copies fire together, or write along one direction. `gram` is the centred AᵀA, and `decoder` has unit rows.
    """
    energy = gram.diagonal()
    alike = (correlation_of(gram) > SAME_CODE) | (decoder @ decoder.T > SAME_DIRECTION)
    same = alike & (energy > 0) & (energy > 0)[:, None]
    return group_copies(same.cpu().numpy(), energy.cpu().numpy())
