"""Reading a run folder. Nothing here needs the checkpoints or the probe."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy.sparse import csr_array

from crosscoders import InputError, Layout
from tdyn.domains import domain_shares
from tdyn.forecast_results import ForecastResults
from tdyn.migration import read_interventions
from tdyn.refinement import refine_events
from tdyn.usage import audit_screen, component_onsets, feature_timeline, relative_indirect_effect
from tdyn.verdicts import add_verdicts

_EDGE = ("step", "component", "feature")


class Run(ForecastResults):
    """The results in a run folder. Asking for one that is not there names the stage that makes it."""

    @cached_property
    def _fit_folder(self) -> Path:
        return self._folder("fit")

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.about["components"])

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return load_file(self._folder("fit") / "arrays.safetensors")

    def _labelled(self, name: str) -> xr.DataArray:
        return _label(self._arrays[name], name, self.about["steps"], self.layout.names)

    @property
    def presence(self) -> xr.DataArray:
        return self._labelled("presence")

    @cached_property
    def mask(self) -> xr.DataArray:
        return self.presence > 0.5

    @property
    def strength(self) -> xr.DataArray:
        return self._labelled("strength")

    @property
    def strength_error(self) -> xr.DataArray:
        return self._labelled("strength_error")

    @property
    def held_out(self) -> xr.Dataset:
        """(step, component) sums of squares in the scaled space: variance, error and masked_error."""
        return xr.Dataset({name: self._labelled(name) for name in ("variance", "error", "masked_error")})

    @property
    def fvu(self) -> float:
        return float(self._arrays["error"].sum() / self._arrays["variance"].sum())

    @property
    def fvu_masked(self) -> float:
        return float(self._arrays["masked_error"].sum() / self._arrays["variance"].sum())

    @property
    def fvu_by_step(self) -> pd.DataFrame:
        sums = self.held_out.sum("component").to_dataframe()
        return pd.DataFrame({"fvu": sums["error"], "fvu_masked": sums["masked_error"]}).div(sums["variance"], axis=0)

    @property
    def fvu_by_component(self) -> xr.DataArray:
        """(step, component), and NaN where a component never varies."""
        sums = self.held_out
        return sums["error"] / sums["variance"].where(sums["variance"] > 0)

    @property
    def unidentified(self) -> pd.DataFrame:
        """Features whose edges the data cannot settle. Fits from before tdyn 0.3 list none."""
        rows = [(each["kind"], tuple(each["features"])) for each in self.about.get("unidentified", [])]
        return pd.DataFrame(rows, columns=["kind", "features"])

    @property
    def codes(self) -> csr_array:
        return self.code.codes

    @property
    def tokens(self) -> pd.DataFrame:
        return self.code.tokens

    @cached_property
    def firing_rate(self) -> np.ndarray:
        """[feature]: the share of tokens on which it fires."""
        return np.bincount(self.codes.indices, minlength=self.codes.shape[1]) / self.codes.shape[0]

    @cached_property
    def domain_shares(self) -> pd.DataFrame:
        """[feature, domain]: each domain's share of the feature's firing rates."""
        return domain_shares(self.codes, self.tokens)

    def contexts(self, feature: int, count: int = 20, window: int = 12) -> pd.DataFrame:
        """The feature's strongest tokens, with the text before and after each."""
        return self.code.contexts(feature, count, window)

    def directions(self, step: int, component: str, *, masked: bool = True, residual: bool = True) -> np.ndarray:
        """v, as [feature, width]. Masked, it is solved on the mask, and an absent feature's row is zero.

        It is in the residual stream's coordinates where there is a model, unless `residual` is off.
        """
        _check_known("step", [step], self.about["steps"])
        _check_known("component", [component], self.layout.names)
        return read_directions(self._fit_folder / f"step-{int(step)}.safetensors", component, masked, residual)

    def _beside_fit(self, path: Path, columns: list[str]) -> pd.DataFrame:
        return pd.read_parquet(path) if path.is_file() else pd.DataFrame(columns=columns)

    @cached_property
    def promoted(self) -> pd.DataFrame:
        """The tokens that each feature held at the last checkpoint promotes there. Empty where there is no model."""
        return self._beside_fit(self._fit_folder / "promoted.parquet", ["feature", "token_id", "token", "score"])

    @cached_property
    def exposure(self) -> pd.DataFrame:
        """By step: the mean learning rate and each domain's share since the row before, as far as they are known."""
        return self._beside_fit(self._fit_folder / "exposure.parquet", [])

    @cached_property
    def training(self) -> pd.DataFrame:
        """The code's error on the sketch while it was learned."""
        return self._beside_fit(self._fit_folder.with_name("code") / "training.parquet", ["step", "sketch_fvu"])

    def mean_and_scale(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The [width] mean in `layout`'s columns, and each component's standard deviation per dimension."""
        index = self.about["steps"].index(step)
        return self._arrays["mean"][index], self._arrays["scale"][index]

    def _table(self, stage: str, name: str, order: list[str]) -> pd.DataFrame:
        read = read_interventions if stage == "intervene" else lambda at, _: pd.read_parquet(at / f"{name}.parquet")
        pieces = [read(piece, name) for piece in self._pieces(stage)]
        return pd.concat(pieces).sort_values(order, kind="stable", ignore_index=True)

    @cached_property
    def events(self) -> pd.DataFrame:
        """What happened to each feature, refined by the effects where there are any."""
        events = self._table("lineage", "events", ["step", "feature"])
        for column in "components", "gained", "lost", "related":
            events[column] = events[column].map(lambda array: tuple(array.tolist()))
        return refine_events(events, self.effects, self.timeline, self.mask) if self.has("intervene") else events

    @cached_property
    def features(self) -> pd.DataFrame:
        """Which are duplicates, and which recur under another seed or threshold."""
        return self._table("lineage", "features", ["feature"])

    @cached_property
    def readable(self) -> xr.DataArray:
        """(step, feature): the share of its code that the checkpoint gives, beyond what token identity does."""
        values = load_file(self._folder("lineage") / "arrays.safetensors")["readable"]
        return xr.DataArray(values, coords=[self.mask["step"], self.mask["feature"]], name="readable")

    def _by_task(self, name: str) -> pd.DataFrame:
        return self._table("intervene", name, ["task", "step"])

    @cached_property
    def effects(self) -> pd.DataFrame:
        return add_verdicts(self._by_task("effects"))

    @cached_property
    def feature_effects(self) -> pd.DataFrame:
        """Features taken out of all their components at once."""
        return add_verdicts(self._by_task("feature_effects"))

    @cached_property
    def domain_effects(self) -> pd.DataFrame:
        """All of a domain's features taken out at once, for each task on that domain."""
        return add_verdicts(self._by_task("domain_effects"))

    @cached_property
    def coverage(self) -> pd.DataFrame:
        return self._by_task("coverage")

    @cached_property
    def losses(self) -> pd.DataFrame:
        """Each task's loss at each step, with nothing ablated and with the reconstruction spliced in."""
        return self._by_task("losses")

    @cached_property
    def audit(self) -> pd.DataFrame:
        """How often the screen's `idle` is wrong."""
        return audit_screen(self.effects)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """When each feature became present, and when used."""
        return feature_timeline(self.mask, self.effects, self.feature_effects)

    @cached_property
    def onsets(self) -> pd.DataFrame:
        return component_onsets(self.coverage)

    def relative_effects(self, task: str, steps: Sequence[int] | None = None) -> xr.DataArray:
        """(step, component, feature): each step's share of an edge's |effect|, and NaN where it has none."""
        rows = self.effects[self.effects["task"] == task]
        _check_known("task", [task], self.losses["task"].unique().tolist())
        steps = self.about["steps"] if steps is None else list(steps)
        _check_known("step", steps, self.about["steps"])
        effects = rows.set_index(list(_EDGE))["effect"].to_xarray().reindex_like(self.mask).fillna(0)
        return relative_indirect_effect(effects.sel(step=steps), rows["floor"].max())


def read_directions(path: Path, component: str, masked: bool = True, residual: bool = True) -> np.ndarray:
    with safe_open(path, "np") as file:
        stored = set(file.keys())
        if masked and f"{component}/held" in stored:
            held, rows = (file.get_tensor(f"{component}/{name}") for name in ("held", "masked_rows"))
            decoders = np.zeros((len(held), rows.shape[1]), rows.dtype)
            decoders[held] = rows
        else:
            decoders = file.get_tensor(f"{component}/{'masked' if masked else 'unmasked'}")
        return (
            decoders @ file.get_tensor(f"{component}/basis")
            if residual and f"{component}/basis" in stored
            else decoders
        )


def _check_known(what: str, given: Sequence[Any], known: list[Any]) -> None:
    for each in given:
        if each not in known:
            raise InputError(f"there is no {what} {each!r}: the run has {', '.join(map(str, known))}")


def _label(values: np.ndarray, name: str, steps: list[int], components: list[str]) -> xr.DataArray:
    axes = [steps, components, *map(np.arange, values.shape[2:])]
    return xr.DataArray(values, coords=list(zip(_EDGE, axes, strict=False)), name=name)


def open_run(folder: Path | str) -> Run:
    return Run(folder)
