"""While the tests run, every jaxtyping annotation in the source is checked, so that none can state wrong axes."""

from importlib.util import cache_from_source
from typing import get_args

from beartype import BeartypeConf, beartype
from jaxtyping import AbstractArray, _import_hook, install_import_hook

_check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def check_arrays_in(*packages):
    # jaxtyping 0.3.11's hook is written for two signatures that Python 3.15 has changed.
    to_code = _import_hook._JaxtypingLoader.source_to_code
    _import_hook._JaxtypingLoader.source_to_code = lambda self, data, path, *_: to_code(self, data, path)
    _import_hook.cache_from_source = lambda path, *_, optimization: cache_from_source(path, optimization=optimization)
    install_import_hook(packages, f"{__name__}.{check_arrays.__name__}")


def check_arrays(function):
    """Other annotations are mypy's, and checking them here would forbid the tests' stand-ins."""
    function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if _has_axes(hint)}
    return _check(function) if function.__annotations__ else function


def _has_axes(hint):
    return (isinstance(hint, type) and issubclass(hint, AbstractArray)) or any(map(_has_axes, get_args(hint)))
