"""Splitting tokens by document: eight folds to fit on, and a tenth of the text held out."""

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from crosscoders.errors import InputError

FOLDS = 8
"""More folds steady the jackknife, and each costs a copy of the sums. Halves and quarters must be whole folds."""
HELD_OUT = FOLDS
"""The fold of the text that only scores the fit."""
EXCLUDED = -1
"""The fold of the tokens that nothing reads, such as padding."""
_HELD_OUT_SHARE = 0.1
"""More text steadies the held-out scores, and leaves less to fit on."""


def assign_folds(documents: Shaped[Tensor, " row"], seed: int = 0) -> Int[Tensor, " row"]:
    """Give each token or sequence the fold of its document: 0 to FOLDS − 1, or HELD_OUT.

    `documents` labels each row with its document. The documents are dealt in a random order, each to the fold that is
    furthest from its share of the rows.
    """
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


def is_training(folds: Int[Tensor, " token"]) -> Bool[Tensor, " token"]:
    return (folds != EXCLUDED) & (folds != HELD_OUT)
