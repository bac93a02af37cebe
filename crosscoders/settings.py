"""The dictionary's sizes, and defaults that suit the data."""

import math
from dataclasses import dataclass
from typing import TypedDict

from crosscoders.errors import InputError

_LEAST_TOKENS_PER_FEATURE = 16
"""With fewer, the regression that gives the decoders fits mostly noise."""
_USUAL_TOKENS_PER_FEATURE = 128
"""The default size leaves a rare feature firings in every fold."""


class Sizes(TypedDict, total=False):
    """The fields of `Settings` that a caller seldom gives."""

    threshold: float
    rank: int
    anchors: int
    steps: int


@dataclass(frozen=True)
class Settings:
    """The sizes of a fit. What a prior knows of a series is another thing, `priors.Setting`."""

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
        """A step on the code takes this many tokens: more with more features, so that each fires in most batches.

        With half as many, the code is as good, and a few features in a hundred fewer recur under another seed.
        """
        return min(max(2 * self.features, 1024), 4096)

    def least_memory(self, width: int) -> int:
        """Count the bytes that cannot move to disk: one checkpoint's sums by fold, the Gram matrices and inverses."""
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
        """Fill in what is not given, from the number of usable tokens and the components' total width.

        `features` is the power of two that covers the width, as far as the tokens allow, and `active` is
        0.75 √features. `threshold` is half of an active feature's even share, 1 / (2 · active). Nothing depends on the
        number of checkpoints, or a cutoff's forecast would know how long the series is.
        """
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
