"""Processes that share independent pieces of work. No sum is split among them, so their result is that of one."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Any

from torch import distributed

_PATIENCE = timedelta(days=7)
"""The others wait while the leader learns the code."""


@dataclass(frozen=True)
class ProcessGroup:
    """Every member must make the same calls in the same order. By default it is one process."""

    rank: int = 0
    size: int = 1
    handle: Any = None
    """torch's own group."""

    @classmethod
    def of_torchrun(cls) -> "ProcessGroup":
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if not distributed.is_initialized():
            distributed.init_process_group("gloo")
        handle = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        return cls(distributed.get_rank(), distributed.get_world_size(), handle)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier(self.handle)

    def broadcast[T](self, value: T) -> T:
        """Give every member the leader's value in place of its own."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, 0, self.handle)
        return values[0]

    def share[T](self, items: Sequence[T]) -> list[T]:
        """Take this member's items. It waits first, so that nobody starts while another is still finding them."""
        self.wait()
        return list(items[self.rank :: self.size])

    def gather[T, R](self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """The leader gets every item's result, in order, and the others none."""
        pending = iter(items)
        while batch := list(islice(pending, self.size)):
            own = work(batch[self.rank]) if self.rank < len(batch) else None
            results: list[Any] = [own] * self.size
            if self.size > 1:
                distributed.gather_object(own, results if self.is_leader else None, 0, self.handle)
            yield from results[: len(batch) * self.is_leader]


SINGLE_PROCESS = ProcessGroup()
