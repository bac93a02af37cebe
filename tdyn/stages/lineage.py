"""The lineage stage: name each feature's events, and say which recur under another seed or threshold."""

import numpy as np
import pandas as pd

from crosscoders import Lineage
from crosscoders.dictionary import match_features
from crosscoders.lineage import STEPS_APART, Event, recurring, trace_codes
from tdyn.run_folder import names
from tdyn.run_folder.manifest import conflict
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import (
    TracedSteps,
    load_table,
    load_traced_steps,
    save_second_fit,
    save_tables,
    save_traced_steps,
)
from tdyn.run_folder.store import Piece
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.extract import extract_series
from tdyn.stages.fitting.learning import learn_series_code
from tdyn.stages.interpretation.mechanisms import name_mechanisms

_THRESHOLD_FACTORS = {"recurs_half": 0.5, "recurs_double": 2.0}
"""Each column says whether a row recurs at the threshold times this."""


def trace_series(context: StageContext) -> None:
    piece = fingerprints.lineage(context)
    context.on_leader(lambda alone: None if alone.store.holds(piece) else _trace(alone, piece))
    context.publish(names.LINEAGE, [piece.name])
    name_mechanisms(context)


def _trace(context: StageContext, piece: Piece) -> None:
    """If the fit has lost checkpoints, those that are left are traced, and only what is new is added."""
    source, config, store, fit = context.source, context.config, context.store, StoredFit(context.store)
    series_stats, settings = extract_series(context), context.settings
    stored = store.published(names.LINEAGE).get(names.LINEAGE)
    extends = stored is not None and not conflict(stored["inputs"], piece.inputs)

    with store.writing(piece, extends=extends) as folder:
        codes = [fit.code.latents]
        # A second code must be learned from the same checkpoints as the first.
        if config.lineage.second_seed and not config.features_of and source.steps == fit.steps:
            codes.append(learn_series_code(context, series_stats, config.seed + 1))
        first, *others = trace_codes(
            source, series_stats, codes, settings.threshold, source.token_ids, source.workspace
        )
        second = others[0] if others else None
        events, features = tabulate_lineage(first, second, source.steps, source.layout.names)
        before = store.folder / piece.name if extends else None
        steps = load_traced_steps(before, len(fit.steps), settings.features)
        new = _add_steps(steps, first, fit.steps, source.steps)
        events = events[events["step"].isin(new)]
        if before:
            events = pd.concat([load_table(before, "events"), events])
            held = features["held"]
            features = load_table(before, "features").assign(held=lambda old: old["held"] | held)
        save_tables(folder, {"events": events, "features": features})
        save_traced_steps(folder, steps)
        if second:
            save_second_fit(folder, second.code.values, second.traces.strength)


def _add_steps(steps: TracedSteps, lineage: Lineage, fitted: list[int], read: list[int]) -> list[int]:
    """Fill in the fit's steps that were read for the first time, and list those whose events are now known."""
    readable, new = lineage.traces.readable.mean(1).numpy(), []
    for index, step in enumerate(fitted):
        if step in read and np.isnan(steps.readable[index]).all():
            steps.readable[index] = readable[read.index(step)]
            if index == 0 or fitted[index - 1] in read:
                steps.traced[index] = True
                new.append(step)
    return new


def tabulate_lineage(
    lineage: Lineage, second: Lineage | None, steps: list[int], components: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make the table of events and the table of features."""
    named, held = lineage.events(), ~np.isnan(lineage.first_held())
    events = pd.DataFrame(map(vars, named), columns=list(Event.__annotations__))
    events["step"] = np.array(steps)[events["step"].to_numpy(int)]
    for column in "components", "gained", "lost":
        events[column] = events[column].map(lambda indices: [components[index] for index in indices])
    features = pd.DataFrame({"feature": np.arange(len(held)), "merged_into": lineage.merged_into, "held": held})
    for column, factor in _THRESHOLD_FACTORS.items():
        events[column] = np.array(recurring(named, lineage.events(factor)), bool)
        features[column] = np.abs(lineage.first_held(factor) - lineage.first_held()) <= STEPS_APART

    unknown = pd.Series(dtype="boolean")
    if second is None:
        return events.assign(recurs_seed=unknown), features.assign(
            recurs_seed=unknown, recurs_one_to_one=unknown, seed_correlation=np.nan
        )
    matches = match_features(lineage.code.values, second.code.values, lineage.device)
    events["recurs_seed"] = pd.array(recurring(named, second.events(), matches.feature), dtype="boolean")
    return events, features.assign(
        recurs_seed=pd.array(matches.feature >= 0),
        recurs_one_to_one=pd.array(matches.alone),
        seed_correlation=matches.correlation,
    )
