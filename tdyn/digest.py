"""Short content hashes, by which a result knows whether its inputs have changed."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def digest_files(paths: Iterable[Path]) -> str:
    hashes = []
    for path in sorted(paths):
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)


def digest_table(table: pd.DataFrame) -> str:
    rows = hashlib.sha256(pd.util.hash_pandas_object(table).to_numpy().tobytes())
    return digest([list(table.columns), rows.hexdigest()])
