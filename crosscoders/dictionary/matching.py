"""Comparing two codes of the same tokens."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

SAME_FEATURE = 0.7
"""The code correlation above which two dictionaries have the same feature."""


def code_correlation(first: csr_array | np.ndarray, second: csr_array | np.ndarray) -> np.ndarray:
    """[feature of the first, feature of the second]. A feature that never varies correlates with nothing."""
    codes = [csr_array(each, dtype=np.float64) for each in (first, second)]
    means = [each.mean(axis=0) for each in codes]
    spreads = [np.sqrt((c.power(2).mean(axis=0) - m**2).clip(0)) for c, m in zip(codes, means, strict=True)]
    covariance = (codes[0].T @ codes[1]).toarray() / first.shape[0] - np.outer(*means)
    return covariance / np.outer(*spreads).clip(1e-30)


class Matches(NamedTuple):
    """For each feature of one code, its nearest in another. Several may share one."""

    feature: np.ndarray
    """The other code's feature, or −1 where none correlates above `SAME_FEATURE`."""
    correlation: np.ndarray
    """With the nearest, however far that is."""


def match_features(first: csr_array, second: csr_array) -> Matches:
    correlation = code_correlation(first, second)
    best = correlation.max(1)
    return Matches(np.where(best > SAME_FEATURE, correlation.argmax(1), -1), best)
