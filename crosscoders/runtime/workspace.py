"""Where a fit computes, how much it may hold in memory, and whom it tells of its progress."""

import math
import os
import tempfile
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Int, Shaped
from safetensors.torch import load_file, save_file
from torch import Tensor

GB = 10**9
_CPU_BUDGET = 4 * GB
"""It leaves a laptop room for the model and the libraries."""


class Progress(Protocol):
    def __call__[T](self, items: Sequence[T], label: str) -> Iterable[T]: ...


def silently[T](items: Sequence[T], label: str) -> Iterable[T]:
    return items


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Workspace:
    device: torch.device = field(default_factory=default_device)
    memory: float | None = None
    """GB of working arrays on the device. By default 4 on the CPU, and half of a GPU's memory."""
    scratch: Path | None = None
    """Where arrays too large for the budget go. By default the system's temporary folder."""
    progress: Progress = silently

    @property
    def budget(self) -> int:
        """`memory` in bytes, with its default filled in."""
        if self.memory is not None:
            return int(self.memory * GB)
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory // 2
        return _CPU_BUDGET

    @property
    def fast_type(self) -> torch.dtype:
        """This is the type for products whose rounding only steers the code. Emulated bfloat16 is slow."""
        if self.device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        return torch.bfloat16 if native else torch.float32

    def has_room(self, size: int, beside: int | None = None) -> bool:
        """Say whether an array of this many bytes fits the budget `beside` the others, by default two thirds of it."""
        return size <= (self.budget // 3 if beside is None else self.budget - beside)

    def zeros(
        self, *shape: int, dtype: torch.dtype = torch.float32, beside: int | None = None
    ) -> Shaped[Tensor, "..."]:
        """Make an array on the device if that `has_room`, or else in a temporary file."""
        size = math.prod(shape) * dtype.itemsize
        if not size or self.has_room(size, beside):
            return torch.zeros(shape, dtype=dtype, device=self.device)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
                os.posix_fallocate(file.fileno(), 0, size)
            mapped = np.memmap(file, dtype=np.uint8, mode="r+", shape=size)
        return torch.from_numpy(mapped).view(dtype).view(shape)


class SpillQueue:
    """A queue of sets of tensors, on disk once they would take over a third of the budget."""

    def __init__(self, workspace: Workspace, count: int) -> None:
        self._workspace = workspace
        self._count = count
        self._folder = tempfile.TemporaryDirectory(dir=workspace.scratch)
        self._waiting: deque[dict[str, Tensor] | Path] = deque()

    def put(self, **tensors: Tensor) -> None:
        if self._workspace.has_room(self._count * sum(tensor.nbytes for tensor in tensors.values())):
            self._waiting.append(tensors)
        else:
            self._waiting.append(path := Path(self._folder.name, uuid.uuid4().hex))
            save_file(tensors, path)

    def take(self) -> dict[str, Tensor]:
        tensors = first = self._waiting.popleft()
        if isinstance(first, Path):
            tensors = {name: tensor.clone() for name, tensor in load_file(first).items()}
            first.unlink()
        assert isinstance(tensors, dict)
        return tensors

    def close(self) -> None:
        self._folder.cleanup()


def take_rows(
    array: Shaped[Tensor, " row *rest"], rows: Int[Tensor, " taken"], device: torch.device
) -> Shaped[Tensor, " taken *rest"]:
    """Bring to the device some rows of an array from `Workspace.zeros`, wherever it lies."""
    return array.index_select(0, rows.to(array.device)).to(device)
