"""The Hugging Face hub: a repository's revisions, and their files, fetched ahead and within a budget."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

from tqdm import tqdm

from crosscoders import InputError
from crosscoders.runtime import GB


@contextmanager
def _asking(what: object) -> Iterator[Any]:
    """Yield the hub's client, and turn any error of its into one that names `what`."""
    import huggingface_hub

    try:
        yield huggingface_hub
    except Exception as error:  # the client's errors share no narrower base
        raise InputError(f"{what} is not a folder, and the hub did not supply it: {error}") from error


class _NoBar(tqdm):
    """A bar drawn by a download in the background would break up ours.

    Some versions of the hub's client pass their own `disable`, and their switch for bars acts on every thread.
    """

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(disable=True)


def list_revisions(repository: str) -> dict[str, str]:
    """Return the commit of each branch and tag."""
    with _asking(f"the series {repository}") as hub:
        refs = hub.HfApi().list_repo_refs(repository)
    return {ref.name: ref.target_commit for ref in (*refs.tags, *refs.branches)}


@dataclass(frozen=True)
class RemoteFile:
    size: int
    digest: str | None


class Listing(NamedTuple):
    commit: str
    files: dict[str, RemoteFile]


@dataclass(frozen=True)
class Snapshot:
    """A snapshot is one revision of a repository. Only the files at its top level count."""

    repository: str
    revision: str | None
    _listed: list[Listing] = field(default_factory=list, compare=False, repr=False)

    def __str__(self) -> str:
        return self.repository + (f" at {self.revision}" if self.revision else "")

    def look_up(self) -> Listing:
        """Ask the hub only once. On Python 3.11 a `cached_property` would make threads wait for one another."""
        if not self._listed:
            self._listed.append(self._list())
        return self._listed[0]

    def _list(self) -> Listing:
        with _asking(self) as hub:
            try:
                info = hub.HfApi().model_info(self.repository, revision=self.revision, files_metadata=True)
            except hub.errors.HfHubHTTPError:
                raise
            except Exception:  # offline, so the cache must do
                cached = hub.try_to_load_from_cache(self.repository, "config.json", revision=self.revision)
                if not isinstance(cached, str):
                    raise
                folder = Path(cached).parent
                files = {path.name: RemoteFile(path.stat().st_size, None) for path in folder.iterdir()}
                return Listing(folder.name, files)
            if any(file.rfilename == "config.json" for file in info.siblings):
                # Only a download by name teaches the cache which commit the name stands for.
                hub.hf_hub_download(self.repository, "config.json", revision=self.revision, tqdm_class=_NoBar)
        files = {file.rfilename: RemoteFile(file.size or 0, file.lfs and file.lfs.sha256) for file in info.siblings}
        return Listing(info.sha, {name: file for name, file in files.items() if "/" not in name})

    @property
    def commit(self) -> str:
        return self.look_up().commit

    @property
    def files(self) -> dict[str, RemoteFile]:
        return self.look_up().files

    def download(self, name: str, into: Path | None = None) -> Path:
        """Fetch a file into a folder, or by default into the hub's own cache, and return its path."""
        with _asking(self) as hub:
            return Path(
                hub.hf_hub_download(self.repository, name, revision=self.commit, local_dir=into, tqdm_class=_NoBar)
            )


class Downloads:
    """With a `budget` in bytes, weights go to `folder`, where those least recently used are deleted to make room.

    With none they go to the hub's shared cache, from which nothing is ever deleted.
    """

    def __init__(self, folder: Path, budget: float | None) -> None:
        self._folder = folder
        self._budget = budget
        self._ahead: Thread | None = None

    def fetch(self, snapshot: Snapshot, names: list[str]) -> Path:
        """Return a folder that holds these files, once they have arrived."""
        if self._ahead:
            self._ahead.join()
        return self._fetch(snapshot, names, {})

    def fetch_ahead(self, snapshot: Snapshot, names: list[str], beside: Mapping[str, int]) -> None:
        """Fetch in the background if there is room. `beside` gives the bytes in use, by commit."""

        def attempt() -> None:
            with suppress(InputError, OSError):  # `fetch` will meet the fault again, and name it
                self._fetch(snapshot, names, beside)

        if self._ahead:
            self._ahead.join()
        self._ahead = Thread(target=attempt, daemon=True)
        self._ahead.start()

    def _fetch(self, snapshot: Snapshot, names: list[str], beside: Mapping[str, int]) -> Path:
        into = None
        if self._budget is not None:
            into = self._folder / snapshot.commit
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
        for path in sorted(others, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            room -= sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            if room < 0:
                shutil.rmtree(path)
