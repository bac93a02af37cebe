"""Scores of forecasts against what happened, with 95% intervals from resampling cutoffs and features."""

from functools import cached_property
from math import ceil

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer, Shaped
from scipy.sparse import csr_array

from crosscoders import InputError
from crosscoders.priors import DYNAMICS
from tdyn.forecast.history import SURE
from tdyn.run_folder.pieces.forecasts import NO_WEIGHTS, PLAN_PREFIX

_COLUMNS = {"default": "probability"} | {
    name: name
    for name in (
        *(NO_WEIGHTS, "markov", "last_strength", "strength_history", "prior", "mask_history"),
        *(f"prior_{name}" for name in DYNAMICS),
        *("copy_last", "base_rate", "shuffled_plan"),
    )
}
"""This gives each model's column in a table of predictions, in the order in which the scores list them."""
_SKILL_OVER = "markov", "last_strength", "default"
_INPUTS = {
    "mask": ("markov", "base_rate"),
    "older history": ("mask_history", "markov"),
    "strength": ("strength_history", "mask_history"),
    "exposure": (NO_WEIGHTS, "strength_history"),
    "weights": ("default", NO_WEIGHTS),
}
"""For each input, this names the model that has it and the baseline that lacks it."""
_CALIBRATION_BINS = 20
"""The bins are of equal count. More would show finer errors, and add more noise to their sum."""
_DRAWS = 300
"""More resamplings would steady the intervals' ends, at a cost in time and memory that grows with them."""
_MOST_THRESHOLDS = 4096
"""Average precision is exact up to this many distinct forecasts of switches, and beyond it bins them to save memory."""


class _Resampled:
    """Rows of predictions, whose statistics have a value for each draw. Draw 0 is the rows as they are.

    A cell is the rows of one feature at one cutoff, which are always drawn together.
    """

    def __init__(self, rows: pd.DataFrame) -> None:
        self._rows = rows
        self._outcome = rows["outcome"].to_numpy(bool)
        self.models = {model: column for model, column in _COLUMNS.items() if column in rows}
        self.models |= {column: column for column in rows if column.startswith(PLAN_PREFIX)}
        self._cells = rows.groupby(["cutoff", "feature"]).ngroup().to_numpy()
        first = np.unique(self._cells, return_index=True)[1]
        # Cutoffs number their features apart. Those that match one feature of the full fit are drawn together.
        features = -1.0 - np.arange(len(first))
        if "match" in rows:
            match = rows["match"].to_numpy(float, na_value=np.nan)[first]
            features = np.where(np.isnan(match), features, match)
        rng = np.random.default_rng(0)
        self._weights = _draw(rows["cutoff"].to_numpy()[first], rng) * _draw(features, rng)

    def _sums(
        self,
        values: Shaped[np.ndarray, " kept"],
        slots: Integer[np.ndarray, " kept"] | None = None,
        kept: Bool[np.ndarray, " row"] | None = None,
    ) -> Float[np.ndarray, "slot draw"]:
        """Sum the values of the kept rows into their slots. By default all rows are kept, and share one slot."""
        cells = self._cells if kept is None else self._cells[kept]
        if slots is None:
            return np.bincount(cells, values, len(self._weights))[None] @ self._weights
        shape = slots.max() + 1, len(self._weights)
        return csr_array((values.astype(float), (slots, cells)), shape=shape) @ self._weights

    @cached_property
    def _count(self) -> Float[np.ndarray, " draw"]:
        return self._sums(np.ones(len(self._rows)))[0]

    def _forecast(self, model: str) -> Float[np.ndarray, " row"]:
        """The name may also be that of any column of probabilities."""
        if (column := self.models.get(model, model)) not in self._rows:
            raise InputError(f"there is no model {model!r}: these predictions have {', '.join(self.models)}")
        return self._rows[column].to_numpy(float)

    def brier(self, model: str) -> Float[np.ndarray, " draw"]:
        return self._sums((self._forecast(model) - self._outcome) ** 2)[0] / self._count

    def skill(self, model: str, baseline: str) -> Float[np.ndarray, " draw"]:
        return 1 - _ratio(self.brier(model), self.brier(baseline))

    def log_loss(self, model: str) -> Float[np.ndarray, " draw"]:
        forecast = self._forecast(model)
        return self._sums(-np.log(np.where(self._outcome, forecast, 1 - forecast).clip(SURE)))[0] / self._count

    def calibration_error(self, model: str) -> Float[np.ndarray, " draw"]:
        forecast = self._forecast(model)
        shuffled = np.random.default_rng(0).permutation(len(forecast))  # or ties would be binned by cutoff
        bins = np.empty(len(forecast), int)
        bins[shuffled[np.argsort(forecast[shuffled])]] = np.arange(len(forecast)) * _CALIBRATION_BINS // len(forecast)
        return np.abs(self._sums(forecast - self._outcome, bins)).sum(0) / self._count

    def average_precision(self, model: str, was: bool) -> Float[np.ndarray, " draw"]:
        """Score how well the model ranks the switches among the edges that were on, or among those that were off."""
        kept = self._rows["was"].to_numpy(bool) == was
        doubt = (self._forecast(model) * (1 if was else -1))[kept]  # the lower, the likelier a switch
        switched = self._outcome[kept] != was
        thresholds = np.unique(doubt[switched])
        if not len(thresholds):
            return np.full(_DRAWS + 1, np.nan)
        thresholds = thresholds[:: ceil(len(thresholds) / _MOST_THRESHOLDS)]
        slots = np.searchsorted(np.union1d(thresholds, doubt[switched].max()), doubt)
        hits = self._sums(switched, slots, kept)
        called = self._sums(np.ones(len(slots)), slots, kept)
        return _ratio((hits * hits.cumsum(0) / called.cumsum(0).clip(1e-9)).sum(0), hits.sum(0))


def _draw(labels: Shaped[np.ndarray, " item"], rng: np.random.Generator) -> Float[np.ndarray, "item draw"]:
    """Resample the distinct labels with replacement, and count how often each item's label is drawn."""
    kinds, index = np.unique(labels, return_inverse=True)
    counts = rng.multinomial(len(kinds), np.full(len(kinds), 1 / len(kinds)), _DRAWS)
    return np.vstack([np.ones(len(kinds)), counts]).T[index]


def _ratio(above: Float[np.ndarray, " draw"], below: Float[np.ndarray, " draw"]) -> Float[np.ndarray, " draw"]:
    return above / np.where(below > 0, below, np.nan)


def _with_interval(name: str, draws: Float[np.ndarray, " draw"]) -> dict[str, float]:
    """The interval is centred on the value, because resampling biases a calibration error upward."""
    value = draws[0]
    drawn = draws[1:][np.isfinite(draws[1:])]
    low, middle, high = np.quantile(drawn, [0.025, 0.5, 0.975]) if len(drawn) else [np.nan] * 3
    low = value + low - middle
    return {name: value, f"{name}_low": low if "skill" in name else max(low, 0), f"{name}_high": value + high - middle}


def score_predictions(predictions: pd.DataFrame) -> pd.DataFrame:
    """Score a table like `Run.predictions`, with a row per model and horizon.

    The scores are the Brier score, its skill (1 − Brier / the baseline's Brier), log loss, calibration error, and the
    average precision of switches on and off. Each has the ends of its 95% interval beside it, as `_low` and `_high`.
    """
    rows = []
    for horizon, group in predictions.groupby("horizon"):
        drawn = _Resampled(group)
        briers = {model: drawn.brier(model) for model in drawn.models}
        counts = {"cutoffs": group["cutoff"].nunique(), "edges": len(group)}
        counts["switches"] = int((group["was"] != group["outcome"]).sum())
        for model, brier in briers.items():
            scores = {
                "brier": brier,
                **{f"skill_over_{name}": 1 - _ratio(brier, briers[name]) for name in _SKILL_OVER if name in briers},
                "log_loss": drawn.log_loss(model),
                "calibration_error": drawn.calibration_error(model),
                "average_precision_on": drawn.average_precision(model, was=False),
                "average_precision_off": drawn.average_precision(model, was=True),
            }
            row = {"model": model, "horizon": horizon}
            for name, draws in scores.items():
                row |= _with_interval(name, draws)
            rows.append(row | counts)
    return pd.DataFrame(rows, columns=None if rows else ["model", "horizon"])


def brier_skill(predictions: pd.DataFrame, model: str, baseline: str) -> dict[str, float]:
    """Give `skill` = 1 − the model's Brier / the baseline's on all the rows, with `skill_low` and `skill_high`."""
    return _with_interval("skill", _Resampled(predictions).skill(model, baseline))


def input_gains(predictions: pd.DataFrame, walk: pd.DataFrame) -> pd.DataFrame:
    """Give the skill that each input adds to those before it, on the run and on a thresholded random walk."""
    rows = []
    for horizon, walked in walk.groupby("horizon"):
        tables = {"skill": predictions[predictions["horizon"] == horizon], "walk_skill": walked}
        drawn = {name: _Resampled(table) for name, table in tables.items()}
        for added, (model, baseline) in _INPUTS.items():
            if NO_WEIGHTS not in predictions:  # before 0.5.0, the default model had none
                if baseline == NO_WEIGHTS:
                    continue
                model = "default" if model == NO_WEIGHTS else model
            rows.append({"input": added, "horizon": horizon, "model": model, "baseline": baseline})
            for name, resampled in drawn.items():
                rows[-1] |= _with_interval(name, resampled.skill(model, baseline))
    return pd.DataFrame(rows)


def score_novelty(novelty: pd.DataFrame) -> pd.DataFrame:
    """Give each horizon's skill in squared error over forecasting no rise, with cutoffs and components resampled."""
    rows = []
    for horizon, group in novelty.dropna().groupby("horizon"):
        rng = np.random.default_rng(0)
        weights = _draw(group["cutoff"].to_numpy(), rng) * _draw(group["component"].to_numpy(), rng)
        error = (group["expected"] - group["rise"]).to_numpy() ** 2 @ weights
        error_of_no_rise = group["rise"].to_numpy() ** 2 @ weights
        means = group[["expected", "rise"]].mean().to_dict()
        rows.append({"horizon": horizon, **means, **_with_interval("skill", 1 - _ratio(error, error_of_no_rise))})
    return pd.DataFrame(rows)


def score_onsets(onsets: pd.DataFrame) -> dict[str, float]:
    """Score a table like `Run.backtest_onsets`. A forecast raises the alarm if its probability is over a half.

    `median_error`, in steps, is over the onsets that came and were dated. `covered` and `named` are the shares of all
    that came whose step lay in the interval, and whose component was among those named.
    """
    formed = onsets["formed"].to_numpy(bool)
    came, alarm = onsets[formed], onsets["probability"].to_numpy(float) > 0.5
    named = [
        component in components for component, components in zip(came["component"], came["components"], strict=True)
    ]
    return {
        "forecasts": len(onsets),
        "onsets": len(came),
        "foreseen": int((alarm & formed).sum()),
        "false_alarms": int((alarm & ~formed).sum()),
        "brier": float(((onsets["probability"] - formed) ** 2).mean()),
        "median_error": float((came["step"] - came["onset"]).dropna().abs().median()),
        "covered": float(came["onset"].between(came["low"], came["high"]).mean()),
        "named": float(pd.Series(named, dtype=float).mean()),
    }
