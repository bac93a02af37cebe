"""The entries of `views`: a column of the probe, or a function."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer, ValidationInfo

from tdyn.config.tasks import FUNCTION, function_name
from tdyn.config.yaml_file import beside_config

NO_VIEW = "none"
_TAKEN = ("position", "domain", "token", "repeated", "previous", "induction", "two back", "next", "attended")


def _own_name(name: str) -> str:
    if name in (*_TAKEN, NO_VIEW):
        raise ValueError(f"tdyn has a view called {name!r} already: choose another name")
    if not name.strip() or "+" in name:
        raise ValueError("a view needs a name, without a `+`")
    return name


def _with_whole_path(given: Any, info: ValidationInfo) -> Any:
    match = isinstance(given, str) and FUNCTION.fullmatch(given)
    return f"{beside_config(match[1], info)}:{match[2]}" if match else given


def is_column(given: str | Callable[..., Any]) -> bool:
    return isinstance(given, str) and not FUNCTION.fullmatch(given)


ViewName = Annotated[str, AfterValidator(_own_name)]
ViewSource = Annotated[str | Callable[..., Any], AfterValidator(_with_whole_path), PlainSerializer(function_name)]
