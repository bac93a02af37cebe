"""Exact ablation in two looks: what the test examples leave unsettled is ablated on the reserve as well."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from tdyn.causal.ablation import AblationRunner, Edge, TaskRunners
from tdyn.causal.significance import allow_for_unseen, estimate, is_rare

COLUMNS = ["effect", "low", "high", "p_value", "rare"]
_FIRST_LOOK_SHARE = 0.25
"""The first look spends this share of the error rate and the second the rest, so looking twice flatters nothing."""
_SETTLED_P_VALUE = 0.01
"""A p-value this low needs no second look. It is below 5% since it must yet pass the control of false discoveries."""


class TwoStageTest:
    """It tests sets of edges against the task's floor, and against random directions that `generator` draws.

    `unseen_margin` is what the examples may miss of a feature that fires in few of them.
    """

    def __init__(self, runners: TaskRunners, generator: torch.Generator, unseen_margin: float) -> None:
        self._runners = runners
        self._test = runners.test
        self._task = runners.task
        self._generator = generator
        self._unseen_margin = unseen_margin

    def ablate(self, edge_sets: list[list[Edge]]) -> pd.DataFrame:
        """Ablate each set of edges together, and give a row of `COLUMNS` for each set."""
        changes = self._test.ablate([self._test.edges(edges) for edges in edge_sets])
        if self._task.reserve is None:
            return self._judge([self._test], edge_sets, changes, share=1)
        table = self._judge([self._test], edge_sets, changes, _FIRST_LOOK_SHARE)
        floor = self._task.floor
        negligible = (table["low"] > -floor) & (table["high"] < floor)
        settled = negligible | (table["high"] < -floor) | (table["p_value"] <= _SETTLED_P_VALUE)
        again = np.flatnonzero(~settled)
        if len(again):
            unsettled = [edge_sets[index] for index in again]
            reserve = self._runners.reserve
            on_reserve = reserve.ablate([reserve.edges(edges) for edges in unsettled])
            on_both = np.hstack([changes[again], on_reserve])
            second_look = self._judge([self._test, reserve], unsettled, on_both, 1 - _FIRST_LOOK_SHARE)
            table.loc[again] = second_look.set_axis(again)
        return table

    def _judge(
        self,
        runners: list[AblationRunner],
        edge_sets: list[list[Edge]],
        changes: Float[np.ndarray, "edit example"],
        share: float,
    ) -> pd.DataFrame:
        """A set that clears the floor must beat random directions too, so it gets the larger of the two p-values."""
        floor = self._task.floor
        sizes = np.concatenate([runner.examples.sizes for runner in runners])
        estimates = estimate(changes, sizes, share)
        clear = np.flatnonzero(estimates.low > floor)
        controls = [
            runner.ablate([runner.edges(edge_sets[index], self._generator) for index in clear]) for runner in runners
        ]
        excess = estimate(changes[clear] - np.hstack(controls), sizes, share)
        p_value = np.ones(len(edge_sets))
        p_value[clear] = np.maximum(estimates.p_above(floor)[clear], excess.p_above(0))
        fires = np.hstack([runner.fires for runner in runners])
        by_set = [fires[[feature for _, feature in edges]].any(0) for edges in edge_sets]
        rare = is_rare(np.array(by_set, bool).reshape(changes.shape))
        columns = estimates.effect, estimates.low, estimates.high, p_value, pd.array(rare, "boolean")
        table = pd.DataFrame(dict(zip(COLUMNS, columns, strict=True))).assign(floor=floor)
        return allow_for_unseen(table, self._unseen_margin)[COLUMNS]
