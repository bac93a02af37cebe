import pytest
import torch

from crosscoders.data.folds import HELD_OUT, assign_folds


def test_folds_keep_documents_whole_and_hold_out_a_tenth():
    documents = torch.repeat_interleave(torch.arange(300), torch.arange(300) % 17 + 1)
    folds = assign_folds(documents)
    assert len(torch.stack([documents, folds]).unique(dim=1).T) == 300
    assert (folds == HELD_OUT).float().mean() == pytest.approx(0.1, abs=0.01)
