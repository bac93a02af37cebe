"""The backtest stage: roll the cutoff through the series, forecast at each, and only then look."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from crosscoders import InputError
from crosscoders.data import ActivationStats
from crosscoders.dictionary import Latents, match_features
from crosscoders.strength import StrengthMeter
from crosscoders.tensors import spread_evenly
from tdyn.forecast.controls import on_half, random_walk
from tdyn.forecast.forecaster import Forecaster
from tdyn.forecast.history import Plan
from tdyn.forecast.look_ahead import LookAhead
from tdyn.forecast.volatility import changes_mix
from tdyn.inputs.exposure.table import Exposure
from tdyn.progress import logger
from tdyn.run_folder import names
from tdyn.run_folder.pieces.code import StoredCode
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.forecasts import NO_WEIGHTS
from tdyn.run_folder.pieces.labels import StoredLabels
from tdyn.run_folder.pieces.tables import save_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.look_back import Cutoff, look_back
from tdyn.stages.cutoff.onsets import with_outcomes
from tdyn.stages.cutoff.outcomes import PredictionTable, observe
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import TrainingPlan
from tdyn.stages.extract import extract_series

LEAST_CHECKPOINTS = 3
"""Two give a cutoff one transition, and the third is its outcome."""


type _ByModel = dict[str, Float[np.ndarray, "component feature"]]


class _Forecast(NamedTuple):
    plan: Plan
    by_model: _ByModel
    novelty: Float[np.ndarray, " component"]


def choose_cutoffs(steps: list[int], start: int | None, few: int | None) -> list[int]:
    """Choose, by index, every cutoff from the step `start` on and the early one, or a `few` from the later half."""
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
    """Find the last checkpoint in the first third of the steps, or else the second."""
    return max(sum(3 * (step - steps[0]) <= steps[-1] - steps[0] for step in steps) - 1, 1)


def backtest_series(context: StageContext, pilots: Sequence[Pilot], cutoffs: Sequence[int]) -> None:
    """Cutoffs that an earlier backtest finished from the same inputs still count."""
    store = context.store
    if StoredFit(store).steps != context.source.steps:
        logger.warning("No cutoff is backtested, because checkpoints of the fit are gone. Stored forecasts are scored.")
        return
    pieces = fingerprints.backtest(context, pilots)
    published = store.published("backtest")
    finished = [piece.name for piece in pieces if piece.name in published and store.holds(piece)]
    missing = [index for index in cutoffs if not store.holds(pieces[index])]
    series_stats, full_code = extract_series(context), StoredCode(store)
    for index in context.source.workspace.progress(context.group.share(missing), "Backtesting"):
        with store.writing(pieces[index]) as folder:
            tables, code = _backtest_cutoff(context, pilots, series_stats, index)
            save_tables(folder, _with_matches(tables, code, full_code.latents, context.source.workspace.device))
    context.publish("backtest", [*finished, *(pieces[index].name for index in cutoffs)])


def _backtest_cutoff(
    context: StageContext, pilots: Sequence[Pilot], series_stats: Sequence[ActivationStats], index: int
) -> tuple[dict[str, pd.DataFrame], Latents]:
    """Give one cutoff's tables, and the code that their features belong to."""
    steps = context.source.steps
    remaining = len(steps) - 1 - index
    to_the_end = {remaining} if index == early_cutoff(steps) else set()
    horizons = sorted({1, *to_the_end, *(ahead for ahead in context.config.backtest.horizons if ahead <= remaining)})
    cutoff = look_back(context, pilots, series_stats[: index + 1], horizons[-1])
    history = cutoff.history
    forecasts = {horizon: _forecast(context, cutoff, index, horizon) for horizon in horizons}
    deviation = cutoff.split_half_deviation
    assert deviation is not None
    half, next_plan = cutoff.forecaster.of(on_half(history, deviation)), forecasts[1].plan
    own = TrainingPlan(context.schedule.as_of(index + 1))
    from_half = _with_and_without_weights(half, next_plan, cutoff.look_ahead(own, steps[index + 1], 1))
    from_half |= {"prior": half.prior(next_plan), **half.baselines(next_plan)}
    onsets = cutoff.onsets.forecast(own, steps[-1])
    walk, walked_to = random_walk(history, 1, [context.config.seed, index])
    from_walk = _side_by_side(cutoff.forecaster.of(walk), next_plan, None)

    # The forecasts are made. Only from here on is anything later read.
    cutoff = replace(cutoff, look_aheads=None)  # their sums are as large as those of the meter that follows
    meter = StrengthMeter(context.source, cutoff.code, context.source.workspace)
    roles = StoredLabels(StoredFit(context.store), context.store.published(names.LABELS)).roles
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    tables["onsets"].append(with_outcomes(onsets, steps[index], roles[index + 1 :].dropna("step")))
    for horizon, (plan, by_model, novelty) in forecasts.items():
        outcome = observe(meter, index + horizon, series_stats[index + horizon], cutoff.threshold)
        table = PredictionTable(
            steps[index], horizon, steps[index + horizon], history.layout.names, history.scored, cutoff.threshold
        )
        noise = {"change_noise": (outcome.split_half_deviation - deviation[-1]) * cutoff.threshold}
        tables["predictions"].append(
            table.edges(history.strength[-1], outcome.strength, by_model | noise).assign(
                learned=cutoff.forecaster.learned(plan),
                pilots=len(cutoff.pilots),
                mix_change=changes_mix(history, plan),
                early_to_late=horizon in to_the_end,
            )
        )
        tables["novelty"].append(table.novelty(novelty, outcome.fvu - history.fvu[-1]))
        if horizon == 1:
            other_half = outcome.strength - outcome.split_half_deviation
            tables["other_documents"].append(table.edges(half.history.strength[-1], other_half, from_half))
            tables["random_walk"].append(table.edges(walk.strength[-1], walked_to, from_walk))
    return {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()}, cutoff.code


def _forecast(context: StageContext, cutoff: Cutoff, index: int, horizon: int) -> _Forecast:
    steps, forecaster = context.source.steps, cutoff.forecaster
    exposure = context.schedule.as_of(index + 1)
    plan = cutoff.plan(exposure, steps[index + horizon], horizon)
    shuffled = _shuffled(cutoff, exposure, steps, index, horizon, context.config.seed)
    by_model = _side_by_side(
        forecaster, plan, cutoff.look_ahead(TrainingPlan(exposure), steps[index + horizon], horizon)
    )
    by_model |= forecaster.priors(plan) | {"shuffled_plan": forecaster.default(shuffled)}
    return _Forecast(plan, by_model, forecaster.novelty(plan))


def _with_matches(
    tables: dict[str, pd.DataFrame], code: Latents, full_code: Latents, device: torch.device
) -> dict[str, pd.DataFrame]:
    """Name each of a cutoff's features by its match in the full fit, so that cutoffs can be resampled together."""
    matched = match_features(code.values, full_code.values, device).feature
    match = pd.Series(matched, dtype="Int64").where(matched >= 0).array
    return tables | {
        name: tables[name].assign(match=match[tables[name]["feature"].to_numpy()])
        for name in ("predictions", "other_documents")
    }


def _with_and_without_weights(forecaster: Forecaster, plan: Plan, look_ahead: LookAhead | None) -> _ByModel:
    without = forecaster.default(plan)
    return {"probability": forecaster.default(plan, look_ahead) if look_ahead else without, NO_WEIGHTS: without}


def _side_by_side(forecaster: Forecaster, plan: Plan, look_ahead: LookAhead | None) -> _ByModel:
    learned = _with_and_without_weights(forecaster, plan, look_ahead)
    return learned | {"strength_history": forecaster.strength_history(plan)} | forecaster.baselines(plan)


def _shuffled(cutoff: Cutoff, exposure: Exposure, steps: list[int], index: int, horizon: int, seed: int) -> Plan:
    """Plan the training of another stretch of the series, as if it followed the cutoff."""
    others = [origin for origin in range(len(steps) - horizon) if origin != index]
    other = int(np.random.default_rng([seed, index, horizon]).choice(others))
    now, start, end = (cutoff.plan(exposure, steps[at], horizon) for at in (index, other, other + horizon))
    by_domain = now.clock_by_domain + (end.clock_by_domain - start.clock_by_domain)
    return Plan(horizon, now.clock + (end.clock - start.clock), by_domain)
