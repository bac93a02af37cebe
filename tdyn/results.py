"""Reading a run folder. Nothing here needs the checkpoints or the probe."""

from collections.abc import Iterable, Sequence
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
from tdyn.code_view import CodeView
from tdyn.domains import domain_shares
from tdyn.migration import read_interventions
from tdyn.refinement import refine_events
from tdyn.scoring import input_gains, score_novelty, score_predictions
from tdyn.store import Store, read_json
from tdyn.stored_forecast import StoredForecast, stored_forecasts
from tdyn.usage import audit_screen, component_onsets, feature_timeline, relative_indirect_effect
from tdyn.verdicts import add_verdicts

STAGES = ("extract", "fit", "lineage", "intervene", "forecast", "backtest")
_EDGE = ("step", "component", "feature")


class MissingResult(AttributeError):
    """The stage that makes this result has not been run on the folder's latest inputs."""


class Run:
    """The results in a run folder. Asking for one that is not there names the stage that makes it."""

    def __init__(self, folder: Path | str) -> None:
        self._store = Store(folder)
        self._store.manifest()
        self.folder = self._store.folder

    def has(self, stage: str) -> bool:
        """Whether the stage has been finished on the folder's latest inputs."""
        pieces = self._store.current(stage)
        if pieces and stage == "intervene":
            return len(pieces) == len(self.about["steps"])
        return bool(pieces)

    def _pieces(self, stage: str) -> list[Path]:
        if not self.has(stage):
            state = "is unfinished, or was made from other inputs" if (self.folder / stage).exists() else "is missing"
            raise MissingResult(f"the {stage} result in {self.folder} {state}: run `tdyn {stage}`")
        return list(self._store.current(stage))

    def _folder(self, stage: str) -> Path:
        return self._pieces(stage)[0]

    @property
    def seconds(self) -> dict[str, float]:
        """What each stage took when it was computed."""
        records = {stage: self._store.current(stage).values() for stage in STAGES}
        return {stage: round(sum(r["seconds"] for r in each), 2) for stage, each in records.items() if each}

    @cached_property
    def _fit_folder(self) -> Path:
        return self._folder("fit")

    @cached_property
    def about(self) -> dict[str, Any]:
        """The fit's steps, components, settings, learned prior, unit of exposure, and count of sinks."""
        return read_json(self._folder("fit") / "fit.json")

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

    @property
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
    def unidentified(self) -> pd.DataFrame:
        """Features whose edges the data cannot settle. Fits from before tdyn 0.3 list none."""
        rows = [(each["kind"], tuple(each["features"])) for each in self.about.get("unidentified", [])]
        return pd.DataFrame(rows, columns=["kind", "features"])

    @cached_property
    def code(self) -> CodeView:
        return CodeView(self._folder("fit"))

    @property
    def codes(self) -> csr_array:
        return self.code.codes

    @property
    def tokens(self) -> pd.DataFrame:
        return self.code.tokens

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
        with safe_open(self._fit_folder / f"step-{int(step)}.safetensors", "np") as file:
            decoders = file.get_tensor(f"{component}/{'masked' if masked else 'unmasked'}")
            if residual and f"{component}/basis" in set(file.keys()):
                return decoders @ file.get_tensor(f"{component}/basis")
        return decoders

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

    @cached_property
    def stored_forecasts(self) -> list[StoredForecast]:
        """Every forecast that the folder has held, oldest first."""
        return stored_forecasts(self._store)

    @cached_property
    def _latest_forecast(self) -> StoredForecast:
        current = self._pieces("forecast")
        return [each for each in self.stored_forecasts if each.folder in current][-1]

    @cached_property
    def forecast(self) -> xr.DataArray:
        """Its features are those of `forecast_code`, which are the fit's only if attrs["shares_fit"]."""
        latest = self._latest_forecast
        shares_fit = (
            self.has("fit") and self.about["steps"][-1] == latest.about["cutoff"] and latest.code.same_as(self.code)
        )
        return latest.probability.assign_attrs(shares_fit=shares_fit)

    @property
    def novelty(self) -> xr.DataArray:
        return self._latest_forecast.novelty

    @property
    def forecast_plans(self) -> xr.Dataset:
        return self._latest_forecast.plans

    @property
    def plan_comparison(self) -> pd.DataFrame:
        return self._latest_forecast.comparison

    @property
    def forecast_strength(self) -> xr.DataArray:
        return self._latest_forecast.strength

    @property
    def forecast_code(self) -> CodeView:
        return self._latest_forecast.code

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """The stored forecasts beside what came of them. It is empty until one of their checkpoints has been read."""
        return _join(self._store.current("outcomes"), "predictions")

    @cached_property
    def outcome_novelty(self) -> pd.DataFrame:
        return _join(self._store.current("outcomes"), "novelty")

    @cached_property
    def outcome_scores(self) -> pd.DataFrame:
        """A row per stored forecast, step and model."""
        groups = self.outcomes.groupby(["cutoff", "forecast", "step"])
        return _stack(
            {key: score_predictions(rows.dropna(axis=1)) for key, rows in groups}, ["cutoff", "forecast", "step"]
        )

    def _backtested(self, name: str) -> pd.DataFrame:
        """Cutoffs before `backtest.start` are kept for reuse, but not counted."""
        table, asked = _join(self._pieces("backtest"), name), self.folder / "backtest" / "backtest.json"
        return table[table["cutoff"] >= (read_json(asked)["start"] if asked.is_file() else 0)].reset_index(drop=True)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        return self._backtested("predictions")

    @cached_property
    def scores(self) -> pd.DataFrame:
        return score_predictions(self.predictions)

    @cached_property
    def cases(self) -> dict[str, pd.DataFrame]:
        """Tables like `predictions`, for each harder test that the series allows."""
        flagged = {"mix_change": self.predictions, "early_to_late": _join(self._pieces("backtest"), "predictions")}
        tables = {flag: table[table[flag]] for flag, table in flagged.items() if flag in table}
        tables |= {name: self._backtested(name) for name in ("other_documents", "random_walk")}
        return {name: table for name, table in tables.items() if len(table)}

    @cached_property
    def case_scores(self) -> pd.DataFrame:
        return _stack({(name,): score_predictions(table) for name, table in self.cases.items()}, ["case"])

    @cached_property
    def input_gains(self) -> pd.DataFrame:
        return input_gains(self.predictions, self._backtested("random_walk"))

    @cached_property
    def backtest_novelty(self) -> pd.DataFrame:
        return self._backtested("novelty")

    @cached_property
    def novelty_scores(self) -> pd.DataFrame:
        return score_novelty(self.backtest_novelty)


def _join(pieces: Iterable[Path], name: str) -> pd.DataFrame:
    """A table of forecasts from each piece that has it. Those of tdyn 0.1 and 0.2 have only `predictions`."""
    tables = [pd.read_parquet(path) for piece in pieces if (path := piece / f"{name}.parquet").is_file()]
    if not tables:
        return pd.DataFrame(columns=["forecast", "cutoff", "horizon", "step"])
    return pd.concat(tables).sort_values(["cutoff", "horizon"], kind="stable", ignore_index=True)


def _stack(tables: dict[Any, pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=[*keys, "model", "horizon"])
    return pd.concat(tables, names=keys).reset_index(keys).reset_index(drop=True)


def _check_known(what: str, given: Sequence[Any], known: list[Any]) -> None:
    for each in given:
        if each not in known:
            raise InputError(f"there is no {what} {each!r}: the run has {', '.join(map(str, known))}")


def _label(values: np.ndarray, name: str, steps: list[int], components: list[str]) -> xr.DataArray:
    axes = [steps, components, *map(np.arange, values.shape[2:])]
    return xr.DataArray(values, coords=list(zip(_EDGE, axes, strict=False)), name=name)


def open_run(folder: Path | str) -> Run:
    return Run(folder)
