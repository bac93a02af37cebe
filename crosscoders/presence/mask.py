"""The mask B."""

from typing import Any, TypeVar

Array = TypeVar("Array", bound=Any)


def to_mask(presence: Array) -> Array:
    """An edge is present where that is more likely than not. It takes a tensor, an array or a labelled array."""
    return presence > 0.5
