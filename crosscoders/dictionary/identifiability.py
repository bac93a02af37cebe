"""Naming the features whose edges no data can settle."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from crosscoders.dictionary.duplicates import SAME_CODE, correlation_of

_LEAST_OWN_VARIANCE = 0.02
_STRONG_TIE = 0.3
_RIDGE = 1e-5


@dataclass(frozen=True)
class Unidentified:
    kind: Literal["constant", "together", "merged"]
    """`constant`: a component's mean absorbs it. `together`: they are known only in sum, because each one's code
    follows from the others'. `merged`: they were copies, and the first now stands for them all."""
    features: tuple[int, ...]


def find_unidentified(gram: Tensor, squares: Tensor) -> list[Unidentified]:
    """From the code's centred AᵀA, and each feature's Σa²."""
    firing = squares > 0
    constant = firing & (gram.diagonal() < _LEAST_OWN_VARIANCE * squares)
    varying = (firing & ~constant).nonzero()[:, 0]
    correlation = correlation_of(gram[varying[:, None], varying]).double()
    correlation.diagonal().add_(_RIDGE)
    precision = torch.linalg.inv(correlation)
    spreads = precision.diagonal().abs().sqrt()
    tied = (spreads > _LEAST_OWN_VARIANCE**-0.5).nonzero()[:, 0]
    # Each is joined to those that it mostly follows from: its near copies, and its strong partial correlations.
    partial = (precision[tied] / spreads / spreads[tied, None]).abs()
    strongest = partial.topk(min(2, len(varying))).values[:, -1:]
    rows, columns = ((partial >= strongest.clamp_max(_STRONG_TIE)) | (correlation[tied] > SAME_CODE)).nonzero().T
    ties = csr_array((np.ones(len(rows)), (tied[rows].cpu().numpy(), columns.cpu().numpy())), shape=precision.shape)
    varying, tied = varying.cpu(), tied.cpu()
    labels = connected_components(ties, directed=False)[1]
    groups = (varying[labels == label] for label in np.unique(labels[tied.numpy()]))
    found = [Unidentified("constant", (feature,)) for feature in constant.nonzero()[:, 0].tolist()]
    return found + [Unidentified("together", tuple(group.tolist())) for group in groups]


def merged_groups(into: np.ndarray) -> list[Unidentified]:
    """From the feature that each one went into."""
    gone = into != np.arange(len(into))
    return [
        Unidentified("merged", (kept, *np.flatnonzero(gone & (into == kept)).tolist()))
        for kept in np.unique(into[gone]).tolist()
    ]
