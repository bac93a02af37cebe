"""The backtest stage: the one place that holds both a forecast and its outcome."""

from dataclasses import replace

import numpy as np
import pandas as pd

from crosscoders import InputError
from crosscoders.fitting import measure_strengths
from crosscoders.folds import EXCLUDED
from crosscoders.matching import SAME_FEATURE, code_correlation
from crosscoders.sketch import spread_evenly
from tdyn.config import Config
from tdyn.cutoff import look_back
from tdyn.exposure import Exposure
from tdyn.extract import extract
from tdyn.fit import fit_inputs
from tdyn.forecast import MODELS, can_learn
from tdyn.results import Run
from tdyn.sources import Activations
from tdyn.store import Store

LEAST_CHECKPOINTS = 3


def backtest_series(source: Activations, config: Config, exposure: Exposure, store: Store, few: int | None) -> None:
    """Take every cutoff, or a `few` spread over the later half of them."""
    if len(source.steps) < LEAST_CHECKPOINTS:
        raise InputError(f"a backtest needs {LEAST_CHECKPOINTS} checkpoints, and there are {len(source.steps)}")
    cutoffs = list(range(1, len(source.steps) - 1))
    if few is not None:
        later = cutoffs[-max(few, len(cutoffs) // 2) :]
        cutoffs = [later[index] for index in spread_evenly(len(later), few)]
    inputs = fit_inputs(source, config, exposure) | store.fit_identity()
    pieces = {index: f"backtest/cutoff-{source.steps[index]}" for index in cutoffs}
    for index in source.workspace.progress([i for i in cutoffs if not store.reuse(pieces[i], inputs)], "Backtesting"):
        with store.writing(pieces[index], inputs) as folder:
            _predict_and_observe(source, config, exposure, store, index).to_parquet(folder / "predictions.parquet")


def _predict_and_observe(
    source: Activations, config: Config, exposure: Exposure, store: Store, index: int
) -> pd.DataFrame:
    cutoff = look_back(source, config, exposure, store, index + 1, horizon=1)
    history, plan = cutoff.history, cutoff.plan(exposure, source.steps[index + 1], horizon=1)
    forecasts = {column: model(history, plan) for column, model in MODELS.items()}

    # The forecasts are made. Only from here on is anything later opened.
    survey = extract(source, store, index + 2)[-1]
    code = replace(cutoff.code, folds=cutoff.code.folds.masked_fill(survey.sinks, EXCLUDED))
    later = measure_strengths(source, {index + 1: survey}, code, source.workspace).value[0].numpy()
    correlation = code_correlation(code.values, Run(store.folder).code.values)
    match = pd.Series(correlation.argmax(1), dtype="Int64").where(correlation.max(1) > SAME_FEATURE)

    component, feature = np.nonzero(np.broadcast_to(history.scored, later.shape))
    by_edge = {
        "strength": history.strength[-1] * cutoff.threshold,
        "was": history.strength[-1] >= 1,
        "outcome": later / cutoff.threshold >= 1,
    }
    return pd.DataFrame(
        {
            "cutoff": source.steps[index],
            "horizon": 1,
            "step": source.steps[index + 1],
            "component": np.array(source.layout.names)[component],
            "feature": feature,
            **{column: values[component, feature] for column, values in (by_edge | forecasts).items()},
            "learned": can_learn(history, plan),
            "match": match.array[feature],
        }
    )
