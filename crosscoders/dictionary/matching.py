"""Comparing two codes of the same tokens."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Real
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch import Tensor

from crosscoders.sparse import cross_product
from crosscoders.tensors import CPU

SAME_FEATURE = 0.7
"""Two dictionaries have the same feature above this code correlation, where one explains about half of the other."""
_LEAST_VARIANCE = 1e-4
"""A feature is constant if under this share of its mean square is variance. Rounding would swamp its correlations."""


def code_correlation(
    first: csr_array | Real[np.ndarray, "token feature"], second: csr_array | Real[np.ndarray, "token other_feature"]
) -> Float[np.ndarray, "feature other_feature"]:
    """Return the Pearson correlations over tokens. A feature that never varies correlates with nothing."""
    return _correlation(csr_array(first), csr_array(second), CPU).numpy()


def _correlation(first: csr_array, second: csr_array, device: torch.device) -> Float[Tensor, "feature other_feature"]:
    (mean, factor), (other_mean, other_factor) = (_standardisation(code).to(device) for code in (first, second))
    covariance = cross_product(first, second, device).div_(first.shape[0]).addr_(mean, other_mean, alpha=-1)
    return covariance.mul_(factor[:, None]).mul_(other_factor)


def _standardisation(code: csr_array) -> Float[Tensor, "2 feature"]:
    """Give each feature's mean, and the reciprocal of its standard deviation, which is 0 for a constant."""
    tokens, features = code.shape
    values = code.data.astype(float)
    mean, square = (torch.from_numpy(np.bincount(code.indices, x, features) / tokens) for x in (values, values**2))
    variance = square - mean.square()
    return torch.stack([mean, variance.rsqrt().where(variance > _LEAST_VARIANCE * square, 0)])


class Matches(NamedTuple):
    """Each feature of one code has a nearest in another. Several may share one."""

    feature: Int[np.ndarray, " feature"]
    """This is the other code's feature, or −1 where none correlates above `SAME_FEATURE`."""
    correlation: Float[np.ndarray, " feature"]
    """This is the correlation with the nearest, however far that is."""
    alone: Bool[np.ndarray, " feature"]
    """These features keep a match when no two may share one, in a matching that pairs as many as can be."""


def match_features(first: csr_array, second: csr_array, device: torch.device = CPU) -> Matches:
    """Match each feature of the first [token, feature] code to the one of the second that it correlates with most."""
    correlation = _correlation(first, second, device)
    best, nearest = (part.cpu().numpy() for part in correlation.max(1))
    alone = maximum_bipartite_matching(csr_array((correlation > SAME_FEATURE).cpu().numpy()), perm_type="column") >= 0
    return Matches(np.where(best > SAME_FEATURE, nearest, -1), best, alone)
