"""Activations kept on disk within a budget, so that a checkpoint is run once.

They are rounded to bfloat16 about a typical value whether or not they are kept, so the budget changes no result.
"""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64

from crosscoders.data import PackedActivations

FORMAT = 1
"""This is part of every entry's recipe. Raise it when the same model and probe come to give other cached values."""
_ORIGIN_ROWS = 63
"""The typical value is the median of this many tokens: few enough to be quick, and enough to pass over sinks."""
_ENTRY = re.compile(r"step-(?P<step>\d+)-(?P<recipe>[0-9a-f]+)-(?P<fingerprint>[0-9a-f]+)")
_OWN_FILE = re.compile(r"\d+-\d+\.(safetensors|(\d+\.)?partial)|\.tmp\w{6}")


def pack(writes: Float[Tensor, "token width"]) -> PackedActivations:
    """Round the writes to bfloat16 about a typical value of each column. This overwrites `writes`."""
    rows = torch.linspace(0, len(writes) - 1, _ORIGIN_ROWS, device=writes.device).long()
    origin = writes[rows].median(0).values
    return PackedActivations(writes.sub_(origin).bfloat16(), origin)


class Entry(NamedTuple):
    """One checkpoint on one probe. As a string, it is the name of its folder."""

    step: int
    recipe: str
    fingerprint: str

    def __str__(self) -> str:
        return f"step-{self.step}-{self.recipe}-{self.fingerprint}"


def _seal(entry: Entry, span: slice, packed: PackedActivations) -> dict[str, str]:
    """Return a file's metadata: a checksum of its tensors and of its place, so that no other file can pass for it."""
    checksum = xxh3_64(f"{entry} {span} {[(tensor.dtype, tensor.shape) for tensor in packed]}".encode())
    for tensor in packed:
        checksum.update(tensor.flatten().view(torch.uint8).numpy().data)
    return {"checksum": checksum.hexdigest()}


class Cache:
    """It has a folder for each entry, and in that a file for each span. The budget is in bytes."""

    def __init__(self, folder: Path, budget: float) -> None:
        self._folder = folder
        self._budget = budget
        self.reserved = 0.0
        """The results will need this many bytes of the disk."""

    def _file(self, entry: Entry, span: slice) -> Path:
        return self._folder / str(entry) / f"{span.start}-{span.stop}.safetensors"

    def holds(self, entry: Entry, spans: Sequence[slice]) -> bool:
        return all(self._file(entry, span).is_file() for span in spans)

    def load(self, entry: Entry, span: slice) -> PackedActivations | None:
        """Return a span's activations, or None if their file is gone or is not as it was saved."""
        try:
            with safe_open(self._file(entry, span), "pt") as file:
                packed = PackedActivations(*map(file.get_tensor, PackedActivations._fields))
                return packed if file.metadata() == _seal(entry, span, packed) else None
        except (OSError, SafetensorError):
            return None

    def admit(self, entry: Entry, size: int) -> bool:
        """Start an entry of `size` bytes, if it fits the budget and leaves the disk more free space than the cache has.

        Entries that it makes stale are removed either way.
        """
        self._folder.mkdir(exist_ok=True)
        with FileLock(self._folder / "cache.lock"):
            for other in self._entries():
                if other != entry and (other.step == entry.step or other.recipe != entry.recipe):
                    self._remove(other)
            total = size * len({entry, *(other for other in self._entries() if other.recipe == entry.recipe)})
            if total > min(self._budget, shutil.disk_usage(self._folder).free - size - self.reserved):
                return False
            (self._folder / str(entry)).mkdir(exist_ok=True)
        return True

    def save(self, entry: Entry, span: slice, packed: PackedActivations) -> bool:
        """Return whether the span was saved. If the disk is full, the whole entry is given up."""
        partial = self._file(entry, span).with_suffix(f".{os.getpid()}.partial")
        packed = PackedActivations(packed.values.cpu(), packed.origin.cpu())
        try:
            save_file(packed._asdict(), partial, _seal(entry, span, packed))
            os.replace(partial, self._file(entry, span))
        except (OSError, SafetensorError):
            self._remove(entry)
            return False
        return True

    def _entries(self) -> list[Entry]:
        matches = (_ENTRY.fullmatch(path.name) for path in self._folder.iterdir())
        return [Entry(int(match["step"]), match["recipe"], match["fingerprint"]) for match in matches if match]

    def _remove(self, entry: Entry) -> None:
        for path in (self._folder / str(entry)).glob("*"):
            if _OWN_FILE.fullmatch(path.name) and path.is_file():
                path.unlink(missing_ok=True)
        with suppress(OSError):  # it holds a file of someone else's
            (self._folder / str(entry)).rmdir()
