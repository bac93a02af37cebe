"""Text and JSON files, written whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from crosscoders import InputError


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.tdyn-partial")
    partial.write_bytes(text.encode())
    os.replace(partial, path)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value))


def json_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Turn a table into rows that JSON can hold, with None in place of NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name, at no cost in room where the file system has hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copy(source, target)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Give an empty folder to fill, which takes this name once it is complete. Nothing is overwritten."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists, and is not an empty folder: choose another")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tdyn-partial") as partial:
        (folder := Path(partial, "new")).mkdir()
        yield folder
        os.replace(folder, path)
