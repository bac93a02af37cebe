"""The run folder: a subfolder for each finished piece of work, with a record of what it was made from.

run.json holds the format version and the latest digest of every input. A piece is current while the
digests in its own record agree with those, so a superseded result is hidden without being deleted.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from crosscoders import InputError

FORMAT = 1
_OWN_NAMES = (
    *("extract", "fit", "lineage", "intervene", "forecast", "outcomes", "backtest", "cache", "partial", "wandb"),
    *("summary.json", "report.html"),
)


def write_text(path: Path, text: str) -> None:
    """Whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


class Store:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).resolve()
        self._manifest = self.folder / "run.json"
        self._lock = FileLock(self.folder / "run.lock", timeout=0)

    def manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json(self._manifest)
            found = manifest["tdyn_format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder} is not a tdyn run folder: it has no run.json of ours") from error
        if found != FORMAT:
            raise InputError(f"{self.folder} has format {found}, and this tdyn reads format {FORMAT}: upgrade tdyn")
        return manifest

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and keep other writers out of it."""
        if not self._manifest.exists():
            taken = [name for name in _OWN_NAMES if (self.folder / name).exists()]
            if taken:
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
            self.manifest()
            yield
        finally:
            self._lock.release()

    def record(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name / "record.json"
        return read_json(path) if path.is_file() else None

    def fit_identity(self) -> dict[str, str]:
        """An input of whatever uses the fit's features: another machine numbers them otherwise from the same inputs."""
        record = self.record("fit")
        return {"fit": record["id"] if record else ""}

    def reuse(self, name: str, inputs: Mapping[str, str], any_version: bool = False) -> bool:
        """Whether the piece was already made from these inputs. If so, it becomes current."""
        record = self.record(name)
        if record is None or record["inputs"] != inputs or not (any_version or record["tdyn"] == version("tdyn")):
            return False
        self._declare(inputs)
        return True

    @contextmanager
    def writing(self, name: str, inputs: Mapping[str, str]) -> Iterator[Path]:
        """Give an empty folder to fill. It replaces the piece only once it is complete."""
        started, partial = time.perf_counter(), self.folder / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        (partial / "new").mkdir(parents=True)
        try:
            yield partial / "new"
            record = {"inputs": inputs, "tdyn": version("tdyn"), "seconds": time.perf_counter() - started}
            record["id"] = uuid.uuid4().hex
            write_json(partial / "new" / "record.json", record)
            target = self.folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                os.replace(target, partial / "old")
            os.replace(partial / "new", target)
            self._declare(inputs)
        finally:
            shutil.rmtree(partial)

    def _declare(self, inputs: Mapping[str, str]) -> None:
        manifest = self.manifest()
        if not inputs.items() <= manifest["inputs"].items():
            write_json(self._manifest, manifest | {"inputs": manifest["inputs"] | dict(inputs)})

    def current(self, stage: str) -> dict[Path, dict[str, Any]]:
        """The stage's current pieces and their records."""
        latest = (self.manifest()["inputs"] | self.fit_identity()).items()
        paths = sorted((self.folder / stage).glob("**/record.json"))
        records = {path.parent: read_json(path) for path in paths}
        return {path: record for path, record in records.items() if record["inputs"].items() <= latest}
