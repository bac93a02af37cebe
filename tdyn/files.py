"""Text and JSON files, written whole or not at all."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def json_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Turn a table into rows that JSON can hold, with None in place of NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
