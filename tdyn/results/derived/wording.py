"""Turns of phrase that the findings, the figures and a run's description share."""

from collections.abc import Sequence

from tdyn.interpret.views import listed

_NAMED = 3


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (int(count) != 1)}"


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMED
    return listed([*names[:_NAMED], f"{more} more"] if more > 0 else list(names))
