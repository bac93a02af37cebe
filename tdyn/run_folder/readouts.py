"""Readouts kept in the cache, so that an experiment need not fit its checkpoint's again. Losing one loses no result."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from crosscoders.dictionary import Readout
from tdyn.digest import digest_files
from tdyn.run_folder import names
from tdyn.run_folder.store import Store

_FILE = re.compile(r"readout-(?P<step>\d+)-[0-9a-f]+-(?P<checksum>[0-9a-f]+)\.safetensors")


class ReadoutCache:
    """The run folder must be locked while it is used. The budget is in bytes."""

    def __init__(self, store: Store, budget: float) -> None:
        self._folder = store.folder / names.CACHE
        self._scratch = store.scratch
        self._budget = budget

    def get(self, step: int, key: str, device: torch.device, fit: Callable[[], Readout]) -> Readout:
        """Load the readout whose inputs have the digest `key`, or else `fit` it, and keep it if there is room."""
        if not (parts := self._load(f"{step}-{key}")):
            parts = dict(_parts(fit(), ""))
            self._save(f"{step}-{key}", parts)
        return _rebuilt(Readout, "", parts, device)

    def _load(self, name: str) -> dict[str, Tensor]:
        """A file that is not as it was saved is passed over."""
        for path, found in self._files(f"{name}-*").items():
            with suppress(OSError, SafetensorError):
                if digest_files([path]) == found["checksum"]:
                    return load_file(path)
        return {}

    def _save(self, name: str, parts: dict[str, Tensor]) -> None:
        if (room := self._budget - sum(part.nbytes for part in parts.values())) < 0:
            return
        with suppress(OSError, SafetensorError), tempfile.TemporaryDirectory(dir=self._scratch) as partial:
            self._folder.mkdir(exist_ok=True)
            self._shrink_to(room)
            save_file({path: part.cpu() for path, part in parts.items()}, new := Path(partial, "new"))
            os.replace(new, self._folder / f"readout-{name}-{digest_files([new])}.safetensors")

    def _files(self, pattern: str) -> dict[Path, re.Match[str]]:
        paths = self._folder.glob(f"readout-{pattern}")
        return {path: found for path in paths if (found := _FILE.fullmatch(path.name))}

    def _shrink_to(self, room: float) -> None:
        """The latest steps stay, since most questions are about them, and of one step the newest files."""
        files = self._files("*")
        for path in sorted(files, key=lambda path: (int(files[path]["step"]), path.stat().st_mtime), reverse=True):
            room -= path.stat().st_size
            if room < 0:
                path.unlink(missing_ok=True)


def _parts(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Give all that nested dataclasses hold as tensors, each under the path of its field."""
    if is_dataclass(value):
        for name in get_type_hints(type(value)):
            yield from _parts(getattr(value, name), f"{path}/{name}")
    elif isinstance(value, torch.dtype):
        yield path, torch.zeros((), dtype=value)
    else:
        yield path, value.contiguous() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _rebuilt(kind: Any, path: str, parts: Mapping[str, Tensor], device: torch.device) -> Any:
    if path not in parts:
        fields = get_type_hints(kind).items()
        return kind(**{name: _rebuilt(inner, f"{path}/{name}", parts, device) for name, inner in fields})
    if kind is torch.dtype:
        return parts[path].dtype
    return kind(parts[path]) if kind in (int, float) else parts[path].to(device)
