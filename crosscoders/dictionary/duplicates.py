"""Merging copies of a feature, each of which would show only a fraction of its strength."""

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.tensors import reciprocal

SAME_CODE = 0.95
SAME_DIRECTION = 0.95


def correlation_of(gram: Tensor) -> Tensor:
    """From the centred AᵀA. A feature that never varies correlates with nothing."""
    inverse = reciprocal(gram.diagonal()).sqrt()
    return gram * inverse * inverse[:, None]


def group_copies(same: np.ndarray, seniority: np.ndarray) -> np.ndarray:
    """For each feature, the most senior of those that are the same as it. Ties go to the lowest number."""
    features = np.arange(len(same))
    into, settled = features.copy(), ~(same & (features[:, None] != features)).any(1)
    for feature in np.argsort(-seniority, kind="stable"):
        if not settled[feature]:
            group = (same[feature] | (features == feature)) & ~settled
            into[group], settled[group] = feature, True
    return into


def merge_copies(codes: csr_array, into: np.ndarray, weights: np.ndarray) -> csr_array:
    """Add each column, weighted, to the one that it goes into, and leave its own empty."""
    count = len(into)
    if (into == np.arange(count)).all() and weights[codes.indices].all():
        return codes
    return codes @ csr_array((weights.astype(np.float32), (np.arange(count), into)), shape=(count, count))


def find_duplicates(gram: Tensor, decoder: Tensor) -> np.ndarray:
    """The feature that each goes into: its most energetic twin. Copies fire together, or write along one direction."""
    energy = gram.diagonal()
    alike = (correlation_of(gram) > SAME_CODE) | (decoder @ decoder.T > SAME_DIRECTION)
    same = alike & (energy > 0) & (energy > 0)[:, None]
    return group_copies(same.cpu().numpy(), energy.cpu().numpy())
