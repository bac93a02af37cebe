"""The sparse code of some text."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import EXCLUDED
from crosscoders.dictionary.identifiability import Unidentified


@dataclass(frozen=True)
class Latents:
    """The code a says how strongly each feature fires on each token."""

    values: csr_array
    """The axes are [token, feature]. An excluded token's row is empty."""
    folds: Int[Tensor, " token"]
    merged: tuple[Unidentified, ...] = ()
    """These groups of copies each share one column of `values`, and leave their others empty."""

    @property
    def firings(self) -> Int[np.ndarray, " feature"]:
        """Count the tokens on which each feature fires."""
        return np.bincount(self.values.indices, minlength=self.values.shape[1])

    @property
    def firing_rate(self) -> Float[np.ndarray, " feature"]:
        """Return the share of the usable tokens, held-out ones included, on which each feature fires."""
        return self.firings / int((self.folds != EXCLUDED).sum())
