"""The backtest stage: roll the cutoff through the series, forecast at each, and only then look."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from crosscoders import InputError
from crosscoders.matching import SAME_FEATURE, code_correlation
from crosscoders.sketch import spread_evenly
from crosscoders.survey import Survey
from crosscoders.team import Team
from tdyn.cutoff import Cutoff, Study, look_back
from tdyn.digest import digest
from tdyn.exposure import Exposure
from tdyn.extract import extract
from tdyn.fit import fit_inputs
from tdyn.forecast.controls import on_half, random_walk
from tdyn.forecast.history import Plan
from tdyn.forecast.models import Forecaster
from tdyn.forecast.pace import changes_mix
from tdyn.outcomes import Ledger, observe
from tdyn.results import Run
from tdyn.store import write_json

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


def backtest_series(study: Study, cutoffs: Sequence[int], team: Team) -> None:
    source, store = study.source, study.store
    inputs = fit_inputs(source, study.config, study.schedule, store) | study.inputs
    inputs["horizons"] = digest(sorted({1, *study.config.backtest.horizons}))
    pieces = {index: f"backtest/cutoff-{source.steps[index]}" for index in cutoffs}
    missing = [index for index, piece in pieces.items() if not store.reuse(piece, inputs)]
    surveys, run = extract(source, store, len(source.steps)), Run(store.folder)
    for index in source.workspace.progress(team.share(missing), "Backtesting"):
        with store.writing(pieces[index], inputs) as folder:
            for name, table in _predict_and_observe(study, surveys, index, run.code.values).items():
                table.to_parquet(folder / f"{name}.parquet")
    team.wait()
    if team.leads:
        write_json(store.folder / "backtest" / "backtest.json", {"start": study.config.backtest.start or 0})


def _predict_and_observe(
    study: Study, surveys: Sequence[Survey], index: int, full_code: csr_array
) -> dict[str, pd.DataFrame]:
    steps, seed, last = study.source.steps, study.config.seed, len(surveys) - 1 - index
    to_the_end = {last} if index == early_cutoff(steps) else set()
    horizons = sorted({1} | {horizon for horizon in study.config.backtest.horizons if horizon <= last} | to_the_end)
    cutoff, exposure = look_back(study, surveys[: index + 1], horizons[-1]), study.schedule.as_of(index + 1)
    forecaster, history = cutoff.forecaster, cutoff.history
    plans = {horizon: cutoff.plan(exposure, steps[index + horizon], horizon) for horizon in horizons}
    forecasts = {
        horizon: _side_by_side(forecaster, plan)
        | forecaster.priors(plan)
        | {"shuffled_plan": forecaster.default(_shuffled(cutoff, exposure, steps, index, horizon, seed))}
        for horizon, plan in plans.items()
    }
    novelty = {horizon: forecaster.novelty(plan) for horizon, plan in plans.items()}
    assert cutoff.half_gap is not None
    half = forecaster.of(on_half(history, cutoff.half_gap))
    from_half = {"probability": half.default(plans[1]), "prior": half.prior(plans[1]), **half.baselines(plans[1])}
    walk, walked_to = random_walk(history, 1, [seed, index])
    from_walk = _side_by_side(forecaster.of(walk), plans[1])

    # The forecasts are made. Only from here on is anything later read.
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for horizon, plan in plans.items():
        outcome = observe(cutoff.gauge, index + horizon, surveys[index + horizon], cutoff.threshold)
        ledger = Ledger(
            steps[index], horizon, steps[index + horizon], history.layout.names, history.scored, cutoff.threshold
        )
        noise = {"change_noise": (outcome.half_gap - cutoff.half_gap[-1]) * cutoff.threshold}
        rows = ledger.edges(history.strength[-1], outcome.strength, forecasts[horizon] | noise)
        flags = {"mix_change": changes_mix(history, plan), "early_to_late": horizon in to_the_end}
        tables["predictions"].append(rows.assign(learned=forecaster.learned(plan), pilots=len(cutoff.pilots), **flags))
        tables["novelty"].append(ledger.novelty(novelty[horizon], outcome.fvu - history.fvu[-1]))
        if horizon == 1:
            other_half = outcome.strength - outcome.half_gap
            tables["other_documents"].append(ledger.edges(half.history.strength[-1], other_half, from_half))
            tables["random_walk"].append(ledger.edges(walk.strength[-1], walked_to, from_walk))
    joined = {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()}
    correlation = code_correlation(cutoff.gauge.code.values, full_code)
    match = pd.Series(correlation.argmax(1), dtype="Int64").where(correlation.max(1) > SAME_FEATURE)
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
