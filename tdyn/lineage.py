"""The lineage stage: name each feature's events, and say which recur under another seed or threshold."""

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file

from crosscoders import Lineage, trace_source
from crosscoders.events import Event
from crosscoders.fitting import Code, learn_code
from crosscoders.lineage import STEPS_APART, recurring
from crosscoders.matching import SAME_FEATURE, code_correlation
from tdyn.config import Config
from tdyn.digest import digest
from tdyn.extract import extract
from tdyn.fit import choose_settings, series_inputs
from tdyn.results import Run
from tdyn.schedules import Schedule
from tdyn.shared_code import load_code
from tdyn.sources import Activations
from tdyn.store import Store

_THRESHOLD_FACTORS = {"recurs_half": 0.5, "recurs_double": 2.0}


def trace_series(source: Activations, config: Config, schedule: Schedule, store: Store) -> None:
    asked = {"lineage": digest(config.lineage.model_dump())}
    inputs = series_inputs(source, config, schedule, store) | asked
    if store.reuse("lineage", inputs):
        return
    surveys, settings = extract(source, store, len(source.steps)), choose_settings(source, config)

    def trace(code: Code) -> Lineage:
        return trace_source(source, surveys, code, settings.threshold, source.token_ids, source.workspace)

    with store.writing("lineage", inputs) as folder:
        first, second = trace(load_code(Run(store.folder).code)), None
        if config.lineage.second_seed and not config.features_of:  # it would be of another series than the first
            clock = torch.from_numpy(schedule.as_of(len(source.steps)).clock(source.steps))
            second = trace(
                learn_code(source, surveys, source.folds, clock, settings, config.seed + 1, source.workspace)
            )
        events, features = tabulate_lineage(first, second, source.steps, source.layout.names)
        events.to_parquet(folder / "events.parquet", index=False)
        features.to_parquet(folder / "features.parquet", index=False)
        save_file({"readable": first.traces.readable.mean(1)}, folder / "arrays.safetensors")


def tabulate_lineage(
    lineage: Lineage, second: Lineage | None, steps: list[int], names: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The events, and the features."""
    found, held = lineage.events(), ~np.isnan(lineage.first_held())
    events = pd.DataFrame(map(vars, found), columns=list(Event.__annotations__))
    events["step"] = np.array(steps)[events["step"].to_numpy(int)]
    for column in "components", "gained", "lost":
        events[column] = events[column].map(lambda indices: [names[index] for index in indices])
    features = pd.DataFrame({"feature": np.arange(len(held)), "merged_into": lineage.merged_into, "held": held})
    for column, factor in _THRESHOLD_FACTORS.items():
        events[column] = np.array(recurring(found, lineage.events(factor)), bool)
        features[column] = np.abs(lineage.first_held(factor) - lineage.first_held()) <= STEPS_APART

    unknown = pd.Series(dtype="boolean")
    if second is None:
        return events.assign(recurs_seed=unknown), features.assign(recurs_seed=unknown, seed_correlation=np.nan)
    correlation = code_correlation(lineage.code.values, second.code.values)
    match = np.where(correlation.max(1) > SAME_FEATURE, correlation.argmax(1), -1)
    events["recurs_seed"] = pd.array(recurring(found, second.events(), match), dtype="boolean")
    return events, features.assign(recurs_seed=pd.array(match >= 0), seed_correlation=correlation.max(1))
