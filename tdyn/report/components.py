"""The report's data on each component: the grid's values, and the features that it holds."""

from typing import Any

import numpy as np
import pandas as pd

from tdyn.report.packing import pack_bytes, pack_json
from tdyn.results.run import Run

_RANKED = 50
"""This many of a component's features are ranked at each step. Ranking all would take far more room than the mask."""


def grid(run: Run, shown: list[int]) -> dict[str, Any]:
    """Give each measure that the grid can show, by shown step and component."""
    from tdyn.plots import births_by_step_and_component

    measures: dict[str, pd.DataFrame] = {"Features held": run.mask.sum("feature").to_pandas()}
    if run.has("lineage"):
        measures["Births"] = births_by_step_and_component(run)
    for task, rows in run.coverage.groupby("task") if run.has("intervene") else ():
        whole = rows.pivot(index="step", columns="component", values="whole")
        measures[f"Ablation: {task}"] = whole.reindex(index=run.about["steps"], columns=run.layout.names)
    measures["Held-out FVU"] = run.fvu_by_component.to_pandas()
    values = {name: table.to_numpy(float)[shown].round(3).tolist() for name, table in measures.items()}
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
