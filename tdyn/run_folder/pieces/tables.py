"""The pieces that are tables: labels, lineage, mechanisms, interventions, outcomes and the backtest."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from safetensors.numpy import load_file, save_file
from scipy.sparse import csr_array, load_npz, save_npz

from crosscoders.strength import Strength

_READABLE = "arrays.safetensors"
_SECOND_CODE, _SECOND_STRENGTH = "second-codes.npz", "second.safetensors"


def save_tables(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)


def stack_tables(by_task: Mapping[str, pd.DataFrame], step: int) -> pd.DataFrame:
    """Make one table of each task's at a step, which starts with the columns `task` and `step`."""
    keys = ["task", "step"]
    table = pd.concat({(task, step): table for task, table in by_task.items()}, names=keys)
    return table.reset_index(keys).reset_index(drop=True)


def load_table(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_parquet(folder / f"{name}.parquet")


class SecondFit(NamedTuple):
    """What lineage keeps of its second dictionary, in which mechanisms are sought again."""

    values: csr_array
    strength: Float[np.ndarray, "step component feature"]
    error: Float[np.ndarray, "step component feature"]


def save_second_fit(folder: Path, values: csr_array, strength: Strength) -> None:
    save_npz(folder / _SECOND_CODE, values, compressed=False)
    save_file({"strength": strength.value.numpy(), "error": strength.error.numpy()}, folder / _SECOND_STRENGTH)


def load_second_fit(folder: Path) -> SecondFit | None:
    if not (folder / _SECOND_CODE).is_file():
        return None
    return SecondFit(csr_array(load_npz(folder / _SECOND_CODE)), **load_file(folder / _SECOND_STRENGTH))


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
