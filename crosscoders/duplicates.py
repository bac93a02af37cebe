"""Merging copies of a feature, each of which would show only a fraction of its strength."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

_SAME_CODE = 0.95
_SAME_DIRECTION = 0.95


def merge_duplicates(codes: csr_array, gram: Tensor, decoder: Tensor) -> csr_array:
    """Add each copy to its most energetic twin and leave its own column empty.

    Copies fire together, or write along one direction. `gram` is the centred AᵀA.
    """
    energy = gram.diagonal()
    spread = energy.clamp_min(1e-30).sqrt()
    alike = (gram / spread / spread[:, None] > _SAME_CODE) | (decoder @ decoder.T > _SAME_DIRECTION)
    same = (alike & (energy > 0) & (energy > 0)[:, None]).fill_diagonal_(False).cpu().numpy()
    if not same.any():
        return codes
    features = np.arange(len(same))
    target, settled = features.copy(), same.sum(1) == 0
    for feature in torch.argsort(energy, descending=True, stable=True).tolist():
        if not settled[feature]:
            group = (same[feature] | (features == feature)) & ~settled
            target[group], settled[group] = feature, True
    return codes @ csr_array((np.ones(len(same), dtype=np.float32), (features, target)), shape=same.shape)
