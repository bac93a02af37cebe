"""The mask B."""

from typing import Any


def to_mask[Array: Any](presence: Array) -> Array:
    """An edge is present where that is more likely than not. It takes a tensor, an array or a labelled array."""
    return presence > 0.5
