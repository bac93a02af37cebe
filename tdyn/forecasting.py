"""The forecast stage: store a forecast for good, and score earlier ones whose checkpoints have since arrived."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tdyn.cutoff import Cutoff, Study, look_back
from tdyn.digest import digest
from tdyn.extract import extract, extracted_steps
from tdyn.fit import code_inputs
from tdyn.forecast.history import Plan
from tdyn.settlement import home_of, settle
from tdyn.shared_code import save_code
from tdyn.store import write_json
from tdyn.stored_forecast import stored_forecasts
from tdyn.targets import Question

_HASH_IN_NAME = 12


def forecast_series(study: Study, question: Question) -> None:
    source, store, count = study.source, study.store, question.count
    inputs, earlier = _inputs(study, question), {each.name for each in stored_forecasts(store)}
    identity = digest([inputs, version("tdyn")])
    name = f"forecast/cutoff-{source.steps[count - 1]}-{identity[:_HASH_IN_NAME]}"
    surveys = extract(source, store, count)
    if not store.reuse(name, inputs):
        with store.writing(name, inputs) as folder:
            cutoff = look_back(study, surveys, max(question.horizons.values()))
            save_code(folder, source, cutoff.gauge.code)
            write_json(folder / "forecast.json", {"hash": identity} | _save_forecast(folder, study, question, cutoff))
    # A call that makes a forecast opens no later checkpoint for it, unless another stage already has.
    for stored in stored_forecasts(store):
        settle(source, store, stored, source.steps if stored.name in earlier else extracted_steps(source, store))


def _inputs(study: Study, question: Question) -> dict[str, str]:
    exposures = {"": question.exposure} | question.plans
    planned = {name: [each.at(step) for step in question.horizons] for name, each in exposures.items()}
    asked = digest([study.source.steps[question.count - 1], question.horizons, planned])
    return code_inputs(study.source, study.config, study.schedule, question.count) | study.inputs | {"forecast": asked}


def _save_forecast(folder: Path, study: Study, question: Question, cutoff: Cutoff) -> dict[str, Any]:
    forecaster, history, horizons = cutoff.forecaster, cutoff.history, question.horizons
    plans: list[list[Plan]] = [
        [cutoff.plan(exposure, step, horizon) for step, horizon in horizons.items()]
        for exposure in (question.exposure, *question.plans.values())
    ]
    probability = np.array([[forecaster.default(plan) for plan in each] for each in plans]) * (history.firing_rate > 0)
    baselines = [forecaster.baselines(plan) for plan in plans[0]]
    arrays = {
        "probability": probability[0],
        "other_plans": probability[1:],
        "novelty": np.array([[forecaster.novelty(plan) for plan in each] for each in plans]),
        "strength": history.strength[-1] * cutoff.threshold,
        "relative_strength": history.strength[-1],
        "fvu": history.fvu[-1],
        "scored": history.scored,
        **{f"baseline/{name}": np.array([each[name] for each in baselines]) for name in baselines[0]},
    }
    save_file(
        {name: np.array(each, np.float32, order="C") for name, each in arrays.items()}, folder / "arrays.safetensors"
    )
    from_prior = [step for step, plan in zip(horizons, plans[0], strict=True) if not forecaster.learned(plan)]
    return {
        "cutoff": study.source.steps[question.count - 1],
        "made": datetime.now(UTC).isoformat(),
        "home": home_of(study.source.checkpoints[question.count - 1]),
        "prospective": study.source.steps[-1] < min(horizons),
        "threshold": cutoff.threshold,
        "exposure": question.exposure.unit,
        "exposure_source": question.exposure.origin,
        "learned": not from_prior,
        "from_prior": from_prior,
        "extrapolated": [step for step, horizon in horizons.items() if horizon > history.gap(horizon)],
        "pilots": [pilot.folder.name for pilot in cutoff.pilots],
        "pilots_left_out": len(study.pilots) - len(cutoff.pilots),
        "steps": list(horizons),
        "horizons": list(horizons.values()),
        "plans": list(question.plans),
        "components": study.source.layout.names,
    }
