"""Reading the tables of interventions that tdyn 0.1 wrote. What it did not measure is left empty."""

from pathlib import Path

import numpy as np
import pandas as pd

from tdyn.store import read_json

_JOINT_COLUMNS: dict[str, dict] = {"feature_effects": {"feature": 0}, "domain_effects": {"domain": "", "features": 0}}
_UNMEASURED = {"coverage": ["low", "high", "error"], "losses": ["spliced", "recovered", "accuracy"]}


def read_interventions(piece: Path, name: str) -> pd.DataFrame:
    """One of a checkpoint's tables, in today's form."""
    settings = piece / "intervene.json"
    if not settings.is_file():
        return pd.read_parquet(piece / f"{name}.parquet")
    if name in _JOINT_COLUMNS:
        like = read_interventions(piece, "effects").drop(columns=["component", "feature", "screened", "audit"])
        return like[:0].assign(edges=0, **_JOINT_COLUMNS[name])
    table = pd.read_parquet(piece / f"{name}.parquet")
    if name == "effects":
        return table.assign(floor=read_json(settings)["floor"], audit=False, steady=False)
    return table.assign(**dict.fromkeys(_UNMEASURED[name], np.nan))
