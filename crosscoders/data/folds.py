"""Splitting tokens by document: eight folds to fit on, and a tenth of the text held out."""

import numpy as np
import torch
from torch import Tensor

from crosscoders.errors import InputError

FOLDS = 8
HELD_OUT = FOLDS
EXCLUDED = -1
_HELD_OUT_SHARE = 0.1


def assign_folds(documents: Tensor, seed: int = 0) -> Tensor:
    """Give each item the fold of its document: 0 to FOLDS − 1, or HELD_OUT."""
    _, document_of, sizes = np.unique(documents.cpu().numpy(), return_inverse=True, return_counts=True)
    if len(sizes) <= FOLDS:
        raise InputError(
            f"the text has {len(sizes)} document(s), and at least {FOLDS + 1} are needed: "
            "errors and held-out scores come from disjoint documents"
        )
    shares = np.array([(1 - _HELD_OUT_SHARE) / FOLDS] * FOLDS + [_HELD_OUT_SHARE])
    filled = np.zeros(FOLDS + 1)
    fold_of = np.empty(len(sizes), dtype=np.int64)
    for document in np.random.default_rng(seed).permutation(len(sizes)):
        fold_of[document] = np.argmin(filled / shares)
        filled[fold_of[document]] += sizes[document]
    return torch.from_numpy(fold_of[document_of])


def is_training(folds: Tensor) -> Tensor:
    return (folds != EXCLUDED) & (folds != HELD_OUT)
