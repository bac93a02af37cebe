"""The backtest stage: roll the cutoff through the series, forecast at each, and only then look."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from crosscoders import InputError
from crosscoders.data import ActivationStats
from crosscoders.dictionary import match_features
from crosscoders.tensors import spread_evenly
from tdyn.forecast.controls import on_half, random_walk
from tdyn.forecast.forecaster import Forecaster
from tdyn.forecast.history import Plan
from tdyn.forecast.volatility import changes_mix
from tdyn.inputs.exposure.table import Exposure
from tdyn.run_folder.code_files import StoredCode
from tdyn.run_folder.table_files import save_backtest_start, save_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.look_back import Cutoff, look_back
from tdyn.stages.cutoff.outcomes import PredictionTable, observe
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.extract import extract_series

LEAST_CHECKPOINTS = 3


def choose_cutoffs(steps: list[int], start: int | None, few: int | None) -> list[int]:
    """Indices: every cutoff from the step `start` on and the early one, or a `few` spread over the later half."""
    if len(steps) < LEAST_CHECKPOINTS:
        raise InputError(f"a backtest needs {LEAST_CHECKPOINTS} checkpoints, and there are {len(steps)}")
    cutoffs = [index for index in range(1, len(steps) - 1) if steps[index] >= (start or 0)]
    if not cutoffs:
        raise InputError(f"backtest.start is {start}, after the last cutoff that has an outcome ({steps[-2]})")
    if few is None:
        return sorted({early_cutoff(steps), *cutoffs})
    later = cutoffs[-max(few, len(cutoffs) // 2) :]
    return [later[index] for index in spread_evenly(len(later), few)]


def early_cutoff(steps: list[int]) -> int:
    """The last checkpoint in the first third of the steps, or else the second."""
    return max(sum(3 * (step - steps[0]) <= steps[-1] - steps[0] for step in steps) - 1, 1)


def backtest_series(context: StageContext, pilots: Sequence[Pilot], cutoffs: Sequence[int]) -> None:
    store, group = context.store, context.group
    pieces = fingerprints.backtest(context, pilots, cutoffs)
    store.mark_current(*pieces.values())
    missing = [index for index, piece in pieces.items() if not store.holds(piece)]
    series_stats, full_code = extract_series(context), StoredCode(store)
    for index in context.source.workspace.progress(group.share(missing), "Backtesting"):
        with store.writing(pieces[index]) as folder:
            save_tables(folder, _predict_and_observe(context, pilots, series_stats, index, full_code.latents.values))
    group.wait()
    if group.is_leader:
        save_backtest_start(store, context.config.backtest.start or 0)


def _predict_and_observe(
    context: StageContext,
    pilots: Sequence[Pilot],
    series_stats: Sequence[ActivationStats],
    index: int,
    full_code: csr_array,
) -> dict[str, pd.DataFrame]:
    steps, seed, last = context.source.steps, context.config.seed, len(series_stats) - 1 - index
    to_the_end = {last} if index == early_cutoff(steps) else set()
    horizons = sorted({1} | {horizon for horizon in context.config.backtest.horizons if horizon <= last} | to_the_end)
    cutoff, exposure = (
        look_back(context, pilots, series_stats[: index + 1], horizons[-1]),
        context.schedule.as_of(index + 1),
    )
    forecaster, history = cutoff.forecaster, cutoff.history
    plans = {horizon: cutoff.plan(exposure, steps[index + horizon], horizon) for horizon in horizons}
    forecasts = {
        horizon: _side_by_side(forecaster, plan)
        | forecaster.priors(plan)
        | {"shuffled_plan": forecaster.default(_shuffled(cutoff, exposure, steps, index, horizon, seed))}
        for horizon, plan in plans.items()
    }
    novelty = {horizon: forecaster.novelty(plan) for horizon, plan in plans.items()}
    assert cutoff.split_half_deviation is not None
    half = forecaster.of(on_half(history, cutoff.split_half_deviation))
    from_half = {"probability": half.default(plans[1]), "prior": half.prior(plans[1]), **half.baselines(plans[1])}
    walk, walked_to = random_walk(history, 1, [seed, index])
    from_walk = _side_by_side(forecaster.of(walk), plans[1])

    # The forecasts are made. Only from here on is anything later read.
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for horizon, plan in plans.items():
        outcome = observe(cutoff.meter, index + horizon, series_stats[index + horizon], cutoff.threshold)
        prediction_table = PredictionTable(
            steps[index], horizon, steps[index + horizon], history.layout.names, history.scored, cutoff.threshold
        )
        noise = {"change_noise": (outcome.split_half_deviation - cutoff.split_half_deviation[-1]) * cutoff.threshold}
        rows = prediction_table.edges(history.strength[-1], outcome.strength, forecasts[horizon] | noise)
        flags = {"mix_change": changes_mix(history, plan), "early_to_late": horizon in to_the_end}
        tables["predictions"].append(rows.assign(learned=forecaster.learned(plan), pilots=len(cutoff.pilots), **flags))
        tables["novelty"].append(prediction_table.novelty(novelty[horizon], outcome.fvu - history.fvu[-1]))
        if horizon == 1:
            other_half = outcome.strength - outcome.split_half_deviation
            tables["other_documents"].append(prediction_table.edges(half.history.strength[-1], other_half, from_half))
            tables["random_walk"].append(prediction_table.edges(walk.strength[-1], walked_to, from_walk))
    joined = {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()}
    matched = match_features(cutoff.meter.code.values, full_code).feature
    match = pd.Series(matched, dtype="Int64").where(matched >= 0)
    for name in "predictions", "other_documents":
        joined[name]["match"] = match.array[joined[name]["feature"].to_numpy()]
    return joined


def _side_by_side(forecaster: Forecaster, plan: Plan) -> dict[str, np.ndarray]:
    learned = {"probability": forecaster.default(plan), "strength_history": forecaster.strength_history(plan)}
    return learned | forecaster.baselines(plan)


def _shuffled(cutoff: Cutoff, exposure: Exposure, steps: list[int], index: int, horizon: int, seed: int) -> Plan:
    """The training of another stretch of the series, as if it followed the cutoff."""
    others = [each for each in range(len(steps) - horizon) if each != index]
    other = int(np.random.default_rng([seed, index, horizon]).choice(others))
    now, start, end = (cutoff.plan(exposure, steps[each], horizon) for each in (index, other, other + horizon))
    by_domain = now.clock_by_domain + (end.clock_by_domain - start.clock_by_domain)
    return Plan(horizon, now.clock + (end.clock - start.clock), by_domain)
