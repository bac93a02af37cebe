"""Reading a run's forecasts, their outcomes and its backtest."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from tdyn.results.base import RunBase
from tdyn.results.scores import input_gains, score_novelty, score_predictions
from tdyn.run_folder import names
from tdyn.run_folder.forecast_files import StoredForecast, stored_forecasts
from tdyn.run_folder.table_files import load_backtest_start, load_table
from tdyn.run_folder.token_latents import TokenLatents


class ForecastResults(RunBase):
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
    def forecast_code(self) -> TokenLatents:
        return self._latest_forecast.code

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """The stored forecasts beside what came of them. It is empty until one of their checkpoints has been read."""
        return _join(self._store.current(names.OUTCOMES), "predictions")

    @cached_property
    def outcome_novelty(self) -> pd.DataFrame:
        return _join(self._store.current(names.OUTCOMES), "novelty")

    @cached_property
    def outcome_scores(self) -> pd.DataFrame:
        """A row per stored forecast, step and model."""
        groups = self.outcomes.groupby(["cutoff", "forecast", "step"])
        return _stack(
            {key: score_predictions(rows.dropna(axis=1)) for key, rows in groups}, ["cutoff", "forecast", "step"]
        )

    def _backtested(self, name: str) -> pd.DataFrame:
        """Cutoffs before `backtest.start` are kept for reuse, but not counted."""
        table = _join(self._pieces("backtest"), name)
        return table[table["cutoff"] >= load_backtest_start(self._store)].reset_index(drop=True)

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
        tables = {flag: table[table[flag]] for flag, table in flagged.items()}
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
    """One table of forecasts from the pieces' own."""
    tables = [load_table(piece, name) for piece in pieces]
    if not tables:
        return pd.DataFrame(columns=["forecast", "cutoff", "horizon", "step"])
    return pd.concat(tables).sort_values(["cutoff", "horizon"], kind="stable", ignore_index=True)


def _stack(tables: dict[Any, pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=[*keys, "model", "horizon"])
    return pd.concat(tables, names=keys).reset_index(keys).reset_index(drop=True)
