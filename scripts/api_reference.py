"""Write docs/api.md from the docstrings of the public classes and functions."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import crosscoders
import tdyn
from tdyn.causal.experiment import Experiment

_INTRODUCTION = """# API reference

`scripts/api_reference.py` makes this page from the docstrings. The keys of `tdyn.Config` are under
[configuration](configuration.md), and the columns of a run's tables under [results](results.md)."""


def reference() -> str:
    own_sections = {"Pipeline": tdyn.Pipeline, "Run": tdyn.Run, "Experiment": Experiment}
    parts = [_INTRODUCTION]
    for name, kind in own_sections.items():
        parts += [f"## {name}", *_entries(name, kind)]
    for module in tdyn, tdyn.plots, tdyn.findings, crosscoders:
        parts.append(f"## {module.__name__}")
        for name in sorted(set(module.__all__) - {*own_sections, "Config"}):
            parts += _entries(f"{module.__name__}.{name}", getattr(module, name, None))
    return "\n\n".join(parts) + "\n"


def _entries(name: str, value: Any) -> Iterator[str]:
    """Give an entry for the value if it has a docstring, and for a class one for each public member of ours."""
    is_attribute = isinstance(value, property | cached_property)
    if isinstance(value, ModuleType) or not (is_attribute or callable(value)):
        return
    text = inspect.cleandoc(value.__doc__ or "")
    if text and not text.startswith(f"{name.rpartition('.')[2]}("):  # a dataclass without one is given its signature
        yield f"**`{name}{'' if is_attribute else _parameters(value)}`**\n\n{text}"
    ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith(("tdyn.", "crosscoders."))]
    for member in sorted({each for kind in ours for each in vars(kind) if not each.startswith("_")}):
        found = getattr(value, member, None)
        if inspect.isroutine(found) or isinstance(found, property | cached_property):
            yield from _entries(f"{name.rpartition('.')[2]}.{member}", found)


def _parameters(function: Any) -> str:
    """Annotations are left to the editor, because those of arrays would fill the line."""
    if isinstance(function, type) and issubclass(function, Exception):
        return ""
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "api.md").write_text(reference(), encoding="utf-8")
