"""The files of a revision on the Hugging Face hub, fetched ahead and within a budget."""

import math
import mmap
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

from tqdm import tqdm

from crosscoders import InputError
from crosscoders.runtime import GB
from tdyn.inputs.series.catalog import (
    PASSING_FAULTS,
    RETRIES,
    Catalog,
    Listing,
    RemoteFile,
    asking,
    cache_folder,
    recall,
    remember,
    request,
    status_of,
)
from tdyn.inputs.series.stale_weights import find_difference, holds_weights, other_weights, refuse_stale

_CONFIG = "config.json"
_SAMPLES = 4
"""A second form of the weights is sampled in this many places, at one request each."""
_SAMPLE_BYTES = 64
"""This many bytes of weights do not recur by chance, and seldom straddle two tensors."""
_LEAST_DISTINCT_BYTES = 16
"""A sample with fewer distinct bytes is of a mask or of constants, which tell nothing."""
_CLIENT_NOTES = Path(".cache/huggingface")
"""In a folder that it downloads into, the client keeps its notes and unfinished files here."""


class _NoBar(tqdm):
    """A bar drawn by a download in the background would break up ours.

    Some versions of the hub's client pass their own `disable`, and their switch for bars acts on every thread.
    """

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(disable=True)


@dataclass(frozen=True)
class Snapshot:
    """A snapshot is one revision of a repository. Only the files at its top level count."""

    repository: str
    revision: str | None
    catalog: Catalog = field(default_factory=Catalog, compare=False, repr=False)

    def __str__(self) -> str:
        return self.repository + (f" at {self.revision}" if self.revision else "")

    def look_up(self) -> Listing:
        with asking(self):
            return self.catalog.listing(self.repository, self.revision)

    @property
    def commit(self) -> str:
        return self.look_up().commit

    @property
    def files(self) -> dict[str, RemoteFile]:
        return self.look_up().files

    def download(self, name: str, into: Path | None = None) -> Path:
        """Fetch a file into a folder, or by default into the hub's own cache, and return its path.

        Weights that were fetched before, and have since been cut short, are fetched again.
        """
        commit, size = self.commit, self.files[name].size if holds_weights(name) else 0
        with asking(self):
            path = self._download(commit, name, local_dir=into)
            if size and path.stat().st_size != size:
                path = self._download(commit, name, local_dir=into, force_download=True)
        return path

    def _download(self, commit: str, name: str, **options: Any) -> Path:
        """The client retries its request for a file's address, but gives up if the file's server then fails once."""
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, self.repository, name, revision=commit, tqdm_class=_NoBar, **options)
        for attempt in range(RETRIES):
            try:
                return Path(fetch())
            except Exception as error:
                if status_of(error) not in PASSING_FAULTS:
                    raise
                time.sleep(2**attempt)
        return Path(fetch())

    def cache_small_files(self, patterns: Sequence[str]) -> None:
        """Fetch the config and the files that match a pattern, so that transformers can read them with no request."""
        for name in self.files:
            if any(fnmatchcase(name, pattern) for pattern in (_CONFIG, *patterns)):
                self.download(name)
        if _CONFIG not in self.files and not self.look_up().partial:
            # transformers does without a config only if the cache has this mark that there is none.
            mark = cache_folder(self.repository) / ".no_exist" / self.commit / _CONFIG
            with suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def samples(self, name: str, number: int) -> Iterator[bytes]:
        """Yield a few bytes from each of several evenly spaced places in a file."""
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(self.repository, name, revision=self.commit)
        for place in range(1, number + 1):
            start = self.files[name].size * place // (number + 1)
            with asking(self):
                response = request(url, {"Range": f"bytes={start}-{start + _SAMPLE_BYTES - 1}"}, patient=False)
            yield response.content[-_SAMPLE_BYTES:]


class Downloads:
    """With a `budget` in bytes, weights go to `folder`, where those least recently used are deleted to make room.

    With none they go to the hub's shared cache, from which nothing is ever deleted. What that holds is used in place.
    """

    def __init__(self, folder: Path, budget: float | None) -> None:
        self._folder = folder
        self._budget = budget
        self._ahead: Thread | None = None
        self._compared: set[str] = set()

    def fetch(self, snapshot: Snapshot, names: list[str]) -> Path:
        """Return a folder that holds these files, once they have arrived. Stale weights are refused."""
        if self._ahead:
            self._ahead.join()
        folder = self._fetch(snapshot, names, {})
        if snapshot.commit not in self._compared:
            self._refuse_stale(snapshot, names, folder)
            self._compared.add(snapshot.commit)
        return folder

    def fetch_ahead(self, snapshot: Snapshot, names: list[str], beside: Mapping[str, int]) -> None:
        """Fetch in the background if there is room. `beside` gives the bytes in use, by commit."""

        def attempt() -> None:
            with suppress(InputError, OSError):  # `fetch` will meet the fault again, and name it
                self._fetch(snapshot, names, beside)

        if self._ahead:
            self._ahead.join()
        self._ahead = Thread(target=attempt, daemon=True)
        self._ahead.start()

    def _refuse_stale(self, snapshot: Snapshot, names: list[str], folder: Path) -> None:
        """Compare a commit's forms once ever. One that the budget or the network keeps out is passed over."""
        subject = f"forms of {snapshot.commit}"
        if not (others := other_weights(names, snapshot.files)):
            return
        if (difference := recall(snapshot.repository, subject)) is None:
            with suppress(InputError):
                difference = self._compare_forms(snapshot, names, others, folder)
                remember(snapshot.repository, subject, difference)
        refuse_stale(snapshot, difference)

    def _compare_forms(self, snapshot: Snapshot, names: list[str], others: list[str], folder: Path) -> str:
        """Another form of the weights is downloaded only if samples of it are not found in the one in use."""
        weights = [folder / name for name in names if holds_weights(name)]
        for other in others:
            if not _all_occur(list(snapshot.samples(other, math.ceil(_SAMPLES / len(others)))), weights):
                fetched = self._fetch(snapshot, [*names, other], {}) / other
                if difference := find_difference(weights, [fetched]):
                    return difference
        return ""

    def _fetch(self, snapshot: Snapshot, names: list[str], beside: Mapping[str, int]) -> Path:
        from huggingface_hub import is_offline_mode

        shared = cache_folder(snapshot.repository) / "snapshots" / snapshot.commit
        into = None
        if self._budget is not None and not all((shared / name).is_file() for name in names):
            into = self._folder / snapshot.commit
            if not is_offline_mode():  # offline nothing can arrive, and nothing deleted could come back
                self._make_room({**beside, into.name: sum(snapshot.files[name].size for name in names)}, snapshot)
            into.mkdir(parents=True, exist_ok=True)
            os.utime(into)
        paths = [snapshot.download(name, into) for name in names]
        return paths[0].parent

    def _make_room(self, needed: Mapping[str, int], snapshot: Snapshot) -> None:
        assert self._budget is not None
        room = self._budget - sum(needed.values())
        if room < 0:
            raise InputError(
                f"{snapshot} needs {sum(needed.values()) / GB:.3g} GB, and budget.downloads is "
                f"{self._budget / GB:.3g} for each process"
            )
        others = [path for path in self._folder.glob("[0-9a-f]" * 40) if path.name not in needed]
        for folder in sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            room -= sum(file.stat().st_size for file in _downloaded(folder))
            if room < 0:
                _evict(folder)


def _all_occur(samples: list[bytes], paths: list[Path]) -> bool:
    """Tell whether there are telling samples, and each is found in one of the files."""
    telling = missing = [sample for sample in samples if len(set(sample)) >= _LEAST_DISTINCT_BYTES]
    for path in paths:
        if path.stat().st_size:  # an empty file cannot be mapped
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                missing = [sample for sample in missing if content.find(sample) < 0]
    return bool(telling) and not missing


def _downloaded(folder: Path) -> list[Path]:
    """List the files that the client has noted as its downloads, and those that it left unfinished."""
    notes = folder / _CLIENT_NOTES / "download"
    paths = [folder / note.stem for note in notes.glob("*.metadata")]
    return [path for path in (*paths, *notes.glob("*.incomplete")) if path.is_file()]


def _evict(folder: Path) -> None:
    for path in _downloaded(folder):
        path.unlink()
    shutil.rmtree(folder / _CLIENT_NOTES, ignore_errors=True)
    with suppress(OSError):  # it holds a file of someone else's
        (folder / _CLIENT_NOTES.parent).rmdir()
        folder.rmdir()
