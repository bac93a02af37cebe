import numpy as np
import torch
from scipy.sparse import csr_array

from crosscoders.dictionary.duplicates import find_duplicates, merge_copies
from tests.crosscoders.sparse_signal import problem


def test_duplicates_are_merged_and_the_reconstruction_kept():
    codes, *_ = problem(0)
    directions = torch.eye(6)
    halves = torch.arange(len(codes)) % 2
    copied = torch.column_stack(
        [0.6 * codes[:, 0], codes[:, 1] * halves, codes[:, 2:], 0.4 * codes[:, 0], codes[:, 1] * (1 - halves)]
    )
    decoder = torch.cat([directions, directions[:2]])
    into = find_duplicates(copied.T.cov(), decoder)
    merged = merge_copies(csr_array(copied.numpy()), into, np.ones(len(into))).toarray()
    assert merged.any(0).sum() == 6
    np.testing.assert_allclose(merged @ decoder.numpy(), codes.numpy(), rtol=1e-5)
