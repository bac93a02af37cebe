"""Naming the features whose edges no data can settle."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from crosscoders.dictionary.duplicates import SAME_CODE, correlation_of

_LEAST_OWN_VARIANCE = 0.02
"""A feature is named if the mean or the others leave under this share of it, so its decoder is 7 times as noisy."""
_STRONG_TIE = 0.3
"""A partial correlation above this puts two features in one group. A lower limit makes fewer and larger groups."""
_RIDGE = 1e-5
"""It lets the correlations of exact copies be inverted, and is far below `_LEAST_OWN_VARIANCE`."""


@dataclass(frozen=True)
class Unidentified:
    """These features have edges that the data cannot settle, and `kind` says why.

    - `constant`: the feature hardly varies, so a component's mean absorbs it.
    - `together`: they are known only in sum, because each one's code follows from the others'.
    - `merged`: they are copies, and the first stands for them all.
    """

    kind: Literal["constant", "together", "merged"]
    features: tuple[int, ...]


def find_unidentified(gram: Float[Tensor, "feature feature"], squares: Float[Tensor, " feature"]) -> list[Unidentified]:
    """Find the `constant` and `together` features, given the code's centred AᵀA and each feature's Σa²."""
    firing = squares > 0
    constant = firing & (gram.diagonal() < _LEAST_OWN_VARIANCE * squares)
    varying = (firing & ~constant).nonzero()[:, 0]
    groups = _dependent_groups(correlation_of(gram[varying[:, None], varying]).double())
    constants = [Unidentified("constant", (feature,)) for feature in constant.nonzero()[:, 0].tolist()]
    return constants + [Unidentified("together", tuple(varying.cpu()[group].tolist())) for group in groups]


def _dependent_groups(correlation: Float[Tensor, "feature feature"]) -> list[Int[np.ndarray, " _member"]]:
    """Group each feature that the others nearly determine with those that it mostly follows from.

    Those are its near copies and its strong partial correlations, or the strongest if none is strong.
    """
    correlation.diagonal().add_(_RIDGE)
    precision = torch.linalg.inv(correlation)
    spreads = precision.diagonal().abs().sqrt()  # 1 / √(1 − R²), for R² the share that the others explain
    tied = (spreads > _LEAST_OWN_VARIANCE**-0.5).nonzero()[:, 0]
    partial = (precision[tied] / spreads / spreads[tied, None]).abs()
    strongest = partial.topk(min(2, len(correlation))).values[:, -1:]  # the first is the feature itself
    rows, columns = ((partial >= strongest.clamp_max(_STRONG_TIE)) | (correlation[tied] > SAME_CODE)).nonzero().T
    ties = csr_array((np.ones(len(rows)), (tied[rows].cpu().numpy(), columns.cpu().numpy())), shape=precision.shape)
    labels = connected_components(ties, directed=False)[1]
    return [np.flatnonzero(labels == label) for label in np.unique(labels[tied.cpu().numpy()])]


def merged_groups(into: Int[np.ndarray, " feature"]) -> list[Unidentified]:
    """List the `merged` groups, given the feature that each one went into."""
    gone = into != np.arange(len(into))
    return [
        Unidentified("merged", (kept, *np.flatnonzero(gone & (into == kept)).tolist()))
        for kept in np.unique(into[gone]).tolist()
    ]
