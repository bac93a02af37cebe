import numpy as np
from scipy.sparse import csr_array

from crosscoders.dictionary.matching import match_features


def test_each_feature_gets_its_best_match_if_that_is_close_enough():
    second = np.array(
        [
            [0, 0, 0, 0, 0, 0, 0, 0],
            [0, 0, 0, 0, 1, 1, 0, 0],
            [1, 1, 1, 1, 0, 0, 0, 0],
        ]
    )
    first = np.array(
        [
            [3, 3, 3, 3, 0, 0, 0, 0],  # a copy, in other units
            [0, 0, 0, 0, 2, 2, 0, 0],
            [1, 1, 1, 0, 0, 0, 0, 0],  # near enough, to a feature that is already matched
            [0, 0, 0, 0, 1, 0, 0, 0],  # just too far
            [0, 0, 0, 0, 1, 1, 1, 1],  # the opposite of a feature is no match for it
            [0, 0, 0, 0, 0, 0, 0, 0],
        ]
    )
    matches = match_features(csr_array(first.T), csr_array(second.T))
    assert matches.feature.tolist() == [2, 1, 2, -1, -1, -1]
    np.testing.assert_allclose(matches.correlation**2, [1, 1, 3 / 5, 3 / 7, 1 / 3, 0])
    assert (matches.correlation >= 0).all()
