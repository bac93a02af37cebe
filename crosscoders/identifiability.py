"""Naming the features whose edges no data can settle."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from crosscoders.duplicates import correlation_of

_LEAST_OWN_VARIANCE = 0.02
_STRONG_TIE = 0.3


@dataclass(frozen=True)
class Unidentified:
    kind: Literal["constant", "together", "merged"]
    """`constant`: a component's mean absorbs it. `together`: they are known only in sum, because each one's code
    follows from the others'. `merged`: they were copies, and the first now stands for them all."""
    features: tuple[int, ...]


def find_unidentified(gram: Tensor, squares: Tensor) -> list[Unidentified]:
    """From the code's centred AᵀA, and each feature's Σa²."""
    gram, firing = gram.double().cpu(), squares.cpu() > 0
    constant = firing & (gram.diagonal() < _LEAST_OWN_VARIANCE * squares.cpu())
    varying = (firing & ~constant).nonzero()[:, 0]
    correlation = correlation_of(gram[varying[:, None], varying])
    precision = torch.cholesky_inverse(torch.linalg.cholesky(correlation + 1e-3 * torch.eye(len(varying))))
    tied = (precision.diagonal() > 1 / _LEAST_OWN_VARIANCE).nonzero()[:, 0]
    # Each is joined to those that it mostly follows from: its strong partial correlations.
    ties = np.zeros(precision.shape, bool)
    ties[tied.numpy()] = (correlation_of(precision)[tied].abs() > _STRONG_TIE).numpy()
    labels = connected_components(csr_array(ties), directed=False)[1]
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
