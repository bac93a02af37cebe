"""The pieces that are tables: labels, lineage, mechanisms, interventions, outcomes and the backtest."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

_READABLE, _ATTENTION = "arrays.safetensors", "attention.safetensors"


def save_tables(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)


def load_table(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_parquet(folder / f"{name}.parquet")


def save_attention(folder: Path, distances: Mapping[str, Integer[np.ndarray, " token"]]) -> None:
    """Save how far back each head attends from each token."""
    save_file(dict(distances), folder / _ATTENTION)


def load_attention(folder: Path, heads: Collection[str] | None = None) -> dict[str, Integer[np.ndarray, " token"]]:
    """Load it for these heads, or for all. It is empty where there was no model."""
    with safe_open(folder / _ATTENTION, "np") as file:
        return {head: file.get_tensor(head) for head in sorted(file.keys()) if heads is None or head in heads}


class TracedSteps(NamedTuple):
    """What lineage keeps for each of the fit's steps."""

    readable: Float[np.ndarray, "step feature"]
    """It is NaN where the checkpoint was not read."""
    traced: Bool[np.ndarray, " step"]
    """Whether the step's events are known, which takes its checkpoint and the one before."""


def save_traced_steps(folder: Path, steps: TracedSteps) -> None:
    save_file(steps._asdict(), folder / _READABLE)


def load_traced_steps(folder: Path | None, steps: int, features: int) -> TracedSteps:
    """Load them for a fit of this size. Steps that it has gained since, or all if there is no folder, are untraced."""
    arrays = load_file(folder / _READABLE) if folder else {"readable": np.zeros((0, features))}
    known = min(len(arrays["readable"]), steps)
    found = TracedSteps(np.full((steps, features), np.nan, np.float32), np.zeros(steps, bool))
    found.readable[:known] = arrays["readable"][:known]
    found.traced[:known] = arrays["traced"][:known] if "traced" in arrays else True
    return found
