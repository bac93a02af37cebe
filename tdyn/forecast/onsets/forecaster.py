"""Whether, when and where each role that is yet to form will do so."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from crosscoders import Layout
from tdyn.forecast.onsets.analogues import Analogues, first_onset
from tdyn.forecast.onsets.extrapolation import base_rate, extrapolate, fastest_growth
from tdyn.forecast.onsets.roles import Course, RoleHistory, RoleRun

_QUANTILES = 0.5, 0.1, 0.9
_LEAST_CHANCE_TO_DATE = 0.2
"""An onset that is less likely than this, however long the plan goes on, is given no step and no components."""
_COMPONENTS_NAMED = 2
_ROLE_FLOOR = 0.005
"""This is added to each component's role, so that where all are noise the pilots' places decide."""
_UNLIKE_PLACE = 0.15
"""A component of a kind or at a depth at which the role formed in no pilot keeps this much of its claim."""
_DEPTH_SPREAD = 0.5
"""Depth runs from 0 to 1, and runs differ in it about this much."""


class OnsetForecast(NamedTuple):
    view: str
    probability: float
    """This is the chance that the role forms by the last step that was asked for."""
    step: float
    """This is the median step of the onset if it comes, and `low` and `high` hold 80% of the chance."""
    low: float
    high: float
    components: tuple[str, ...]
    basis: str
    """It is `pilots`, `extrapolation`, or `base rate` where there is nothing else to go on."""
    domains: tuple[str, ...]
    """Training on these brings the onset nearer. With none, all training is taken to."""


class Teachers:
    """The pilots' roles. What they teach of a view is learned once, when it is first asked for."""

    def __init__(self, pilots: Sequence[RoleRun] = ()) -> None:
        self.pilots = pilots
        self._learned: dict[tuple[Hashable, ...], Analogues | None] = {}

    def with_view(self, view: str) -> list[RoleRun]:
        return [pilot for pilot in self.pilots if view in pilot.history.views]

    def comparable(self, course: Course, unit: str) -> Course:
        """Unless all the pilots' training is known in the run's own `unit`, all are compared by their steps."""
        return course if all(pilot.course.unit == unit for pilot in self.pilots) else course.in_steps()

    def analogues(self, view: str, views: Sequence[str], course: Course) -> Analogues | None:
        """Serve a run that has these views and such a course. It is None if the role formed in no pilot."""
        mix_known = bool(course.clock_by_domain)
        if (key := (view, *views, course.unit, mix_known)) not in self._learned:
            pilots = [RoleRun(history, self.comparable(own, course.unit)) for history, own in self.with_view(view)]
            other = [name for name in views if name != view and all(name in run.history.views for run in pilots)]
            formed = any(first_onset(pilot.history, view) for pilot in pilots)
            self._learned[key] = Analogues(view, pilots, other, mix_known) if formed else None
        return self._learned[key]


class OnsetForecaster:
    """It serves any plan from one cutoff, whose latest roles are `history`."""

    def __init__(self, history: RoleHistory, teachers: Teachers) -> None:
        self._history = history
        self._teachers = teachers

    def forecast(self, course: Course, last_step: int, held: Collection[str] = ()) -> list[OnsetForecast]:
        """`course` follows the plan far past the last step asked for. The components `held` cannot learn."""
        history, teachers = self._history, self._teachers
        run, cutoff = RoleRun(history.without(held), teachers.comparable(course, course.unit)), history.steps[-1]
        steps = np.union1d(course.steps[course.steps > cutoff], [cutoff, last_step]).astype(float)
        return [
            self._forecast_view(view, run, teachers.analogues(view, history.views, course), steps, last_step, held)
            for view in history.views
            if history.is_open(view)[-1]
        ]

    def _forecast_view(
        self,
        view: str,
        run: RoleRun,
        analogues: Analogues | None,
        steps: Float[np.ndarray, " point"],
        last_step: int,
        held: Collection[str],
    ) -> OnsetForecast:
        # Each pilot leaves less to the base rate.
        least = base_rate(run, steps) / (1 + len(self._teachers.with_view(view)))
        chance, basis, drive = least, "base rate", None
        if growth := fastest_growth(run, view):
            chance, basis, drive = extrapolate(run, steps, *growth), "extrapolation", growth[0]
        dated, shown_on = chance * bool(growth), drive
        if analogues:
            taught, trust = analogues.forecast(run, steps)
            dated = trust * taught + (1 - trust) * dated
            chance = trust * taught + (1 - trust) * chance
            if trust >= 0.5:
                basis, drive, shown_on = "pilots", analogues.drive, analogues.shown_on
        names = run.history.layout.names
        free = np.array([name not in held for name in names])
        claims = (run.history.where_driven(view, shown_on)[-1] + _ROLE_FLOOR) * _like_places(
            run.history.layout, analogues
        )
        components = tuple(names[index] for index in np.argsort(-claims, kind="stable") if free[index])
        # Other text may bring the role about too, in a way that neither its growth nor the pilots show.
        probability = float(np.interp(last_step, steps, np.maximum(chance, least))) * bool(components)
        if dated[-1] < _LEAST_CHANCE_TO_DATE or not components:
            return OnsetForecast(view, probability, np.nan, np.nan, np.nan, (), basis, tuple(drive or ()))
        step, low, high = (_first_reaching(steps, dated, quantile * dated[-1]) for quantile in _QUANTILES)
        named = components[:_COMPONENTS_NAMED]
        return OnsetForecast(view, probability, step, low, high, named, basis, tuple(drive or ()))


def _first_reaching(steps: Float[np.ndarray, " point"], chance: Float[np.ndarray, " point"], wanted: float) -> float:
    after = int((chance >= wanted).argmax())
    return float(np.interp(wanted, chance[after - 1 : after + 1], steps[after - 1 : after + 1]).round())


def _like_places(layout: Layout, analogues: Analogues | None) -> Float[np.ndarray, " component"]:
    """Say how like each component is, in kind and depth, to those in which the role first formed in the pilots."""
    likeness = []
    for (history, _), onset in analogues.formed if analogues else ():
        kind, depth = history.layout.components[onset.component].kind, _depths(history.layout)[onset.component]
        same_kind = np.array([component.kind == kind for component in layout.components])
        likeness.append(same_kind * np.exp(-(((_depths(layout) - depth) / _DEPTH_SPREAD) ** 2) / 2))
    return _UNLIKE_PLACE + np.mean(likeness or [np.zeros(len(layout.names))], axis=0)


def _depths(layout: Layout) -> Float[np.ndarray, " component"]:
    layers = np.array([component.layer for component in layout.components])
    return layers / layers.max().clip(1)
