"""The user's own functions, for tasks and views."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from crosscoders import InputError


def load_function(given: str, purpose: str) -> tuple[Callable[..., Any], Path]:
    """Run the file of FILE.py:FUNCTION, and return the function and the file. A message names its `purpose`."""
    path, _, name = given.rpartition(":")
    try:
        function = runpy.run_path(path).get(name)
    except (OSError, SyntaxError, ImportError) as error:
        raise InputError(f"cannot run the {purpose} file {path}: {error}") from error
    if not callable(function):
        raise InputError(f"{path} defines no function {name!r}")
    return function, Path(path)
