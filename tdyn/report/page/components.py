"""The report's data on each component: the grid's values, and the features that it holds."""

from typing import Any

import numpy as np
import pandas as pd

from tdyn.report.page.packing import pack_bytes, pack_json
from tdyn.results.run import Run
from tdyn.run_folder import names

_RANKED = 50
"""This many of a component's features are ranked at each step. Ranking all would take far more room than the mask."""


def located_events(run: Run, steps: list[int]) -> pd.DataFrame:
    """List the events with their components by index. Each is `at` the first of the shown `steps` from its own on."""
    columns = ["feature", "step", "kind", "components"]
    events = run.events[columns] if run.has("lineage") else pd.DataFrame(columns=columns)
    index = {name: number for number, name in enumerate(run.layout.names)}
    components = events["components"].map(lambda own: [index[name] for name in own])
    return events.assign(components=components, at=np.searchsorted(steps, events["step"]))


def _features_born(events: pd.DataFrame, steps: int, components: int) -> pd.DataFrame:
    births = events[events["kind"] == "birth"].explode("components")
    counts = births.groupby(["at", "components"])["feature"].nunique().unstack(fill_value=0)
    return counts.reindex(index=range(steps), columns=range(components), fill_value=0)


def grid(run: Run, shown: list[int], events: pd.DataFrame) -> dict[str, Any]:
    """Give each measure that the grid can show, by shown step and component. `events` are `located_events`."""
    measures: dict[str, pd.DataFrame] = {"Features held": run.mask.sum("feature").to_pandas()}
    for view in run.roles["view"].values if run.has(names.LABELS) else ():
        measures[f"Role: {view}"] = run.roles.sel(view=view).to_pandas()
    for task, rows in run.coverage.groupby("task") if run.has("intervene") else ():
        whole = rows.pivot(index="step", columns="component", values="whole")
        measures[f"Ablation: {task}"] = whole.reindex(index=run.about["steps"], columns=run.layout.names)
    measures["Held-out FVU"] = run.fvu_by_component.to_pandas()
    values = {name: table.to_numpy(float)[shown].round(3).tolist() for name, table in measures.items()}
    if run.has("lineage"):
        values["Births"] = _features_born(events, len(shown), len(run.layout.names)).to_numpy().tolist()
    return {"components": run.layout.names, "measures": values}


def component_parts(run: Run, shown: list[int]) -> dict[str, str]:
    """Pack two parts per component: a bit for each feature that switches at each step, and its strongest features."""
    mask, strength = run.mask.values, run.strength.values
    parts = {}
    for index in range(mask.shape[1]):
        held = mask[shown, index]
        parts[f"switches-{index}"] = pack_bytes(np.packbits(np.diff(held, axis=0, prepend=False), axis=1).tobytes())
        ranks = np.argsort(np.where(held, -strength[shown, index], np.inf), axis=1, kind="stable")
        parts[f"strongest-{index}"] = pack_json(ranks[:, :_RANKED].tolist())
    return parts
