"""The lineage stage: name each feature's events, and say which recur under another seed or threshold."""

import numpy as np
import pandas as pd

from crosscoders import Lineage, trace_source
from crosscoders.dictionary import Latents, match_features
from crosscoders.fitting import learn_code
from crosscoders.lineage import STEPS_APART, Event, recurring
from tdyn.run_folder.code_files import StoredCode
from tdyn.run_folder.table_files import save_readable, save_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.extract import extract_series

_THRESHOLD_FACTORS = {"recurs_half": 0.5, "recurs_double": 2.0}
"""Each column says whether a row recurs at the threshold times this."""


def trace_series(context: StageContext) -> None:
    context.on_leader(_trace)


def _trace(context: StageContext) -> None:
    source, config, piece = context.source, context.config, fingerprints.lineage(context)
    if context.store.holds(piece):
        context.store.mark_current(piece)
        return
    series_stats, settings = extract_series(context), context.settings

    def trace(code: Latents) -> Lineage:
        return trace_source(source, series_stats, code, settings.threshold, source.token_ids, source.workspace)

    with context.store.writing(piece) as folder:
        first, second = trace(StoredCode(context.store).latents), None
        if config.lineage.second_seed and not config.features_of:  # it would be of another series than the first
            clock = context.clock(len(series_stats))
            second = trace(
                learn_code(source, series_stats, source.folds, clock, settings, config.seed + 1, source.workspace)
            )
        events, features = tabulate_lineage(first, second, source.steps, source.layout.names)
        save_tables(folder, {"events": events, "features": features})
        save_readable(folder, first.traces.readable.mean(1))


def tabulate_lineage(
    lineage: Lineage, second: Lineage | None, steps: list[int], names: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make the table of events and the table of features."""
    named, held = lineage.events(), ~np.isnan(lineage.first_held())
    events = pd.DataFrame(map(vars, named), columns=list(Event.__annotations__))
    events["step"] = np.array(steps)[events["step"].to_numpy(int)]
    for column in "components", "gained", "lost":
        events[column] = events[column].map(lambda indices: [names[index] for index in indices])
    features = pd.DataFrame({"feature": np.arange(len(held)), "merged_into": lineage.merged_into, "held": held})
    for column, factor in _THRESHOLD_FACTORS.items():
        events[column] = np.array(recurring(named, lineage.events(factor)), bool)
        features[column] = np.abs(lineage.first_held(factor) - lineage.first_held()) <= STEPS_APART

    unknown = pd.Series(dtype="boolean")
    if second is None:
        return events.assign(recurs_seed=unknown), features.assign(recurs_seed=unknown, seed_correlation=np.nan)
    matches = match_features(lineage.code.values, second.code.values)
    events["recurs_seed"] = pd.array(recurring(named, second.events(), matches.feature), dtype="boolean")
    return events, features.assign(recurs_seed=pd.array(matches.feature >= 0), seed_correlation=matches.correlation)
