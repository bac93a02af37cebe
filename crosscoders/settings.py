"""The dictionary's sizes, and defaults that suit the data."""

import math
from dataclasses import dataclass

from crosscoders.errors import InputError

_LEAST_TOKENS_PER_FEATURE = 16
_USUAL_TOKENS_PER_FEATURE = 128


@dataclass(frozen=True)
class Settings:
    features: int
    active: int
    """Features that fire on a token, on average."""
    threshold: float
    """The strength at which a component holds a feature."""
    rank: int
    """Dimensions of the sketch."""
    anchors: int
    """Checkpoints that the code is learned from."""
    steps: int
    """Optimiser steps on the code."""

    @property
    def batch(self) -> int:
        """Tokens in a step on the code. It grows with the features, so that each fires in most batches."""
        return min(max(self.features, 1024), 4096)

    def least_memory(self, width: int) -> int:
        """Bytes that cannot be moved to disk: one checkpoint's sums by fold, and the Gram matrices and inverses."""
        return 4 * self.features * (14 * width + 22 * self.features)

    @classmethod
    def suited_to(
        cls,
        tokens: int,
        width: int,
        *,
        features: int | None = None,
        active: int | None = None,
        threshold: float | None = None,
        rank: int | None = None,
        anchors: int = 12,
        steps: int = 2000,
    ) -> "Settings":
        """Fill in what is not given. Nothing here depends on the number of checkpoints."""
        if features is None:
            affordable = 2 ** math.floor(math.log2(max(tokens / _USUAL_TOKENS_PER_FEATURE, 32)))
            features = min(2 ** math.ceil(math.log2(max(width, 128))), affordable, 16384)
        if active is None:
            active = max(round(0.75 * math.sqrt(features)), 1)
        if threshold is None:
            threshold = 1 / (2 * max(active, 1))
        if rank is None:
            rank = min(max(features // 2, min(features, 512), 256), 2048)
        settings = cls(features, active, threshold, rank, anchors, steps)
        for name, value in vars(settings).items():
            if not value > 0:
                raise InputError(f"{name} must be positive, not {value}")
        if active >= features:
            raise InputError(f"active ({active}) must be less than features ({features})")
        if tokens < _LEAST_TOKENS_PER_FEATURE * features:
            raise InputError(
                f"{features:,} features need at least {_LEAST_TOKENS_PER_FEATURE * features:,} tokens, and there "
                f"are {tokens:,}: give more text, or ask for fewer features"
            )
        return settings
