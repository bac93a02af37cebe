"""Scoring stored forecasts whose checkpoints have since arrived."""

from pathlib import Path

import pandas as pd

from crosscoders import InputError
from crosscoders.gauge import Gauge
from tdyn.digest import digest
from tdyn.extract import extract_each
from tdyn.outcomes import Ledger, Outcome, observe
from tdyn.progress import console
from tdyn.scoring import PLAN_PREFIX
from tdyn.series import Checkpoint
from tdyn.shared_code import load_code
from tdyn.sources import Activations
from tdyn.store import Store
from tdyn.stored_forecast import StoredForecast


def home_of(checkpoint: Checkpoint) -> str:
    """Stands for the series once the checkpoints that a forecast read are deleted."""
    return digest(checkpoint.location if checkpoint.on_hub else str(Path(checkpoint.location).parent))


def settle(source: Activations, store: Store, stored: StoredForecast, steps: list[int]) -> None:
    """Score it at those of the steps that it forecast. What prevents that is said, and stops nothing else."""
    gauge = None
    for step in (step for step in stored.about["steps"] if step in steps):
        try:
            index = source.steps.index(step)
            inputs = {f"checkpoint {step}": source.checkpoints[index].fingerprint}
            piece = f"outcomes/{stored.name}/step-{step}-{digest(inputs)}"
            if store.reuse(piece, inputs, any_version=True):
                continue
            _check_same_series(source, stored, index)
            gauge = gauge or Gauge(source, load_code(stored.code), source.workspace)
            outcome = observe(gauge, index, extract_each(source, store, [index])[0], stored.about["threshold"])
        except InputError as error:
            console.print(f"The forecast {stored.name} is not scored at step {step}: {error}.")
            continue
        with store.writing(piece, inputs) as folder:
            for name, table in _tables(stored, step, outcome).items():
                table.assign(forecast=stored.name).to_parquet(folder / f"{name}.parquet")


def _check_same_series(source: Activations, stored: StoredForecast, index: int) -> None:
    if "hash" not in stored.about:
        raise InputError("it is from before tdyn 0.3, and has no baselines")
    cutoff = stored.about["cutoff"]
    now = source.inputs([each for each, step in enumerate(source.steps) if step <= cutoff])
    for name, value in now.items():
        if stored.inputs.get(name, value) != value:
            raise InputError(f"its {name} was another" + (" (the seed draws the probe)" if name == "probe" else ""))
    if cutoff not in source.steps and home_of(source.checkpoints[index]) != stored.about["home"]:
        raise InputError(f"this series is in another place, and has no checkpoint {cutoff} to show that it is the same")


def _tables(stored: StoredForecast, step: int, outcome: Outcome) -> dict[str, pd.DataFrame]:
    about, arrays = stored.about, stored.arrays
    place = about["steps"].index(step)
    forecasts = {"probability": arrays["probability"][place]}
    for name, probability in zip(about["plans"], arrays["other_plans"], strict=True):
        forecasts[PLAN_PREFIX + name] = probability[place]
    forecasts |= {name.split("/")[1]: each[place] for name, each in arrays.items() if name.startswith("baseline/")}
    horizon, scored = about["horizons"][place], arrays["scored"] > 0
    ledger = Ledger(about["cutoff"], horizon, step, about["components"], scored, about["threshold"])
    return {
        "predictions": ledger.edges(arrays["relative_strength"], outcome.strength, forecasts),
        "novelty": ledger.novelty(arrays["novelty"][0, place], outcome.fvu - arrays["fvu"]),
    }
