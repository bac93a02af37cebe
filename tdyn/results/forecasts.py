"""Reading a run's forecasts, their outcomes and its backtest."""

from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from tdyn.results.base import RunBase
from tdyn.results.derived.scores import input_gains, score_novelty, score_onsets, score_predictions
from tdyn.results.judgements import Judgement
from tdyn.run_folder import names
from tdyn.run_folder.pieces.forecasts import ONSET_COLUMNS, OWN_PLAN, StoredForecast, load_onsets, stored_forecasts
from tdyn.run_folder.pieces.tables import load_table
from tdyn.run_folder.token_latents import TokenLatents


class ForecastResults(RunBase):
    @cached_property
    def stored_forecasts(self) -> list[StoredForecast]:
        """This lists every forecast that the folder has held, oldest first."""
        return stored_forecasts(self._store)

    @cached_property
    def _latest_forecast(self) -> StoredForecast:
        return max(map(StoredForecast, self._pieces("forecast")), key=lambda stored: stored.about["made"])

    @cached_property
    def forecast(self) -> xr.DataArray:
        """The latest forecast gives the probability that each edge is on, by (step, component, feature).

        Its features are those of `forecast_code`, which are the fit's only if attrs["shares_fit"].
        """
        latest = self._latest_forecast
        shares_fit = (
            self.has("fit") and self.about["steps"][-1] == latest.about["cutoff"] and latest.code.same_as(self.code)
        )
        return latest.probability.assign_attrs(shares_fit=shares_fit)

    @property
    def forecast_without_weights(self) -> xr.DataArray:
        """This is the latest forecast as the history and the exposure alone give it, with no look-ahead."""
        return self._latest_forecast.without_weights

    @property
    def onset_forecast(self) -> pd.DataFrame:
        """A row per plan and role that is yet to form says whether it will by the last step, when and where."""
        onsets = self._latest_forecast.onsets
        return onsets[onsets["by"] == onsets["by"].max()].reset_index(drop=True)

    @property
    def novelty(self) -> xr.DataArray:
        """The latest forecast expects this rise in held-out FVU under its code, by (step, component)."""
        return self._latest_forecast.novelty

    @property
    def forecast_plans(self) -> xr.Dataset:
        """This holds `probability` and `novelty` under each `plan`, of which `default` is the exposure's own."""
        return self._latest_forecast.plans

    @property
    def plan_comparison(self) -> pd.DataFrame:
        """A row per plan and step gives the edges expected to be on and to switch, and the mean novelty."""
        return self._latest_forecast.comparison

    @property
    def forecast_strength(self) -> xr.DataArray:
        """This is the strength at the latest forecast's cutoff, by (component, feature)."""
        return self._latest_forecast.strength

    @property
    def forecast_code(self) -> TokenLatents:
        """This is the code that was fitted at the latest forecast's cutoff, beside its tokens."""
        return self._latest_forecast.code

    @property
    def _outcome_pieces(self) -> list[Path]:
        return [self.folder / name for name in self._records(names.OUTCOMES)]

    @cached_property
    def _judged_outcomes(self) -> list[Judgement]:
        def judge(name: str) -> dict[str, pd.DataFrame]:
            keys, rows = ["cutoff", "forecast", "step"], load_table(self.folder / name, "predictions")
            return {"scores": _stack({key: score_predictions(group) for key, group in rows.groupby(keys)}, keys)}

        records = self._records(names.OUTCOMES)
        return [Judgement.of(self._store, name, record["id"], partial(judge, name)) for name, record in records.items()]

    @cached_property
    def _judged_backtest(self) -> Judgement:
        def judge() -> dict[str, pd.DataFrame]:
            return {
                "scores": score_predictions(self.predictions),
                "case_scores": _stack(
                    {(name,): score_predictions(rows) for name, rows in self.cases.items()}, ["case"]
                ),
                "input_gains": input_gains(self.predictions, self._backtested("random_walk")),
                "novelty_scores": score_novelty(self.backtest_novelty),
            }

        basis = self._finished("backtest"), self._store.manifest().backtest_start
        return Judgement.of(self._store, "backtest", basis, judge)

    def judgements(self) -> list[Judgement]:
        return self._judged_outcomes + ([self._judged_backtest] if self.has("backtest") else [])

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """This sets stored forecasts beside what came of them, and is empty until one of their steps has been read."""
        return _join(self._outcome_pieces, "predictions")

    @cached_property
    def outcome_novelty(self) -> pd.DataFrame:
        """This sets each stored forecast's `expected` novelty beside the measured `rise`, by component."""
        return _join(self._outcome_pieces, "novelty")

    @cached_property
    def outcome_scores(self) -> pd.DataFrame:
        """This scores `outcomes`, with a row per stored forecast, step and model."""
        keys = ["cutoff", "forecast", "step"]
        tables = [judged["scores"] for judged in self._judged_outcomes] or [_stack({}, keys)]
        return pd.concat(tables).sort_values(keys, kind="stable", ignore_index=True)

    @cached_property
    def onset_outcomes(self) -> pd.DataFrame:
        """This sets stored onset forecasts beside whether each role `formed`, its `onset` and its `component`."""
        return _join_onsets(self._outcome_pieces)

    @cached_property
    def backtest_onsets(self) -> pd.DataFrame:
        """This is like `onset_outcomes`, for each cutoff's forecast up to the last checkpoint."""
        table = _join_onsets(self._pieces("backtest"))
        return table[table["cutoff"] >= self._store.manifest().backtest_start].reset_index(drop=True)

    @property
    def onset_scores(self) -> pd.DataFrame:
        """This scores onsets, with a row for the `backtest` and one for the `stored` forecasts under their own plan."""
        outcomes = self.onset_outcomes
        # Of a forecast's steps, the latest that has arrived says the most.
        own = outcomes[outcomes["plan"] == OWN_PLAN].drop_duplicates(["forecast", "view"], keep="last")
        tables = {"stored": own} | ({"backtest": self.backtest_onsets} if self.has("backtest") else {})
        rows = [{"of": name} | score_onsets(table) for name, table in tables.items() if len(table)]
        return pd.DataFrame(rows, columns=None if rows else ["of"])

    def _backtested(self, name: str) -> pd.DataFrame:
        """Cutoffs before `backtest.start` are kept for reuse, but not counted."""
        table = _join(self._pieces("backtest"), name)
        return table[table["cutoff"] >= self._store.manifest().backtest_start].reset_index(drop=True)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row per cutoff, horizon and scored edge gives each model's forecast in the backtest, and the outcome."""
        return self._backtested("predictions")

    @cached_property
    def scores(self) -> pd.DataFrame:
        """This scores `predictions`, with a row per model and horizon."""
        return self._judged_backtest["scores"]

    @cached_property
    def cases(self) -> dict[str, pd.DataFrame]:
        """This holds a table like `predictions` for each harder test that the series allows."""
        flagged = {"mix_change": self.predictions, "early_to_late": _join(self._pieces("backtest"), "predictions")}
        tables = {flag: table[table[flag]] for flag, table in flagged.items()}
        tables |= {name: self._backtested(name) for name in ("other_documents", "random_walk")}
        return {name: table for name, table in tables.items() if len(table)}

    @cached_property
    def case_scores(self) -> pd.DataFrame:
        """This scores `cases`, with a row per case, model and horizon."""
        return self._judged_backtest["case_scores"]

    @cached_property
    def input_gains(self) -> pd.DataFrame:
        """Each input adds this skill to those before it, on the run and on a thresholded random walk."""
        return self._judged_backtest["input_gains"]

    @cached_property
    def backtest_novelty(self) -> pd.DataFrame:
        """A row per cutoff, horizon and component sets the `expected` novelty beside the measured `rise`."""
        return self._backtested("novelty")

    @cached_property
    def novelty_scores(self) -> pd.DataFrame:
        """This gives the skill of `backtest_novelty` over forecasting no rise, with a row per horizon."""
        return self._judged_backtest["novelty_scores"]


def _join(pieces: Iterable[Path], name: str) -> pd.DataFrame:
    """Join the pieces' tables of that name into one."""
    tables = [load_table(piece, name) for piece in pieces]
    if not tables:
        return pd.DataFrame(columns=["forecast", "cutoff", "horizon", "step"])
    return pd.concat(tables).sort_values(["cutoff", "horizon"], kind="stable", ignore_index=True)


def _join_onsets(pieces: Iterable[Path]) -> pd.DataFrame:
    tables = [table for table in map(load_onsets, pieces) if len(table)]
    if not tables:
        return pd.DataFrame(columns=["plan", *ONSET_COLUMNS, "cutoff", "formed", "onset", "component", "forecast"])
    return pd.concat(tables).sort_values(["cutoff", "by"], kind="stable", ignore_index=True)


def _stack(tables: dict[Any, pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=[*keys, "model", "horizon"])
    return pd.concat(tables, names=keys).reset_index(keys).reset_index(drop=True)
