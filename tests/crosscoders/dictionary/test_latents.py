import torch
from scipy.sparse import csr_array

from crosscoders.data.folds import EXCLUDED, HELD_OUT
from crosscoders.dictionary.latents import Latents


def test_the_firing_rate_counts_held_out_tokens_and_not_excluded_ones():
    values = csr_array(
        [
            [0.5, 0.0, 2.0, 0.0],
            [0.0, 0.0, 0.0, 0.0],
            [3.0, 0.0, 0.0, 0.0],
            [0.0, 0.0, 0.0, 0.0],
            [0.1, 7.0, 1.0, 0.0],
        ]
    )
    code = Latents(values, torch.tensor([0, EXCLUDED, 3, 7, HELD_OUT]))
    assert code.firings.tolist() == [3, 1, 2, 0]
    assert code.firing_rate.tolist() == [0.75, 0.25, 0.5, 0]
