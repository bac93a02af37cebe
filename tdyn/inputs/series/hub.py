"""The Hugging Face hub: a repository's revisions, and their files, fetched ahead and within a budget."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Any

from tqdm import tqdm

from crosscoders import InputError
from crosscoders.runtime import GB


@contextmanager
def _asking(what: object) -> Iterator[Any]:
    import huggingface_hub

    try:
        yield huggingface_hub
    except Exception as error:  # the client's errors share no narrower base
        raise InputError(f"{what} is not a folder, and the hub did not supply it: {error}") from error


class _NoBar(tqdm):
    """One drawn by a download in the background would break up ours."""

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(disable=True)


def list_revisions(repository: str) -> dict[str, str]:
    """The commit of each branch and tag."""
    with _asking(f"the series {repository}") as hub:
        refs = hub.HfApi().list_repo_refs(repository)
    return {ref.name: ref.target_commit for ref in (*refs.tags, *refs.branches)}


@dataclass(frozen=True)
class RemoteFile:
    size: int
    digest: str | None


@dataclass(frozen=True)
class Snapshot:
    repository: str
    revision: str | None
    _listed: list[tuple[str, dict[str, RemoteFile]]] = field(default_factory=list, compare=False, repr=False)

    def __str__(self) -> str:
        return self.repository + (f" at {self.revision}" if self.revision else "")

    def look_up(self) -> tuple[str, dict[str, RemoteFile]]:
        """Its commit and files, asked for once. On Python 3.11 a `cached_property` would make threads take turns."""
        if not self._listed:
            self._listed.append(self._list())
        return self._listed[0]

    def _list(self) -> tuple[str, dict[str, RemoteFile]]:
        with _asking(self) as hub:
            try:
                info = hub.HfApi().model_info(self.repository, revision=self.revision, files_metadata=True)
            except hub.errors.HfHubHTTPError:
                raise
            except Exception:  # offline, so the cache must do
                if not isinstance(
                    cached := hub.try_to_load_from_cache(self.repository, "config.json", None, self.revision), str
                ):
                    raise
                folder = Path(cached).parent
                return folder.name, {path.name: RemoteFile(path.stat().st_size, None) for path in folder.iterdir()}
            if any(each.rfilename == "config.json" for each in info.siblings):
                # Only a download by name teaches the cache which commit the name stands for.
                hub.hf_hub_download(self.repository, "config.json", revision=self.revision, tqdm_class=_NoBar)
        files = {each.rfilename: RemoteFile(each.size or 0, each.lfs and each.lfs.sha256) for each in info.siblings}
        return info.sha, {name: file for name, file in files.items() if "/" not in name}

    @property
    def commit(self) -> str:
        return self.look_up()[0]

    @property
    def files(self) -> dict[str, RemoteFile]:
        return self.look_up()[1]

    def download(self, name: str, into: Path | None = None) -> Path:
        """By default into the hub's own cache."""
        with _asking(self) as hub:
            return Path(
                hub.hf_hub_download(self.repository, name, revision=self.commit, local_dir=into, tqdm_class=_NoBar)
            )


class Downloads:
    """With a budget, weights go to a folder of tdyn's own. Nothing is ever deleted from the hub's shared cache."""

    def __init__(self, folder: Path, budget: float | None) -> None:
        self._folder, self._budget = folder, budget
        self._ahead: Thread | None = None

    def fetch(self, snapshot: Snapshot, names: list[str]) -> Path:
        """The folder that holds these files."""
        if self._ahead:
            self._ahead.join()
        return self._fetch(snapshot, names, {})

    def fetch_ahead(self, snapshot: Snapshot, names: list[str], beside: Mapping[str, int]) -> None:
        """In the background, if there is room `beside` what is in use: sizes by commit."""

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
