"""The sparse code of some text."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import EXCLUDED
from crosscoders.dictionary.identifiability import Unidentified


@dataclass(frozen=True)
class Latents:
    """The code a: how strongly each feature fires on each token."""

    values: csr_array
    """[token, feature]. An excluded token's row is empty."""
    folds: Tensor
    """[token], with the attention sinks of every checkpoint excluded."""
    merged: tuple[Unidentified, ...] = ()

    @property
    def firings(self) -> np.ndarray:
        """[feature]: the number of tokens on which it fires."""
        return np.bincount(self.values.indices, minlength=self.values.shape[1])

    @property
    def firing_rate(self) -> np.ndarray:
        """[feature]: the share of the usable tokens on which it fires."""
        return self.firings / int((self.folds != EXCLUDED).sum())
