"""The forecast stage: store a forecast for good, and score earlier ones whose checkpoints have since arrived."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from jaxtyping import Float

from crosscoders.data import ActivationStats
from tdyn.digest import digest
from tdyn.forecast.history import Plan
from tdyn.inputs.exposure.table import Exposure
from tdyn.model.activations import Activations
from tdyn.progress import logger
from tdyn.run_folder.pieces.extraction import StoredExtraction, save_signature
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.forecasts import save_forecast, stored_forecasts
from tdyn.run_folder.token_latents import TokenLatents
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.look_back import Cutoff, look_back
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import ForecastRequest
from tdyn.stages.cutoff.stored_outcomes import home_of, score_stored_forecast, unscored_steps
from tdyn.stages.extract import extract_series, extracted_steps


def continued_history(context: StageContext) -> list[int]:
    """List the steps of a fit that the series continues up to the forecast's cutoff, with those it will gain."""
    steps, until = context.source.steps, context.config.forecast.until
    if (until is not None and until < steps[-1]) or not fingerprints.continues_fit(context):
        return []
    fitted = StoredFit(context.store).steps
    return fitted + [step for step in steps if step > fitted[-1]] if fitted[-1] <= steps[-1] else []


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
            about = {"hash": digest(piece.inputs)} | _describe(context, request, cutoff, len(pilots))
            code = TokenLatents.of(context.source.table, cutoff.meter.code)
            save_forecast(folder, code, _predict(request, cutoff), _baselines(request, cutoff), about)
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
    courses = [_plans(request, cutoff, exposure) for exposure in (request.exposure, *request.plans.values())]
    probability = np.array([[forecaster.default(plan) for plan in course] for course in courses])
    probability = probability * (history.firing_rate > 0)
    return {
        "probability": probability[0],
        "other_plans": probability[1:],
        "novelty": np.array([[forecaster.novelty(plan) for plan in course] for course in courses]),
        "strength": history.strength[-1] * cutoff.threshold,
        "relative_strength": history.strength[-1],
        "fvu": history.fvu[-1],
        "scored": history.scored,
    }


def _baselines(request: ForecastRequest, cutoff: Cutoff) -> dict[str, Float[np.ndarray, "step component feature"]]:
    by_step = [cutoff.forecaster.baselines(plan) for plan in _plans(request, cutoff, request.exposure)]
    return {name: np.array([forecasts[name] for forecasts in by_step]) for name in by_step[0]}


def _describe(context: StageContext, request: ForecastRequest, cutoff: Cutoff, pilots_given: int) -> dict[str, Any]:
    source, horizons = context.source, request.horizons
    plans = zip(horizons, _plans(request, cutoff, request.exposure), strict=True)
    from_prior = [step for step, plan in plans if not cutoff.forecaster.learned(plan)]
    return {
        "cutoff": source.steps[request.count - 1],
        "made": datetime.now(UTC).isoformat(),
        "home": home_of(source.checkpoints[request.count - 1]),
        "prospective": source.steps[-1] < min(horizons),
        "threshold": cutoff.threshold,
        "exposure": request.exposure.unit,
        "exposure_source": request.exposure.origin,
        "learned": not from_prior,
        "from_prior": from_prior,
        "extrapolated": [step for step, horizon in horizons.items() if horizon > cutoff.history.gap(horizon)],
        "pilots": [pilot.folder.name for pilot in cutoff.pilots],
        "pilots_left_out": pilots_given - len(cutoff.pilots),
        "steps": list(horizons),
        "horizons": list(horizons.values()),
        "plans": list(request.plans),
        "components": source.layout.names,
    }
