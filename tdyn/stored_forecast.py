"""Reading one stored forecast."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from safetensors.numpy import load_file

from tdyn.code_view import CodeView
from tdyn.store import Store, read_json

OWN_PLAN = "default"
_NOT_ATTRIBUTES = "steps", "horizons", "plans", "components", "home"


class StoredForecast:
    """Its features are those of its own `code`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, folder.name
        self.about: dict[str, Any] = read_json(folder / "forecast.json")
        self.inputs: dict[str, str] = read_json(folder / "record.json")["inputs"]

    def __repr__(self) -> str:
        return f"<forecast {self.name} of steps {self.about['steps']}>"

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return load_file(self.folder / "arrays.safetensors")

    @cached_property
    def code(self) -> CodeView:
        return CodeView.saved_in(self.folder)

    @cached_property
    def plans(self) -> xr.Dataset:
        """`probability` and `novelty` under each plan. The first, `default`, is the exposure's own."""
        own = self.arrays["probability"][None]
        probability = np.concatenate([own, self.arrays.get("other_plans", own[:0])])
        novelty = self.arrays.get("novelty", np.full(own.shape[:-1], np.nan))
        axes = {
            "plan": [OWN_PLAN, *self.about.get("plans", [])],
            "step": self.about["steps"],
            "component": self.about["components"],
            "feature": np.arange(own.shape[-1]),
        }
        return xr.Dataset({"probability": (list(axes), probability), "novelty": (list(axes)[:-1], novelty)}, axes)

    @property
    def probability(self) -> xr.DataArray:
        """(step, component, feature)"""
        attrs = {name: value for name, value in self.about.items() if name not in _NOT_ATTRIBUTES}
        return self.plans["probability"].isel(plan=0, drop=True).rename("forecast").assign_attrs(attrs)

    @property
    def novelty(self) -> xr.DataArray:
        """(step, component): the expected rise in held-out FVU under the cutoff's code."""
        return self.plans["novelty"].isel(plan=0, drop=True)

    @property
    def strength(self) -> xr.DataArray:
        """(component, feature) at the cutoff."""
        return xr.DataArray(self.arrays["strength"], [self.plans["component"], self.plans["feature"]], name="strength")

    @property
    def comparison(self) -> pd.DataFrame:
        """A row per plan and step: the edges expected to be on and to switch, and the mean novelty."""
        probability, was, edges = (
            self.plans["probability"],
            self.strength >= self.about["threshold"],
            ["component", "feature"],
        )
        columns = {
            "edges": probability.sum(edges),
            "switch_on": (probability * ~was).sum(edges),
            "switch_off": ((1 - probability) * was).sum(edges),
            "difference": abs(probability - probability.isel(plan=0, drop=True)).sum(edges),
            "novelty": self.plans["novelty"].mean("component", skipna=False),
        }
        return xr.Dataset(columns).to_dataframe(["plan", "step"]).reset_index()


def stored_forecasts(store: Store) -> list[StoredForecast]:
    """All that the folder has ever held, oldest first."""
    found = (StoredForecast(path.parent) for path in (store.folder / "forecast").glob("**/forecast.json"))
    return sorted(found, key=lambda each: each.about.get("made", ""))
