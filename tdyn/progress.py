"""What tdyn says while it works: notices, and progress as bars on a terminal or an occasional line in a log."""

import logging
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 15
"""Often enough to show that a job is alive, and seldom enough to keep its log short."""
_NAMES_SHOWN = 4

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
logger = logging.getLogger("tdyn")
"""For notices. Python shows its warnings on standard error unless the program has set up logging."""


def note_left_out(names: Sequence[str], owner: str, reason: str) -> None:
    if names:
        shown = ", ".join(names[:_NAMES_SHOWN]) + (", …" if names[_NAMES_SHOWN:] else "")
        logger.warning("In %s, %d are left out that %s: %s", owner, len(names), reason, shown)


class ConsoleProgress:
    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._bars = Progress(*columns, console=console, transient=True, speed_estimate_period=3600)

    def __call__[T](self, items: Sequence[T], label: str) -> Iterator[T]:
        return self._with_bar(items, label) if console.is_terminal else self._with_lines(items, label)

    def _with_bar[T](self, items: Sequence[T], label: str) -> Iterator[T]:
        task = self._bars.add_task(label, total=len(items))
        self._bars.start()
        try:
            for item in items:
                yield item
                self._bars.advance(task)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()

    def _with_lines[T](self, items: Sequence[T], label: str) -> Iterator[T]:
        started = reported = time.monotonic()
        for done, item in enumerate(items, start=1):
            yield item
            if time.monotonic() - reported > _SECONDS_BETWEEN_LINES and done < len(items):
                reported = time.monotonic()
                left = timedelta(seconds=round((reported - started) * (len(items) - done) / done))
                console.print(f"{label}: {done}/{len(items)}, {left} left")

    def close(self) -> None:
        """Give the terminal back, also when an error has left a loop unfinished."""
        self._bars.stop()
