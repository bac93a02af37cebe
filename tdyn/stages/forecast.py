"""The forecast stage: store a forecast for good, and score earlier ones whose checkpoints have since arrived."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from crosscoders import InputError
from crosscoders.data import ActivationStats
from tdyn.digest import digest
from tdyn.forecast.history import Plan
from tdyn.inputs.exposure.table import Exposure
from tdyn.model.activations import Activations
from tdyn.progress import logger
from tdyn.run_folder.pieces.extraction import StoredExtraction, save_signature
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.forecasts import NO_WEIGHTS, save_forecast, stored_forecasts
from tdyn.run_folder.token_latents import TokenLatents
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.look_ahead import look_ahead_size
from tdyn.stages.cutoff.look_back import Cutoff, look_back
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import ForecastRequest, make_request
from tdyn.stages.cutoff.stored_outcomes import home_of, score_stored_forecast, unscored_steps
from tdyn.stages.extract import extract_series, extracted_steps


def continued_history(context: StageContext) -> list[int]:
    """List the steps of a fit that the series continues up to the forecast's cutoff, with those it will gain."""
    steps, until = context.source.steps, context.config.forecast.until
    if (until is not None and until < steps[-1]) or not fingerprints.continues_fit(context):
        return []
    fitted = StoredFit(context.store).steps
    return fitted + [step for step in steps if step > fitted[-1]] if fitted[-1] <= steps[-1] else []


def forecast_request(context: StageContext) -> ForecastRequest:
    """Read what the config asks of a forecast, and refuse a plan or a training text that it could not use."""
    asked = [step for stored in stored_forecasts(context.store) for step in stored.about["steps"]]
    request = make_request(context.source, context.config.forecast, context.schedule, asked, continued_history(context))
    _ = context.training_documents
    for name in (name for name, plan in request.plans.items() if plan.intervenes):
        try:
            look_ahead_size(context, request.count)
        except InputError as error:
            raise InputError(f"forecast.plans.{name} intervenes, so it needs a look-ahead, but {error}") from error
    return request


def past_is_gone(context: StageContext) -> bool:
    """Say whether a forecast from `forecast.until` would have to do without checkpoints that have been deleted."""
    steps, until = context.source.steps, context.config.forecast.until
    if until is None or until >= steps[-1] or not fingerprints.continues_fit(context):
        return False
    if gone := [step for step in StoredFit(context.store).steps if step <= until and step not in steps]:
        logger.warning("No new forecast is made from step %d, because checkpoint %d is gone.", until, gone[-1])
    return bool(gone)


def forecast_series(
    context: StageContext, pilots: Sequence[Pilot], request: ForecastRequest | None, outcome_source: Activations
) -> None:
    """With no request, the stored forecasts are only scored."""
    earlier = {stored.name for stored in stored_forecasts(context.store)}
    if request:
        series_stats = extract_series(context, request.count)
        context.on_leader(lambda alone: _forecast(alone, pilots, request, series_stats))
    context.on_leader(lambda alone: _score(replace(alone, source=outcome_source), earlier))


def _forecast(
    context: StageContext, pilots: Sequence[Pilot], request: ForecastRequest, series_stats: list[ActivationStats]
) -> None:
    store, piece = context.store, fingerprints.forecast(context, pilots, request)
    if not store.holds(piece):
        with store.writing(piece) as folder:
            cutoff = look_back(context, pilots, series_stats, max(request.horizons.values()))
            arrays, code = _predict(request, cutoff), TokenLatents.of(context.source.table, cutoff.code)
            about = {"hash": digest(piece.inputs)} | _describe(context, request, cutoff, len(pilots))
            save_forecast(folder, code, arrays, _baselines(request, cutoff), _onsets(request, cutoff), about)
            if signature := StoredExtraction(store, context.source.steps[request.count - 1]).signature:
                save_signature(folder, signature)
    context.publish("forecast", [piece.name])


def _score(context: StageContext, earlier: set[str]) -> None:
    """A call that makes a forecast opens no later checkpoint for it, unless another stage already has."""
    steps = context.source.steps
    for stored in stored_forecasts(context.store):
        score_stored_forecast(context, stored, steps if stored.name in earlier else extracted_steps(context))
    for name, waiting in unscored_steps(context.store).items():
        if passed := [str(step) for step in waiting if step < steps[-1] and step not in steps]:
            logger.warning(
                "The forecast %s is not scored at step %s: the series has gone past that without such a checkpoint.",
                *(name, ", ".join(passed)),
            )


def _plans(request: ForecastRequest, cutoff: Cutoff, exposure: Exposure) -> list[Plan]:
    """Make a plan for each step to forecast."""
    return [cutoff.plan(exposure, step, horizon) for step, horizon in request.horizons.items()]


def _predict(request: ForecastRequest, cutoff: Cutoff) -> dict[str, np.ndarray]:
    """Give the default model's forecast under every plan, and the state at the cutoff that it is scored from."""
    forecaster, history = cutoff.forecaster, cutoff.history
    probability, novelty = [], []
    for training in request.all_plans.values():
        plans = _plans(request, cutoff, training.exposure)
        look_aheads = (cutoff.look_ahead(training, step, horizon) for step, horizon in request.horizons.items())
        probability.append(np.array(list(map(forecaster.default, plans, look_aheads))) * (history.firing_rate > 0))
        # Novelty follows the exposure alone, so it has nothing to say of an intervention.
        novelty.append([forecaster.novelty(plan) * (np.nan if training.intervenes else 1) for plan in plans])
    return {
        "probability": probability[0],
        "other_plans": np.array(probability)[1:],
        "novelty": np.array(novelty),
        "strength": history.strength[-1] * cutoff.threshold,
        "relative_strength": history.strength[-1],
        "fvu": history.fvu[-1],
        "scored": history.scored,
    }


def _baselines(request: ForecastRequest, cutoff: Cutoff) -> dict[str, Float[np.ndarray, "step component feature"]]:
    forecaster, live = cutoff.forecaster, cutoff.history.firing_rate > 0
    by_step = [
        forecaster.baselines(plan) | {NO_WEIGHTS: forecaster.default(plan) * live}
        for plan in _plans(request, cutoff, request.exposure)
    ]
    return {name: np.array([forecasts[name] for forecasts in by_step]) for name in by_step[0]}


def _onsets(request: ForecastRequest, cutoff: Cutoff) -> pd.DataFrame:
    plans = request.all_plans.items()
    tables = [cutoff.onsets.forecast(plan, step).assign(plan=name) for name, plan in plans for step in request.horizons]
    return pd.concat(tables, ignore_index=True)


def _describe(context: StageContext, request: ForecastRequest, cutoff: Cutoff, pilots_given: int) -> dict[str, Any]:
    source, horizons = context.source, request.horizons
    plans = zip(horizons, _plans(request, cutoff, request.exposure), strict=True)
    unlearned = [step for step, plan in plans if not cutoff.forecaster.learned(plan)]
    alone = len(cutoff.history) == 1
    return {
        "cutoff": source.steps[request.count - 1],
        "made": datetime.now(UTC).isoformat(),
        "home": home_of(source.checkpoints[request.count - 1]),
        "prospective": source.steps[-1] < min(horizons),
        "threshold": cutoff.threshold,
        "exposure": request.exposure.unit,
        "exposure_source": request.exposure.origin,
        "learned": not unlearned,
        "from_prior": unlearned if alone else [],
        "from_last_strength": [] if alone else unlearned,
        "look_ahead": cutoff.look_aheads.about if cutoff.look_aheads else None,
        "no_look_ahead": cutoff.no_look_ahead,
        "extrapolated": [step for step, horizon in horizons.items() if horizon > cutoff.history.gap(horizon)],
        "pilots": [pilot.folder.name for pilot in cutoff.pilots],
        "pilots_left_out": pilots_given - len(cutoff.pilots),
        "steps": list(horizons),
        "horizons": list(horizons.values()),
        "plans": list(request.plans),
        "components": source.layout.names,
    }
