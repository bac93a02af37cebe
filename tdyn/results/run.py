"""Reading a run folder. Nothing here needs the checkpoints or the probe."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from crosscoders import InputError, Layout
from crosscoders.presence import to_mask
from crosscoders.strength import total_fvu
from tdyn.causal.significance import add_verdicts
from tdyn.results.effects import audit_screen, component_onsets, feature_timeline, relative_indirect_effect
from tdyn.results.forecasts import ForecastResults
from tdyn.results.refinement import refine_events
from tdyn.run_folder.table_files import load_readable, load_table

_EDGE = ("step", "component", "feature")


class Run(ForecastResults):
    """The results in a run folder. Asking for one that is not there names the stage that makes it."""

    @property
    def layout(self) -> Layout:
        return self._fit.layout

    def _labelled(self, name: str) -> xr.DataArray:
        return _label(self._fit.arrays[name], name, self.about["steps"], self.layout.names)

    @property
    def presence(self) -> xr.DataArray:
        return self._labelled("presence")

    @cached_property
    def mask(self) -> xr.DataArray:
        return to_mask(self.presence)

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
        return total_fvu(self._fit.arrays["error"], self._fit.arrays["variance"])

    @property
    def fvu_masked(self) -> float:
        return total_fvu(self._fit.arrays["masked_error"], self._fit.arrays["variance"])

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
        """Features whose edges the data cannot settle."""
        rows = [(each["kind"], tuple(each["features"])) for each in self.about["unidentified"]]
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
        return self.code.latents.firing_rate

    @property
    def domain_shares(self) -> pd.DataFrame:
        """[feature, domain]: each domain's share of the feature's firing rates."""
        return self.code.domain_shares

    def contexts(self, feature: int, count: int = 20, window: int = 12) -> pd.DataFrame:
        """The feature's strongest tokens, with the text before and after each."""
        return self.code.contexts(feature, count, window)

    def directions(self, step: int, component: str, *, masked: bool = True, residual: bool = True) -> np.ndarray:
        """v, as [feature, width]. Masked, it is solved on the mask, and an absent feature's row is zero.

        It is in the residual stream's coordinates where there is a model, unless `residual` is off.
        """
        _check_known("step", [step], self.about["steps"])
        _check_known("component", [component], self.layout.names)
        return self._fit.directions(int(step), component, masked=masked, residual=residual)

    @cached_property
    def promoted(self) -> pd.DataFrame:
        """The tokens that each feature held at the last checkpoint promotes there. Empty where there is no model."""
        return self._fit.promoted

    @cached_property
    def exposure(self) -> pd.DataFrame:
        """By step: the mean learning rate and each domain's share since the row before, as far as they are known."""
        return self._fit.exposure

    @cached_property
    def training(self) -> pd.DataFrame:
        """The code's error on the sketch while it was learned."""
        return self._fit.code.training

    def mean_and_scale(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The [width] mean in `layout`'s columns, and each component's standard deviation per dimension."""
        return self._fit.mean_and_scale(step)

    def _table(self, stage: str, name: str, order: list[str]) -> pd.DataFrame:
        pieces = [load_table(piece, name) for piece in self._pieces(stage)]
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
        values = load_readable(self._pieces("lineage")[0])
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


def _check_known(what: str, given: Sequence[Any], known: list[Any]) -> None:
    for each in given:
        if each not in known:
            raise InputError(f"there is no {what} {each!r}: the run has {', '.join(map(str, known))}")


def _label(values: np.ndarray, name: str, steps: list[int], components: list[str]) -> xr.DataArray:
    axes = [steps, components, *map(np.arange, values.shape[2:])]
    return xr.DataArray(values, coords=list(zip(_EDGE, axes, strict=False)), name=name)


def open_run(folder: Path | str) -> Run:
    return Run(folder)
