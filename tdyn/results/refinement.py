"""What effects add to the events that activations alone gave."""

import numpy as np
import pandas as pd
import xarray as xr
from einops import rearrange
from jaxtyping import Bool, Float


def refine_events(
    events: pd.DataFrame, effects: pd.DataFrame, timeline: pd.DataFrame, mask: xr.DataArray
) -> pd.DataFrame:
    """Add the feature's summed effect either side of each event, on the task where it changes most.

    A split or a merge counts the related features too, and becomes undecided if their effect is clearly not conserved.
    """
    if effects.empty:
        return events
    floors = effects.groupby("task")["floor"].first()
    tasks, floor = floors.index, floors.to_numpy()
    sums = _summed_effects(effects, tasks, mask)
    rows = []
    for event, index in zip(events.itertuples(), np.searchsorted(mask["step"].values, events["step"]), strict=True):
        conserving = event.kind in ("split", "merge")
        features = [event.feature, *(event.related if conserving else ())]
        before, after = (sums[:, step, features].sum(1) for step in (max(index - 1, 0), index))
        effect_before, effect_after = before[:, 0], after[:, 0]
        task = np.argmax(np.abs(effect_after - effect_before * (index > 0)) / np.maximum(floor, 1e-30))
        kind, evidence = event.kind, event.evidence
        if conserving and (changed := _clearly_changed(before, after, len(features), floor)).any():
            kind = "undecided"
            task = np.argmax(changed)
            evidence += f"; that suggests a {event.kind}, but their effect on {tasks[task]} is not conserved"
        rows.append((kind, evidence, tasks[task], effect_before[task] if index else np.nan, effect_after[task]))
    added = pd.DataFrame(rows, events.index, columns=["kind", "evidence", "task", "effect_before", "effect_after"])
    return events.assign(**added, used=events["feature"].map(timeline.groupby("feature")["used"].min()))


def _summed_effects(
    effects: pd.DataFrame, tasks: pd.Index, mask: xr.DataArray
) -> Float[np.ndarray, "task step feature 3"]:
    """Sum the effect, and the low and high ends of its interval, over each feature's edges."""
    grid = pd.MultiIndex.from_product([tasks, mask["step"].values, mask["feature"].values])
    sums = effects.groupby(["task", "step", "feature"])[["effect", "low", "high"]].sum().reindex(grid, fill_value=0)
    return rearrange(
        sums.to_numpy(),
        "(task step feature) column -> task step feature column",
        task=len(tasks),
        step=mask.sizes["step"],
    )


def _clearly_changed(
    before: Float[np.ndarray, "task 3"],
    after: Float[np.ndarray, "task 3"],
    features: int,
    floor: Float[np.ndarray, " task"],
) -> Bool[np.ndarray, " task"]:
    """Say on which tasks the summed effect of that many features rises or falls by more than its intervals allow."""
    _, low_before, high_before = before.T
    _, low_after, high_after = after.T
    # Features written alike share one write, and the loss is convex, so their separate effects add up short.
    slack = 2 * features
    rise = low_after - slack * high_before.clip(0)
    fall = low_before - slack * high_after.clip(0)
    return np.maximum(rise, fall) > floor
