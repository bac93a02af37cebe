"""Scoring stored forecasts whose checkpoints have since arrived."""

from pathlib import Path

import pandas as pd

from crosscoders import InputError
from crosscoders.strength import StrengthMeter
from tdyn.digest import digest
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.activations import Activations
from tdyn.model.weights.signature import are_strangers
from tdyn.progress import logger
from tdyn.run_folder import names
from tdyn.run_folder.pieces.extraction import StoredExtraction, load_signature
from tdyn.run_folder.pieces.forecasts import PLAN_PREFIX, StoredForecast, stored_forecasts
from tdyn.run_folder.pieces.labels import WHOLE_PROBE
from tdyn.run_folder.pieces.tables import save_tables
from tdyn.run_folder.store import Piece, Store
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.onsets import with_outcomes
from tdyn.stages.cutoff.outcomes import Outcome, PredictionTable, observe
from tdyn.stages.extract import extract_checkpoints
from tdyn.stages.interpretation.roles import RoleReader


def home_of(checkpoint: Checkpoint) -> str:
    """This stands for the series once the checkpoints that a forecast read are deleted."""
    return digest(checkpoint.location if checkpoint.on_hub else str(Path(checkpoint.location).parent))


def unscored_steps(store: Store) -> dict[str, list[int]]:
    """List the steps at which each stored forecast has no outcome yet, by the forecast's name."""
    forecasts = stored_forecasts(store)
    scored = list(store.published(names.OUTCOMES)) if forecasts else []
    return {
        stored.name: [
            step
            for step in stored.about["steps"]
            if not any(name.startswith(names.outcome(stored.name, step, "")) for name in scored)
        ]
        for stored in forecasts
    }


def score_stored_forecast(context: StageContext, stored: StoredForecast, steps: list[int]) -> None:
    """Score it at those of the steps that it forecast. What prevents that is said, and stops nothing else."""
    source, store = context.source, context.store
    for step in (step for step in stored.about["steps"] if step in steps):
        try:
            index = source.steps.index(step)
            piece = fingerprints.outcome(stored, source.checkpoints[index])
            if not store.holds(piece):
                _check_same_series(source, stored, index)
                _measure(context, stored, index, piece)
        except InputError as error:
            logger.warning("The forecast %s is not scored at step %d: %s.", stored.name, step, error)
            continue
        # Another branch of the series may have been scored at this step.
        others = [
            name
            for name in store.published(names.OUTCOMES)
            if not name.startswith(names.outcome(stored.name, step, ""))
        ]
        store.publish(names.OUTCOMES, [*others, piece.name], config={})


def _measure(context: StageContext, stored: StoredForecast, index: int, piece: Piece) -> None:
    source, (stats,) = context.source, extract_checkpoints(context, [index])
    arrived = StoredExtraction(context.store, source.steps[index]).signature
    if context.config.one_run and are_strangers(load_signature(stored.folder), arrived):
        raise InputError(f"that checkpoint is of another run than the one at its cutoff, {stored.about['cutoff']}")
    meter = StrengthMeter(source, stored.code.latents, source.workspace)
    outcome = observe(meter, index, stats, stored.about["threshold"])
    with context.store.writing(piece) as folder:
        tables = _tables(stored, source.steps[index], outcome) | _onsets(context, stored, index)
        save_tables(folder, {name: table.assign(forecast=stored.name) for name, table in tables.items()})


def _onsets(context: StageContext, stored: StoredForecast, index: int) -> dict[str, pd.DataFrame]:
    """An onset is dated by the checkpoints since the cutoff that have been extracted. No other is run for it."""
    source, cutoff = context.source, stored.about["cutoff"]
    said = stored.onsets[stored.onsets["by"] == source.steps[index]]
    if said.empty:
        return {}
    since = [past for past in range(index + 1) if source.steps[past] > cutoff]
    at_hand = [past for past in since if context.store.holds(fingerprints.extraction(context, past))]
    reader = RoleReader(source, context.views, source.folds.numpy())
    roles = reader.measure_series(at_hand, extract_checkpoints(context, at_hand))
    return {"onsets": with_outcomes(said, cutoff, roles.sel(text=WHOLE_PROBE))}


def _check_same_series(source: Activations, stored: StoredForecast, index: int) -> None:
    cutoff = stored.about["cutoff"]
    now = fingerprints.activations(source, [past for past, step in enumerate(source.steps) if step <= cutoff])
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
    forecasts |= {name: probability[place] for name, probability in stored.baselines.items()}
    horizon, scored = about["horizons"][place], arrays["scored"] > 0
    prediction_table = PredictionTable(about["cutoff"], horizon, step, about["components"], scored, about["threshold"])
    return {
        "predictions": prediction_table.edges(arrays["relative_strength"], outcome.strength, forecasts),
        "novelty": prediction_table.novelty(arrays["novelty"][0, place], outcome.fvu - arrays["fvu"]),
    }
