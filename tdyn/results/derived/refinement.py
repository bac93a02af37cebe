"""What effects add to the events that activations alone gave."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float

from tdyn.results.derived.removals import KEYS, on_grid

_COPIED = {"effect": "effect", "method": "method", "edge": "largest_edge"}
"""Events get a column of each of these names, before and after, from that variable of the removals."""
_SIDES = "before", "after"


def refine_events(events: pd.DataFrame, effects: pd.DataFrame, removals: xr.Dataset) -> pd.DataFrame:
    """Add the effect of removing the feature either side of each event, on the task where it changes most.

    `removals` is what `feature_removals` gives. A split or a merge becomes undecided if the effect of its features is
    clearly not conserved.
    """
    if effects.empty:
        return events
    refiner = _Refiner(effects, removals)
    indices = np.searchsorted(removals["step"].values, events["step"])
    rows = [refiner.refine(event, int(index)) for event, index in zip(events.itertuples(), indices, strict=True)]
    columns = ["kind", "evidence", "task", *(f"{name}_{side}" for name in _COPIED for side in _SIDES)]
    types = {f"{name}_{side}": "str" if name == "method" else float for name in _COPIED for side in _SIDES}
    added = pd.DataFrame(rows, events.index, columns=columns).astype(types | {"task": "str"})
    return events.assign(**added)


class _Refiner:
    """Its arrays have the axes (task, step, feature), and are NaN at the steps that were not measured."""

    def __init__(self, effects: pd.DataFrame, removals: xr.Dataset) -> None:
        self._tasks = removals["task"].values
        self._floor = effects.groupby("task")["floor"].first().reindex(self._tasks, fill_value=np.inf).to_numpy()
        self._copied = [removals[variable].values for variable in _COPIED.values()]
        self._sizes = removals["effect"].fillna(removals["largest_edge"]).values
        self._bounds = np.stack([removals["low"], removals["high"]], axis=-1)
        # Tables without `rare` were judged by the sum over edges, and a finished result must keep its kinds.
        measured = removals["low"].notnull().any("feature")
        sums = on_grid(effects.groupby(KEYS)[["low", "high"]].sum(), measured, removals["feature"])
        self._sums = np.stack([sums["low"], sums["high"]], axis=-1)
        with_rare = effects.reindex(columns=["step", "rare"]).dropna()["step"]
        self._by_sums = ~np.isin(removals["step"].values, with_rare)

    def refine(self, event: Any, index: int) -> list[Any]:
        """Give the kind, the evidence, the task and the copied values of an event at the step with this index."""
        kind, evidence, task = event.kind, event.evidence, self._most_changed(event.feature, index)
        conserving = kind in ("split", "merge")
        if conserving and (changed := self._not_conserved([event.feature, *event.related], index)).any():
            kind, task = "undecided", int(np.argmax(changed))
            evidence += f"; that suggests a {event.kind}, but their effect on {self._tasks[task]} is not conserved"
        if task is None:
            return [kind, evidence, None, *[np.nan] * (len(_COPIED) * len(_SIDES))]
        histories = (values[task, :, event.feature] for values in self._copied)
        copied = [history[at] if at >= 0 else np.nan for history in histories for at in (index - 1, index)]
        return [kind, evidence, self._tasks[task], *copied]

    def _most_changed(self, feature: int, index: int) -> int | None:
        """Choose the task, if any was measured. The largest edge stands in for an effect that is not known."""
        after = self._sizes[:, index, feature]
        before = self._sizes[:, index - 1, feature] if index else np.full_like(after, np.nan)
        measured = ~(np.isnan(before) & np.isnan(after))
        change = np.abs(np.nan_to_num(after) - np.nan_to_num(before)) / np.maximum(self._floor, 1e-30)
        return int(np.argmax(np.where(measured, change, -1))) if measured.any() else None

    def _not_conserved(self, features: list[int], index: int) -> Bool[np.ndarray, " task"]:
        sides = [max(index - 1, 0), index]
        bounds = self._sums if self._by_sums[sides].all() else self._bounds
        before, after = (bounds[:, step, features].sum(1) for step in sides)
        return _clearly_changed(before, after, len(features), self._floor)


def _clearly_changed(
    before: Float[np.ndarray, "task 2"],
    after: Float[np.ndarray, "task 2"],
    features: int,
    floor: Float[np.ndarray, " task"],
) -> Bool[np.ndarray, " task"]:
    """Say on which tasks the summed effect of that many features rises or falls by more than its intervals allow."""
    low_before, high_before = before.T
    low_after, high_after = after.T
    # Features written alike share one write, and the loss is convex, so their separate effects add up short.
    slack = 2 * features
    rise = low_after - slack * high_before.clip(0)
    fall = low_before - slack * high_after.clip(0)
    return np.maximum(rise, fall) > floor
