"""The run folder: a subfolder for each piece of work, and a manifest of the stages that are finished.

A stage writes its pieces, and then publishes them. Before anything that was published is replaced or withdrawn, the
folder's results are kept whole in `earlier/`.
"""

import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from crosscoders import InputError
from tdyn.digest import digest_files
from tdyn.files import write_json, write_text
from tdyn.progress import logger
from tdyn.run_folder import names
from tdyn.run_folder.earlier import earlier_folders, keep_as_earlier
from tdyn.run_folder.manifest import Manifest, Record, conflict, read_record


class MissingResult(AttributeError):
    """The stage that makes this result has not been finished."""


@dataclass(frozen=True)
class Piece:
    """A unit of work, and all that its result depends on. `tdyn.stages.fingerprints` describes each stage's."""

    name: str
    """Its folder, within the run folder."""
    inputs: Mapping[str, str]
    """A digest of each input, by name."""


class Store:
    """Nothing changes the folder but `locked`, and within that `writing`, `publish`, `withdraw` and `write_own`."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).resolve()
        self.scratch = self.folder / names.SCRATCH
        """For unfinished work. It is there while the folder is locked."""
        self._lock = FileLock(self.folder / names.LOCK, timeout=0)

    def exists(self) -> bool:
        return (self.folder / names.MANIFEST).exists()

    def manifest(self) -> Manifest:
        return Manifest.read(self.folder)

    def record(self, name: str) -> Record | None:
        return read_record(self.folder / name)

    def identity(self, name: str) -> dict[str, str]:
        """Give an input for whatever uses the piece: the same inputs can number features otherwise elsewhere."""
        record = self.record(name)
        return {name: record["id"] if record else ""}

    def holds(self, piece: Piece) -> bool:
        """Say whether the piece has been made from these inputs, by whichever version of tdyn."""
        record = self.record(piece.name)
        return record is not None and piece.inputs.items() <= record["inputs"].items()

    def published(self, stage: str) -> dict[str, Record]:
        """Read the records of a finished stage's pieces, by name. A stage that has lost a piece is not finished."""
        records = {name: self.record(name) for name in self.manifest().results.get(stage, [])}
        return {name: record for name, record in records.items() if record} if all(records.values()) else {}

    def missing(self, stage: str) -> MissingResult:
        """Make the error for a stage that is not finished."""
        state = "is unfinished, or was made from other inputs" if (self.folder / stage).exists() else "is missing"
        elsewhere = ". Superseded results are in `run.earlier`" if earlier_folders(self.folder) else ""
        command = names.MADE_BY.get(stage, stage)
        return MissingResult(f"the {stage} result in {self.folder} {state}: run `tdyn {command}`{elsewhere}")

    def cached_bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.folder / names.CACHE).rglob("*.safetensors"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other writers out of it."""
        if self.exists():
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
            Manifest.bring_up_to_date(self.folder)
            if self._lock.lock_counter == 1:
                self._clear_scratch()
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
                self._clear_scratch()
            self._lock.release()

    def _clear_scratch(self) -> None:
        """A piece whose replacement was cut off halfway goes back first."""
        for old in self.scratch.glob("*.replaced"):
            if not (home := self.folder / unquote(old.stem)).exists():
                os.replace(old, home)
        shutil.rmtree(self.scratch, ignore_errors=True)

    @contextmanager
    def writing(self, piece: Piece, *, extends: bool = False) -> Iterator[Path]:
        """Give an empty folder to fill, which takes the piece's place only once it is complete.

        One that `extends` the stored piece holds all of it unchanged, so it keeps its id and supersedes nothing.
        """
        started, old = time.perf_counter(), self.record(piece.name) if extends else None
        with tempfile.TemporaryDirectory(dir=self.scratch) as partial:
            (new := Path(partial, "new")).mkdir()
            yield new
            record = {
                "inputs": piece.inputs,
                "tdyn": version("tdyn"),
                "seconds": time.perf_counter() - started + (old["seconds"] if old else 0),
                "id": old["id"] if old else uuid.uuid4().hex,
                "files": sorted(path.name for path in new.iterdir()),
            }
            write_json(new / names.RECORD, record)
            if not extends:
                self.withdraw(*self._superseded_by(piece.name, record))
            self._put_in_place(new, piece.name)

    def _superseded_by(self, name: str, record: Record) -> list[str]:
        """Find the stages that list the piece or name it as an input and, for a new code or fit, rest on another."""
        results = self.manifest().results
        owners = [stage for stage, pieces in results.items() if name in pieces]
        if name not in (names.CODE, names.FIT):
            used = [stage for stage in results.keys() & names.MADE_BY.keys() if self._rests_on(stage, name)]
            return owners + sorted(used)
        inputs = {**record["inputs"], name: record["id"]}
        # A forecast has a code of its own, so a first fit hides none.
        stages = results if owners else results.keys() - {"forecast", names.OUTCOMES}
        return [
            stage
            for stage in stages
            if stage in owners or any(conflict(inputs, other["inputs"]) for other in self.published(stage).values())
        ]

    def _rests_on(self, stage: str, name: str) -> bool:
        return any(name in record["inputs"] for record in self.published(stage).values())

    def _put_in_place(self, new: Path, name: str) -> None:
        target, old = self.folder / name, self.scratch / f"{quote(name, safe='')}.replaced"
        record = self.record(name)
        if record:
            self._set_aside([path for path in target.iterdir() if path.name not in (*record["files"], names.RECORD)])
            os.replace(target, old)
        elif target.exists():
            self._set_aside([target])
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(new, target)
        shutil.rmtree(old, ignore_errors=True)

    def publish(self, stage: str, pieces: Iterable[str], config: Mapping[str, Any], backtest_start: int = 0) -> None:
        """Show readers these finished pieces as the stage's result, and note the config's keys that gave them."""
        listed = sorted(set(pieces))
        with self._editing() as manifest:
            before = manifest.results.get(stage, [])
            if stage == "backtest":
                # Its scores are over all its cutoffs, so adding one replaces them.
                replaces = bool(before) and (before, manifest.backtest_start) != (listed, backtest_start)
            else:
                replaces = stage != "forecast" and not set(before) <= set(listed)  # every forecast stays stored
            if replaces:
                self._keep(manifest, [stage])
            manifest.results[stage] = listed
            manifest.config |= config
            if stage == "backtest":
                manifest.backtest_start = backtest_start

    def withdraw(self, *stages: str) -> None:
        """Stop showing these stages' results, which live on in `earlier/`."""
        with self._editing() as manifest:
            if shown := [stage for stage in stages if stage in manifest.results]:
                self._keep(manifest, shown)
                manifest.results = {stage: pieces for stage, pieces in manifest.results.items() if stage not in shown}

    def write_own(self, name: str, text: str | None) -> None:
        """Write the summary or the report, or with no text remove it. A file of the user's is first set aside."""
        path = self.folder / name
        with self._editing() as manifest:
            if path.exists() and not self.wrote(name):
                self._set_aside([path])
            if text is None:
                path.unlink(missing_ok=True)
            else:
                write_text(path, text)
                manifest.written[name] = digest_files([path])

    def wrote(self, name: str) -> bool:
        """Say whether the summary or the report is there, just as tdyn left it."""
        path = self.folder / name
        return path.is_file() and self.manifest().written.get(name) == digest_files([path])

    @contextmanager
    def _editing(self) -> Iterator[Manifest]:
        with FileLock(self.scratch / "manifest.lock"):  # ranks write pieces side by side
            manifest = self.manifest()
            before = deepcopy(manifest)
            yield manifest
            if manifest != before:
                manifest.write(self.folder)

    def _keep(self, manifest: Manifest, stages: list[str]) -> None:
        """One copy serves a whole command: all that the command can supersede was there when that was made."""
        if not (done := self.scratch / "kept").exists():
            home = keep_as_earlier(self.folder, manifest, self.scratch)
            done.touch()
            logger.warning(
                "Replacing the results of: %s. They are kept whole in %s, and open as `run.earlier[-1]`.",
                ", ".join(stages),
                home,
            )

    def _set_aside(self, paths: list[Path]) -> None:
        """Move what tdyn did not write out of the way."""
        if paths:
            aside = self.folder / names.KEPT / uuid.uuid4().hex[:8]
            for path in paths:
                (target := aside / path.relative_to(self.folder)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
                logger.warning("%s was in the way and may be yours, so it has been moved to %s.", path, target)
