"""What effects add to the events that activations alone gave."""

import numpy as np
import pandas as pd
import xarray as xr


def refine_events(
    events: pd.DataFrame, effects: pd.DataFrame, timeline: pd.DataFrame, mask: xr.DataArray
) -> pd.DataFrame:
    """Add the feature's summed effect either side of each event, on the task where it changes most.

    A split or a merge counts the related features too, and becomes undecided if their effect is clearly not conserved.
    """
    if effects.empty:
        return events
    floors, steps = effects.groupby("task")["floor"].first(), mask["step"].values
    grid = pd.MultiIndex.from_product([floors.index, steps, mask["feature"].values])
    sums = effects.groupby(["task", "step", "feature"])[["effect", "low", "high"]].sum()
    table = sums.reindex(grid, fill_value=0).to_numpy().reshape(*grid.levshape, 3)
    floor, rows = floors.to_numpy(), []
    for event, index in zip(events.itertuples(), np.searchsorted(steps, events["step"]), strict=True):
        conserving = event.kind in ("split", "merge")
        features = [event.feature, *(event.related if conserving else ())]
        before, after = (table[:, at, features].sum(1) for at in (max(index - 1, 0), index))
        task = np.argmax(np.abs(after[:, 0] - before[:, 0] * (index > 0)) / np.maximum(floor, 1e-30))
        # Features written alike share one write, and the loss is convex, so their separate effects add up short.
        slack = 2 * len(features)
        rise, fall = after[:, 1] - slack * before[:, 2].clip(0), before[:, 1] - slack * after[:, 2].clip(0)
        changed = np.maximum(rise, fall) > floor
        kind, evidence = event.kind, event.evidence
        if conserving and changed.any():
            kind, task = "undecided", np.argmax(changed)
            evidence += f"; that suggests a {event.kind}, but their effect on {floors.index[task]} is not conserved"
        rows.append((kind, evidence, floors.index[task], before[task, 0] if index else np.nan, after[task, 0]))
    added = pd.DataFrame(rows, events.index, columns=["kind", "evidence", "task", "effect_before", "effect_after"])
    return events.assign(**added, used=events["feature"].map(timeline.groupby("feature")["used"].min()))
