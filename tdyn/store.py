"""The run folder: a subfolder for each finished piece of work, with a record of what it was made from.

run.json holds the format version and the latest digest of every input. A piece is current while the
digests in its own record agree with those, so a superseded result is hidden without being deleted.
"""

import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from crosscoders import InputError

FORMAT = 2
_READABLE_FORMATS = (1, 2)
_OWN_SUFFIXES = (".safetensors", ".parquet", ".json", ".npz")
_OWN_NAMES = (
    *("extract", "code", "fit", "lineage", "intervene", "forecast", "outcomes", "backtest", "cache", "downloads"),
    *("partial", "wandb", "summary.json", "report.html"),
)


def write_text(path: Path, text: str) -> None:
    """Whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def json_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """JSON has no NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


class Store:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).resolve()
        self.scratch = self.folder / "partial"
        """For unfinished work. It is there while the folder is locked."""
        self._manifest = self.folder / "run.json"
        self._lock = FileLock(self.folder / "run.lock", timeout=0)

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json(self._manifest)
            found = manifest["tdyn_format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder} is not a tdyn run folder: it has no run.json of ours") from error
        if found not in _READABLE_FORMATS:
            raise InputError(
                f"{self.folder} has format {found}, and this tdyn reads up to format {FORMAT}: upgrade tdyn"
            )
        return manifest

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other writers out of it."""
        if self._manifest.exists():
            self.manifest()
        elif taken := [name for name in _OWN_NAMES if (self.folder / name).exists()]:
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

    def record(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name / "record.json"
        return read_json(path) if path.is_file() else None

    def identity(self, name: str) -> dict[str, str]:
        """An input of whatever uses the piece: another machine numbers features otherwise from the same inputs."""
        record = self.record(name)
        return {name: record["id"] if record else ""}

    def reuse(self, name: str, inputs: Mapping[str, str], any_version: bool = False) -> bool:
        """Whether the piece was already made from these inputs. If so, it becomes current."""
        if found := self.made_from(name, inputs, any_version):
            self._declare(inputs)
        return found

    def made_from(self, name: str, inputs: Mapping[str, str], any_version: bool = False) -> bool:
        record = self.record(name)
        return record is not None and record["inputs"] == inputs and (any_version or record["tdyn"] == version("tdyn"))

    @contextmanager
    def writing(self, name: str, inputs: Mapping[str, str]) -> Iterator[Path]:
        """Give an empty folder to fill. It replaces the piece only once it is complete."""
        started, target = time.perf_counter(), self.folder / name
        with tempfile.TemporaryDirectory(dir=self.scratch) as partial:
            (new := Path(partial, "new")).mkdir()
            yield new
            record = {"inputs": inputs, "tdyn": version("tdyn"), "seconds": time.perf_counter() - started}
            record |= {"id": uuid.uuid4().hex, "files": sorted(path.name for path in new.iterdir())}
            write_json(new / "record.json", record)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                self._set_aside_others_files(name)
                os.replace(target, Path(partial, "old"))
            os.replace(new, target)
            self._declare(inputs)

    def _set_aside_others_files(self, name: str) -> None:
        """Move what tdyn did not write out of a piece that is about to go. Before 0.4 a record listed no files."""
        record, paths = self.record(name), list((self.folder / name).iterdir())
        own = [] if record is None else record.get("files", [p.name for p in paths if p.suffix in _OWN_SUFFIXES])
        if others := [path for path in paths if path.name not in (*own, "record.json")]:
            aside = self.folder / "kept" / f"{name.replace('/', '-')}-{uuid.uuid4().hex[:8]}"
            aside.mkdir(parents=True)
            for path in others:
                path.rename(aside / path.name)

    def _declare(self, inputs: Mapping[str, str]) -> None:
        with FileLock(self.scratch / "manifest.lock"):  # ranks declare side by side
            manifest = self.manifest()
            if not inputs.items() <= manifest["inputs"].items():
                write_json(self._manifest, {"tdyn_format": FORMAT, "inputs": manifest["inputs"] | dict(inputs)})

    def current(self, stage: str) -> dict[Path, dict[str, Any]]:
        """The stage's current pieces and their records."""
        latest = (self.manifest()["inputs"] | self.identity("code") | self.identity("fit")).items()
        paths = sorted((self.folder / stage).glob("**/record.json"))
        records = {path.parent: read_json(path) for path in paths}
        return {path: record for path, record in records.items() if record["inputs"].items() <= latest}
