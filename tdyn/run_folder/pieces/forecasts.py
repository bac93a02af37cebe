"""A forecast on disk, with the code that its features belong to."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from safetensors.numpy import load_file, save_file

from tdyn.files import read_json, write_json
from tdyn.run_folder import names
from tdyn.run_folder.pieces.code import load_latents, save_latents
from tdyn.run_folder.pieces.tables import load_table, save_tables
from tdyn.run_folder.store import Store
from tdyn.run_folder.token_latents import TokenLatents

OWN_PLAN = "default"
PLAN_PREFIX = "plan:"
"""Starts the name of each other plan's column among a forecast's outcomes."""
NO_WEIGHTS = "no_weights"
"""This model is the default one without its look-ahead."""
ONSET_COLUMNS = {
    "view": "str",
    "probability": float,
    **dict.fromkeys(["step", "low", "high"], float),
    "components": object,
    "by": "int64",
    "basis": "str",
    "domains": object,
    "role": float,
}
_ABOUT, _ARRAYS, _BASELINE = "forecast.json", "arrays.safetensors", "baseline/"
_NOT_ATTRIBUTES = "steps", "horizons", "plans", "components", "home"


def save_forecast(
    folder: Path,
    code: TokenLatents,
    arrays: Mapping[str, np.ndarray],
    baselines: Mapping[str, Float[np.ndarray, "step component feature"]],
    onsets: pd.DataFrame,
    about: dict[str, Any],
) -> None:
    save_latents(folder, code)
    save_tables(folder, {"onsets": onsets})
    named = {**arrays, **{_BASELINE + name: array for name, array in baselines.items()}}
    save_file({name: np.array(array, np.float32, order="C") for name, array in named.items()}, folder / _ARRAYS)
    write_json(folder / _ABOUT, about)


def load_onsets(piece: Path) -> pd.DataFrame:
    """Load the onsets of a forecast, an outcome or a backtest's cutoff. One from before 0.5.0 has none."""
    if not (piece / "onsets.parquet").is_file():
        return pd.DataFrame(columns=list(ONSET_COLUMNS)).astype(ONSET_COLUMNS)
    table = load_table(piece, "onsets")
    return table.assign(**{name: table[name].map(tuple).astype(object) for name in ("components", "domains")})


class StoredForecast:
    """Its features are those of its own `code`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, folder.name
        self.about: dict[str, Any] = read_json(folder / _ABOUT)
        self.inputs: dict[str, str] = read_json(folder / names.RECORD)["inputs"]

    def __repr__(self) -> str:
        return f"<forecast {self.name} of steps {self.about['steps']}>"

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return load_file(self.folder / _ARRAYS)

    @property
    def baselines(self) -> dict[str, Float[np.ndarray, "step component feature"]]:
        """Each baseline's probabilities under the exposure's own plan, by model."""
        return {
            name.removeprefix(_BASELINE): array for name, array in self.arrays.items() if name.startswith(_BASELINE)
        }

    @cached_property
    def code(self) -> TokenLatents:
        return load_latents(self.folder)

    @cached_property
    def plans(self) -> xr.Dataset:
        """`probability` and `novelty` under each plan. The first, `default`, is the exposure's own."""
        own = self.arrays["probability"][None]
        probability = np.concatenate([own, self.arrays["other_plans"]])
        novelty = self.arrays["novelty"]
        axes = {
            "plan": [OWN_PLAN, *self.about["plans"]],
            "step": self.about["steps"],
            "component": self.about["components"],
            "feature": np.arange(own.shape[-1]),
        }
        return xr.Dataset({"probability": (list(axes), probability), "novelty": (list(axes)[:-1], novelty)}, axes)

    @property
    def probability(self) -> xr.DataArray:
        """The probability that each edge will be present, as (step, component, feature)."""
        attrs = {name: value for name, value in self.about.items() if name not in _NOT_ATTRIBUTES}
        return self.plans["probability"].isel(plan=0, drop=True).rename("forecast").assign_attrs(attrs)

    @property
    def without_weights(self) -> xr.DataArray:
        """The same from the history and the exposure alone, which is all that a forecast before 0.5.0 had."""
        return self.probability.copy(data=self.baselines.get(NO_WEIGHTS, self.arrays["probability"]))

    @property
    def onsets(self) -> pd.DataFrame:
        """A row per plan, step asked for (`by`) and role that was yet to form."""
        return load_onsets(self.folder).reindex(columns=["plan", *ONSET_COLUMNS])

    @property
    def novelty(self) -> xr.DataArray:
        """The expected rise in held-out FVU under the cutoff's code, as (step, component)."""
        return self.plans["novelty"].isel(plan=0, drop=True)

    @property
    def strength(self) -> xr.DataArray:
        """Each edge's strength at the cutoff, as (component, feature)."""
        return xr.DataArray(self.arrays["strength"], [self.plans["component"], self.plans["feature"]], name="strength")

    @property
    def comparison(self) -> pd.DataFrame:
        """A row per plan and step: the edges expected to be on and to switch, and the mean novelty."""
        probability = self.plans["probability"]
        was = self.strength >= self.about["threshold"]
        edges = ["component", "feature"]
        columns = {
            "edges": probability.sum(edges),
            "switch_on": (probability * ~was).sum(edges),
            "switch_off": ((1 - probability) * was).sum(edges),
            "difference": abs(probability - probability.isel(plan=0, drop=True)).sum(edges),
            "novelty": self.plans["novelty"].mean("component", skipna=False),
        }
        return xr.Dataset(columns).to_dataframe(["plan", "step"]).reset_index()


def stored_forecasts(store: Store) -> list[StoredForecast]:
    """List every forecast that the folder has ever held, oldest first."""
    found = (StoredForecast(path.parent) for path in (store.folder / "forecast").glob(f"*/{_ABOUT}"))
    return sorted(found, key=lambda stored: stored.about["made"])
