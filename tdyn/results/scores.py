"""Scores of forecasts against what happened, with 95% intervals from resampling cutoffs and features."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from crosscoders import InputError
from crosscoders.priors import DYNAMICS
from tdyn.forecast.history import SURE
from tdyn.run_folder.forecast_files import PLAN_PREFIX

_COLUMNS = {"default": "probability"} | {
    name: name
    for name in (
        *("markov", "last_strength", "strength_history", "prior", "mask_history"),
        *(f"prior_{name}" for name in DYNAMICS),
        *("copy_last", "base_rate", "shuffled_plan"),
    )
}
_SKILL_OVER = "markov", "last_strength", "default"
_INPUTS = {
    "mask": ("markov", "base_rate"),
    "older history": ("mask_history", "markov"),
    "strength": ("strength_history", "mask_history"),
    "exposure": ("default", "strength_history"),
}
_CALIBRATION_BINS, _DRAWS, _MOST_THRESHOLDS = 20, 300, 4096


class _Resampled:
    """Rows of predictions. Every statistic is [draw], and draw 0 is the rows as they are."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self._rows, self._outcome = rows, rows["outcome"].to_numpy(bool)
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

    def _sums(self, values: np.ndarray, slots: np.ndarray | None = None, kept: np.ndarray | None = None) -> np.ndarray:
        """[slot, draw], over the kept rows."""
        cells = self._cells if kept is None else self._cells[kept]
        if slots is None:
            return np.bincount(cells, values, len(self._weights))[None] @ self._weights
        shape = slots.max() + 1, len(self._weights)
        return csr_array((values.astype(float), (slots, cells)), shape=shape) @ self._weights

    @cached_property
    def _count(self) -> np.ndarray:
        return self._sums(np.ones(len(self._rows)))[0]

    def _guess(self, model: str) -> np.ndarray:
        """Of a model, or of any column of probabilities."""
        if (column := self.models.get(model, model)) not in self._rows:
            raise InputError(f"there is no model {model!r}: these predictions have {', '.join(self.models)}")
        return self._rows[column].to_numpy(float)

    def brier(self, model: str) -> np.ndarray:
        return self._sums((self._guess(model) - self._outcome) ** 2)[0] / self._count

    def skill(self, model: str, baseline: str) -> np.ndarray:
        return 1 - _ratio(self.brier(model), self.brier(baseline))

    def log_loss(self, model: str) -> np.ndarray:
        guess = self._guess(model)
        return self._sums(-np.log(np.where(self._outcome, guess, 1 - guess).clip(SURE)))[0] / self._count

    def calibration_error(self, model: str) -> np.ndarray:
        guess = self._guess(model)
        shuffled = np.random.default_rng(0).permutation(len(guess))  # or ties would be binned by cutoff
        bins = np.empty(len(guess), int)
        bins[shuffled[np.argsort(guess[shuffled])]] = np.arange(len(guess)) * _CALIBRATION_BINS // len(guess)
        return np.abs(self._sums(guess - self._outcome, bins)).sum(0) / self._count

    def average_precision(self, model: str, was: bool) -> np.ndarray:
        """Of the switches among the edges that were on, or off."""
        kept = self._rows["was"].to_numpy(bool) == was
        doubt, switched = (self._guess(model) * (1 if was else -1))[kept], self._outcome[kept] != was
        thresholds = np.unique(doubt[switched])
        if not len(thresholds):
            return np.full(_DRAWS + 1, np.nan)
        thresholds = thresholds[:: -(-len(thresholds) // _MOST_THRESHOLDS)]
        slots = np.searchsorted(np.union1d(thresholds, doubt[switched].max()), doubt)
        hits, called = (self._sums(each, slots, kept) for each in (switched, np.ones(len(slots))))
        return _ratio((hits * hits.cumsum(0) / called.cumsum(0).clip(1e-9)).sum(0), hits.sum(0))


def _draw(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[item, draw]: how often its label is drawn."""
    kinds, index = np.unique(labels, return_inverse=True)
    counts = rng.multinomial(len(kinds), np.full(len(kinds), 1 / len(kinds)), _DRAWS)
    return np.vstack([np.ones(len(kinds)), counts]).T[index]


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.nan)


def _with_interval(name: str, draws: np.ndarray) -> dict[str, float]:
    """The interval is centred on the value, because resampling biases a calibration error upward."""
    value, drawn = draws[0], draws[1:][np.isfinite(draws[1:])]
    low, middle, high = np.quantile(drawn, [0.025, 0.5, 0.975]) if len(drawn) else [np.nan] * 3
    low = value + low - middle
    return {name: value, f"{name}_low": low if "skill" in name else max(low, 0), f"{name}_high": value + high - middle}


def score_predictions(predictions: pd.DataFrame) -> pd.DataFrame:
    """A row per model and horizon. Skill is 1 − Brier / the baseline's Brier."""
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
            intervals = {key: x for name, draws in scores.items() for key, x in _with_interval(name, draws).items()}
            rows.append({"model": model, "horizon": horizon, **intervals, **counts})
    return pd.DataFrame(rows, columns=None if rows else ["model", "horizon"])


def brier_skill(predictions: pd.DataFrame, model: str, baseline: str) -> dict[str, float]:
    """`skill`, `skill_low` and `skill_high` of one model over another, on all the rows."""
    return _with_interval("skill", _Resampled(predictions).skill(model, baseline))


def input_gains(predictions: pd.DataFrame, walk: pd.DataFrame) -> pd.DataFrame:
    """What each input adds to those before it, on the run and on a thresholded random walk."""
    rows = []
    for horizon, walked in walk.groupby("horizon"):
        tables = {"skill": predictions[predictions["horizon"] == horizon], "walk_skill": walked}
        drawn = {name: _Resampled(table) for name, table in tables.items()}
        for added, (model, baseline) in _INPUTS.items():
            rows.append({"input": added, "horizon": horizon, "model": model, "baseline": baseline})
            for name, each in drawn.items():
                rows[-1] |= _with_interval(name, each.skill(model, baseline))
    return pd.DataFrame(rows)


def score_novelty(novelty: pd.DataFrame) -> pd.DataFrame:
    """A row per horizon. Skill is over forecasting no rise, in squared error, with cutoffs and components resampled."""
    rows = []
    for horizon, group in novelty.dropna().groupby("horizon"):
        rng = np.random.default_rng(0)
        weights = _draw(group["cutoff"].to_numpy(), rng) * _draw(group["component"].to_numpy(), rng)
        error, rise = (each.to_numpy() ** 2 @ weights for each in (group["expected"] - group["rise"], group["rise"]))
        means = group[["expected", "rise"]].mean().to_dict()
        rows.append({"horizon": horizon, **means, **_with_interval("skill", 1 - _ratio(error, rise))})
    return pd.DataFrame(rows)
