"""Comparing two codes of the same tokens."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

SAME_FEATURE = 0.7
"""Two dictionaries have the same feature above this code correlation, where one explains about half of the other."""


def code_correlation(
    first: csr_array | Real[np.ndarray, "token feature"], second: csr_array | Real[np.ndarray, "token other_feature"]
) -> Float[np.ndarray, "feature other_feature"]:
    """Return the Pearson correlations over tokens. A feature that never varies correlates with nothing."""
    codes = [csr_array(code, dtype=np.float64) for code in (first, second)]
    means = [code.mean(axis=0) for code in codes]
    variances = [code.power(2).mean(axis=0) - mean**2 for code, mean in zip(codes, means, strict=True)]
    spreads = [np.sqrt(variance.clip(0)) for variance in variances]
    covariance = (codes[0].T @ codes[1]).toarray() / first.shape[0] - np.outer(*means)
    return covariance / np.outer(*spreads).clip(1e-30)


class Matches(NamedTuple):
    """Each feature of one code has a nearest in another. Several may share one."""

    feature: Int[np.ndarray, " feature"]
    """This is the other code's feature, or −1 where none correlates above `SAME_FEATURE`."""
    correlation: Float[np.ndarray, " feature"]
    """This is the correlation with the nearest, however far that is."""
    alone: Bool[np.ndarray, " feature"]
    """These features keep a match when no two may share one, in a matching that pairs as many as can be."""


def match_features(first: csr_array, second: csr_array) -> Matches:
    """Match each feature of the first [token, feature] code to the one of the second that it correlates with most."""
    correlation = code_correlation(first, second)
    best = correlation.max(1)
    alone = maximum_bipartite_matching(csr_array(correlation > SAME_FEATURE), perm_type="column") >= 0
    return Matches(np.where(best > SAME_FEATURE, correlation.argmax(1), -1), best, alone)
