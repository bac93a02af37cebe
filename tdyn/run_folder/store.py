"""The run folder: a subfolder for each finished piece of work, with a record of what it was made from.

run.json holds the format version and the latest digest of every input. A piece is current while the
digests in its own record agree with those, so a superseded result is hidden without being deleted.
"""

import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from crosscoders import InputError
from tdyn.files import read_json, write_json
from tdyn.run_folder import names

FORMAT = 2


class MissingResult(AttributeError):
    """The stage that makes this result has not been run on the folder's latest inputs."""


@dataclass(frozen=True)
class Piece:
    """A unit of work, and all that its result depends on. `tdyn.stages.fingerprints` describes each one."""

    name: str
    """Its folder, within the run folder."""
    inputs: Mapping[str, str]
    """A digest of each input, by name."""
    version: str | None
    """The version of tdyn that must have made it, or None if any will do."""


class Store:
    """Only `locked`, `writing` and `mark_current` change the folder."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).resolve()
        self.scratch = self.folder / names.SCRATCH
        """For unfinished work. It is there while the folder is locked."""
        self._manifest = self.folder / names.MANIFEST
        self._lock = FileLock(self.folder / names.LOCK, timeout=0)

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json(self._manifest)
            found = manifest["tdyn_format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder} is not a tdyn run folder: it has no run.json of ours") from error
        if found == 1:
            raise InputError(
                f"{self.folder} has format 1, which no release of tdyn wrote: run the analysis into a new folder"
            )
        if found != FORMAT:
            raise InputError(
                f"{self.folder} has format {found}, and this tdyn reads up to format {FORMAT}: upgrade tdyn"
            )
        return manifest

    def record(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name / names.RECORD
        return read_json(path) if path.is_file() else None

    def identity(self, name: str) -> dict[str, str]:
        """Give an input for whatever uses the piece: the same inputs can number features otherwise elsewhere."""
        record = self.record(name)
        return {name: record["id"] if record else ""}

    def holds(self, piece: Piece) -> bool:
        """Say whether the piece has been made from these very inputs."""
        record = self.record(piece.name)
        return record is not None and record["inputs"] == piece.inputs and piece.version in (None, record["tdyn"])

    def current(self, stage: str) -> dict[Path, dict[str, Any]]:
        """Find the stage's current pieces and their records."""
        latest = (self.manifest()["inputs"] | self.identity(names.CODE) | self.identity(names.FIT)).items()
        paths = sorted((self.folder / stage).glob(f"**/{names.RECORD}"))
        records = {path.parent: read_json(path) for path in paths}
        return {path: record for path, record in records.items() if record["inputs"].items() <= latest}

    def missing(self, stage: str) -> MissingResult:
        """Make the error for a stage that has no finished, current result."""
        state = "is unfinished, or was made from other inputs" if (self.folder / stage).exists() else "is missing"
        return MissingResult(f"the {stage} result in {self.folder} {state}: run `tdyn {stage}`")

    def replaceable_bytes(self) -> int:
        """Add up the size of the cache and of the stored arrays, whose room a new fit can take."""
        folders = (self.folder / name for name in (names.CACHE, names.CODE, names.FIT, "forecast"))
        return sum(path.stat().st_size for folder in folders for path in folder.rglob("*.safetensors"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other writers out of it."""
        if self._manifest.exists():
            self.manifest()
        elif taken := [name for name in names.RESERVED if (self.folder / name).exists()]:
            raise InputError(f"{self.folder} is not a run folder but already holds {taken[0]}: choose another")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"another tdyn is writing to {self.folder}") from error
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error}") from error
        try:
            if not self._manifest.exists():
                write_json(self._manifest, {"tdyn_format": FORMAT, "inputs": {}})
            if self._lock.lock_counter == 1:
                shutil.rmtree(self.scratch, ignore_errors=True)
                self.scratch.mkdir(exist_ok=True)
            yield
        except (OSError, SafetensorError) as error:
            if not re.search("No space left|quota exceeded", str(error)):
                raise
            raise OSError(
                f"the disk of {self.folder} is full. Finished work is kept: free some space, perhaps by deleting "
                "the `cache` in it, and run the same command again"
            ) from error
        finally:
            if self._lock.lock_counter == 1:
                shutil.rmtree(self.scratch, ignore_errors=True)
            self._lock.release()

    @contextmanager
    def writing(self, piece: Piece) -> Iterator[Path]:
        """Give an empty folder to fill. It replaces the piece, and becomes current, only once it is complete."""
        started, target = time.perf_counter(), self.folder / piece.name
        with tempfile.TemporaryDirectory(dir=self.scratch) as partial:
            (new := Path(partial, "new")).mkdir()
            yield new
            record = {"inputs": piece.inputs, "tdyn": version("tdyn"), "seconds": time.perf_counter() - started}
            record |= {"id": uuid.uuid4().hex, "files": sorted(path.name for path in new.iterdir())}
            write_json(new / names.RECORD, record)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                self._set_aside_others_files(piece.name)
                os.replace(target, Path(partial, "old"))
            os.replace(new, target)
            self.mark_current(piece)

    def mark_current(self, *pieces: Piece) -> None:
        """Make the inputs of those pieces that are finished the latest, so that readers are shown them."""
        inputs = {name: value for piece in pieces if self.holds(piece) for name, value in piece.inputs.items()}
        with FileLock(self.scratch / "manifest.lock"):  # ranks do this side by side
            latest = self.manifest()["inputs"]
            if not inputs.items() <= latest.items():
                write_json(self._manifest, {"tdyn_format": FORMAT, "inputs": latest | inputs})

    def _set_aside_others_files(self, name: str) -> None:
        """Move what tdyn did not write out of a piece that is about to go."""
        record = self.record(name)
        own = [*record["files"], names.RECORD] if record else []
        if others := [path for path in (self.folder / name).iterdir() if path.name not in own]:
            aside = self.folder / names.KEPT / f"{name.replace('/', '-')}-{uuid.uuid4().hex[:8]}"
            aside.mkdir(parents=True)
            for path in others:
                path.rename(aside / path.name)
