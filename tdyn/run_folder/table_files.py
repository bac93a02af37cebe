"""The pieces that are tables: lineage, interventions, outcomes and the backtest."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float
from safetensors.numpy import load_file
from safetensors.torch import save_file
from torch import Tensor

from tdyn.files import read_json, write_json
from tdyn.run_folder.store import Store

_READABLE, _BACKTEST_START = "arrays.safetensors", "backtest/backtest.json"


def save_tables(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)


def load_table(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_parquet(folder / f"{name}.parquet")


def save_readable(folder: Path, readable: Float[Tensor, "step feature"]) -> None:
    save_file({"readable": readable}, folder / _READABLE)


def load_readable(folder: Path) -> Float[np.ndarray, "step feature"]:
    return load_file(folder / _READABLE)["readable"]


def save_backtest_start(store: Store, step: int) -> None:
    """Save the first cutoff that counts. It is no input of a cutoff's piece, so changing it redoes nothing."""
    write_json(store.folder / _BACKTEST_START, {"start": step})


def load_backtest_start(store: Store) -> int:
    """It is written last, so an unfinished backtest may lack it."""
    path = store.folder / _BACKTEST_START
    return read_json(path)["start"] if path.is_file() else 0
