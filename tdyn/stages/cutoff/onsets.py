"""Onset forecasts as tables: from roles and exposure to the arrays that the forecaster sees, and to what came of it."""

import numpy as np
import pandas as pd
import xarray as xr

from crosscoders import Layout
from tdyn.forecast.onsets.forecaster import OnsetForecaster, Teachers
from tdyn.forecast.onsets.roles import Course, RoleHistory, find_onset
from tdyn.run_folder.pieces.forecasts import ONSET_COLUMNS
from tdyn.run_folder.pieces.labels import WHOLE_PROBE
from tdyn.stages.cutoff.request import TrainingPlan

_FURTHEST = 10
"""An onset is dated up to this many times the steps so far, or up to the last step asked for if that is later."""
_POINTS = 400
"""The past and the future are each followed at this many steps."""


def role_history(roles: xr.DataArray, layout: Layout) -> RoleHistory:
    """`roles` has the axes (step, text, component, view)."""
    by_domain = roles.drop_sel(text=WHOLE_PROBE)
    domains = [domain.lower() for domain in by_domain["text"].values.tolist()]
    whole, views = roles.sel(text=WHOLE_PROBE).values, roles["view"].values.tolist()
    return RoleHistory(layout, views, domains, roles["step"].values, whole, by_domain.values)


def course_of(clocks: pd.DataFrame, unit: str) -> Course:
    """`clocks` is `Exposure.clocks`. Nothing has been trained at step 0, whether or not that has a row."""
    clocks = clocks.reindex(clocks.index.union([0]), fill_value=0.0)
    by_domain = clocks.iloc[:, 1:] if clocks.iloc[:, 1:].to_numpy().any() else {}
    return Course(
        clocks.index.to_numpy(),
        clocks.iloc[:, 0].to_numpy(),
        {name: by_domain[name].to_numpy() for name in by_domain},
        unit,
    )


class OnsetTables:
    """It forecasts onsets from one cutoff's roles."""

    def __init__(self, history: RoleHistory, teachers: Teachers) -> None:
        self._history = history
        self._cutoff = int(history.steps[-1])
        self._forecaster = OnsetForecaster(history, teachers)

    def _course(self, plan: TrainingPlan, last_step: int) -> Course:
        cutoff, exposure = self._cutoff, plan.exposure
        future = cutoff + np.linspace(0, 1, _POINTS) ** 2 * (max(_FURTHEST * cutoff, last_step) - cutoff)
        steps = np.unique(np.r_[np.linspace(0, cutoff, _POINTS), self._history.steps, future, last_step].astype(int))
        clocks = exposure.clocks(steps.tolist(), exposure.domains)
        if plan.added and exposure.domains:
            since = (clocks - clocks.loc[cutoff]).clip(lower=0) * plan.added.share
            clocks[exposure.domains] -= since[exposure.domains]
            for domain, share in plan.added.domain_shares.items():
                clocks[domain] = clocks.get(domain, 0) + share * since.iloc[:, 0]
        return course_of(clocks, exposure.unit)

    def forecast(self, plan: TrainingPlan, by: int) -> pd.DataFrame:
        """Make a row for each role that is yet to form, with the chance that it does `by` a step."""
        rows = [
            said._asdict() | {"by": by, "role": self._history.of(said.view)[-1].max()}
            for said in self._forecaster.forecast(self._course(plan, by), by, [*plan.frozen, *plan.ablated])
        ]
        return pd.DataFrame(rows, columns=list(ONSET_COLUMNS)).astype(ONSET_COLUMNS)


def with_outcomes(said: pd.DataFrame, cutoff: int, later: xr.DataArray) -> pd.DataFrame:
    """Add whether each role `formed`, its `onset` and its `component`, from the roles after the cutoff.

    `later` has the axes (step, component, view), and ends at the step by which the chances were given.
    """
    said = said[said["view"].isin(later["view"].values)]
    names, steps = later["component"].values.tolist(), np.r_[cutoff, later["step"].values]
    onsets = [
        find_onset(steps, np.vstack([np.full(len(names), role), later.sel(view=view).values]))
        for view, role in zip(said["view"], said["role"], strict=True)
    ]
    return said.assign(
        cutoff=cutoff,
        formed=np.array([onset is not None for onset in onsets], bool),
        onset=np.array([round(onset.step) if onset else np.nan for onset in onsets], float),
        component=pd.array([onset and names[onset.component] for onset in onsets], "str"),
    )
