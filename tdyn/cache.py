"""Activations kept on disk within a budget, so that a checkpoint is run once.

They are rounded to bfloat16 about a typical value whether or not they are kept, so the budget changes no result.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

_ORIGIN_ROWS = 63


def pack(writes: Tensor) -> dict[str, Tensor]:
    """Overwrites its argument."""
    rows = torch.linspace(0, len(writes) - 1, _ORIGIN_ROWS, device=writes.device).long()
    origin = writes[rows].median(0).values
    return {"origin": origin, "offsets": writes.sub_(origin).bfloat16()}


def unpack(packed: dict[str, Tensor], device: torch.device) -> Tensor:
    return packed["offsets"].to(device).float().add_(packed["origin"].to(device))


class Cache:
    """A folder for each entry (one checkpoint on one probe), and in it a file for each span."""

    def __init__(self, folder: Path, budget: float) -> None:
        self._folder, self._budget = folder, budget

    def _file(self, entry: str, span: slice) -> Path:
        return self._folder / entry / f"{span.start}-{span.stop}.safetensors"

    def holds(self, entry: str, spans: Sequence[slice]) -> bool:
        return all(self._file(entry, span).is_file() for span in spans)

    def load(self, entry: str, span: slice) -> dict[str, Tensor]:
        return load_file(self._file(entry, span))

    def admit(self, entry: str, size: int) -> bool:
        """Start an entry afresh, if it fits the budget and leaves the disk more free space than the cache has."""
        self.remove([entry])
        self._folder.mkdir(exist_ok=True)
        total = size + sum(file.stat().st_size for file in self._folder.glob("*/*"))
        if total > min(self._budget, shutil.disk_usage(self._folder).free - size):
            return False
        (self._folder / entry).mkdir()
        return True

    def save(self, entry: str, span: slice, packed: dict[str, Tensor]) -> None:
        partial = self._file(entry, span).with_suffix(".partial")
        save_file(packed, partial)
        os.replace(partial, self._file(entry, span))

    def entries(self) -> list[str]:
        return [path.name for path in self._folder.glob("step-*")]

    def remove(self, entries: Iterable[str]) -> None:
        for entry in entries:
            shutil.rmtree(self._folder / entry, ignore_errors=True)
