"""While the tests run, every jaxtyping annotation in the source is checked, so that none can state wrong axes."""

from typing import get_args

from beartype import BeartypeConf, beartype
from jaxtyping import AbstractArray

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check_arrays(function):
    """Other annotations are mypy's, and checking them here would forbid the tests' stand-ins."""
    function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if _has_axes(hint)}
    return _check(function) if function.__annotations__ else function


def _has_axes(hint):
    return (isinstance(hint, type) and issubclass(hint, AbstractArray)) or any(map(_has_axes, get_args(hint)))
