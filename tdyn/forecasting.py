"""The forecast stage: store a forecast for good, and score earlier ones whose checkpoints have since arrived."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from crosscoders.gauge import Gauge
from crosscoders.survey import Survey
from tdyn.cutoff import Cutoff, Study, look_back
from tdyn.digest import digest
from tdyn.extract import extract
from tdyn.fit import code_inputs, load_code, save_code
from tdyn.forecast.history import Plan
from tdyn.outcomes import Ledger, observe
from tdyn.scoring import PLAN_PREFIX
from tdyn.store import write_json
from tdyn.stored_forecast import StoredForecast, stored_forecasts
from tdyn.targets import Question

_HASH_IN_NAME = 12


def forecast_series(study: Study, question: Question) -> None:
    source, store, count = study.source, study.store, question.count
    inputs = _inputs(study, question)
    surveys = extract(source, store, count)
    for stored in stored_forecasts(store):
        _score(study, stored, surveys)
    identity = digest([inputs, version("tdyn")])
    name = f"forecast/cutoff-{source.steps[count - 1]}-{identity[:_HASH_IN_NAME]}"
    if store.reuse(name, inputs):
        return
    with store.writing(name, inputs) as folder:
        cutoff = look_back(study, surveys, max(question.horizons.values()))
        save_code(folder, source, cutoff.gauge.code)
        write_json(folder / "forecast.json", {"hash": identity} | _save_forecast(folder, study, question, cutoff))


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
    learned = all(forecaster.learned(plan) for plan in plans[0])
    return {
        "cutoff": study.source.steps[question.count - 1],
        "made": datetime.now(UTC).isoformat(),
        "prospective": study.source.steps[-1] < min(horizons),
        "threshold": cutoff.threshold,
        "exposure": question.exposure.unit,
        "exposure_source": question.exposure.origin,
        "learned": learned,
        "model": "default" if learned else "prior",
        "extrapolated": [step for step, horizon in horizons.items() if horizon > history.gap(horizon)],
        "pilots": [pilot.folder.name for pilot in cutoff.pilots],
        "pilots_left_out": len(study.pilots) - len(cutoff.pilots),
        "steps": list(horizons),
        "horizons": list(horizons.values()),
        "plans": list(question.plans),
        "components": study.source.layout.names,
    }


def _score(study: Study, stored: StoredForecast, surveys: Sequence[Survey]) -> None:
    """At each of its steps that has been surveyed, if it is a forecast of this series."""
    source, store, about = study.source, study.store, stored.about
    readable = source.steps[: len(surveys)]
    due = [step for step in about["steps"] if step in readable]
    if not due or "hash" not in about:
        return
    # Old checkpoints may have been deleted since, but those that remain must be the ones that it read.
    now = source.inputs([index for index, step in enumerate(readable) if step <= about["cutoff"]])
    if any(stored.inputs.get(name, value) != value for name, value in now.items()):
        return
    gauge = None
    for step in due:
        index, place = source.steps.index(step), about["steps"].index(step)
        inputs = {f"checkpoint {step}": source.checkpoints[index].fingerprint}
        piece = f"outcomes/{stored.name}/step-{step}-{digest(inputs)[:_HASH_IN_NAME]}"
        if store.reuse(piece, inputs, any_version=True):
            continue
        arrays, gauge = stored.arrays, gauge or Gauge(source, load_code(stored.code), source.workspace)
        outcome = observe(gauge, index, surveys[index], about["threshold"])
        forecasts = {"probability": arrays["probability"][place]}
        forecasts |= {
            PLAN_PREFIX + name: each[place] for name, each in zip(about["plans"], arrays["other_plans"], strict=True)
        }
        forecasts |= {name.split("/")[1]: each[place] for name, each in arrays.items() if name.startswith("baseline/")}
        ledger = Ledger(
            about["cutoff"],
            about["horizons"][place],
            step,
            about["components"],
            arrays["scored"] > 0,
            about["threshold"],
        )
        tables = {
            "predictions": ledger.edges(arrays["relative_strength"], outcome.strength, forecasts),
            "novelty": ledger.novelty(arrays["novelty"][0, place], outcome.fvu - arrays["fvu"]),
        }
        with store.writing(piece, inputs) as folder:
            for name, table in tables.items():
                table.assign(forecast=stored.name).to_parquet(folder / f"{name}.parquet")
