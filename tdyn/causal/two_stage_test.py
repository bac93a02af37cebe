"""Exact ablation in two looks: what the test examples leave unsettled is ablated on the reserve as well."""

from functools import cached_property

import numpy as np
import pandas as pd
import torch

from tdyn.causal.ablation import AblationRunner, Edge
from tdyn.causal.significance import estimate
from tdyn.causal.tasks import Task

COLUMNS = ["effect", "low", "high", "p_value"]
_FIRST_LOOK = 0.25
"""Its share of the error rate. The two looks' shares add up to 1, so looking twice flatters nothing."""
_SETTLED = 0.01


class TwoStageTest:
    def __init__(self, test: AblationRunner, task: Task, generator: torch.Generator) -> None:
        self._test, self._task, self._generator = test, task, generator

    @cached_property
    def _reserve(self) -> AblationRunner:
        assert self._task.reserve is not None
        return AblationRunner(self._test.hooked, self._test.dictionary, self._task.reserve, self._task.config.to)

    def ablate(self, sets: list[list[Edge]]) -> pd.DataFrame:
        """A row for each set of edges, taken out together."""
        changes = self._test.ablate([self._test.edges(each) for each in sets])
        if self._task.reserve is None:
            return self._judge([self._test], sets, changes, 1)
        table, floor = self._judge([self._test], sets, changes, _FIRST_LOOK), self._task.floor
        inside = (table["low"] > -floor) & (table["high"] < floor)
        again = np.flatnonzero(~(inside | (table["high"] < -floor) | (table["p_value"] <= _SETTLED)))
        if len(again):
            sets = [sets[index] for index in again]
            changes = np.hstack([changes[again], self._reserve.ablate([self._reserve.edges(each) for each in sets])])
            table.loc[again] = self._judge([self._test, self._reserve], sets, changes, 1 - _FIRST_LOOK).to_numpy()
        return table

    def _judge(
        self, runners: list[AblationRunner], sets: list[list[Edge]], changes: np.ndarray, share: float
    ) -> pd.DataFrame:
        """Those that clear the floor must beat random directions too."""
        sizes, floor = np.concatenate([runner.examples.sizes for runner in runners]), self._task.floor
        found = estimate(changes, sizes, share)
        clear, p_value = np.flatnonzero(found.low > floor), np.ones(len(sets))
        random = [runner.ablate([runner.edges(sets[index], self._generator) for index in clear]) for runner in runners]
        excess = estimate(changes[clear] - np.hstack(random), sizes, share)
        p_value[clear] = np.maximum(found.p_above(floor)[clear], excess.p_above(0))
        return pd.DataFrame(dict(zip(COLUMNS, (found.effect, found.low, found.high, p_value), strict=True)))
