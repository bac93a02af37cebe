"""Finding the groups of edges that arrive together.

An edge's size is its strength times its feature's firing rate, which is about the share of its component's write that
it explains. A group's size is the sum over its edges. Times are indices of checkpoints, or lie between them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from crosscoders import Layout
from tdyn.config.views import NO_VIEW

_LEAST_WINDOW, _WINDOWS = 3, 8
"""An arrival takes at most this many intervals, or one part in this many of a long series. Slower change is drift."""
_CLEAR = 4.0
"""An edge must rise by this many standard errors. Fewer would add up the noise of thousands of edges."""
_LEAST_SIZE = 0.06
"""A group must come to explain this share of one component's write. Smaller ones recur less, and are many."""
_LEAST_PART = 0.025
"""Further components join it with this share."""
_LEAST_ATTENDING = 0.01
"""This share is enough in a head that attends as the view says, since that is evidence of its own."""
_BORNE_OUT = 0.25
"""The component's role must be this share of a group's size, or else the features only stand in for something else."""
_TOGETHER = 1.0
"""Components' parts are of one group if their onsets are this near to that of the largest."""
_SAME_FEATURES = 0.25
"""With no view to unite them, two parts must also have this cosine between their features' gains."""


@dataclass(frozen=True)
class Dictionary:
    """What is needed of one fit."""

    values: csr_array
    """The axes are [token, feature]."""
    strength: Float[np.ndarray, "step component feature"]
    error: Float[np.ndarray, "step component feature"]
    labels: pd.DataFrame
    domains: pd.Series
    """It has each feature's domain, or NaN."""

    @cached_property
    def rate(self) -> Float[np.ndarray, " feature"]:
        coded = np.count_nonzero(np.diff(self.values.indptr))
        return np.bincount(self.values.indices, minlength=self.values.shape[1]) / max(coded, 1)


class Course(NamedTuple):
    """How a size rises from its least in a window to the size at which it settles."""

    base: int
    """The rise begins here."""
    start: float
    """A tenth of the rise is made here."""
    onset: float
    """Half of the rise is made here."""
    end: float
    """Nine tenths are made here."""
    rise: float
    faded: int | None
    """This is the first later checkpoint with under half of the rise, if there is one."""

    @classmethod
    def of(cls, sizes: Float[np.ndarray, " step"], window: slice) -> Self:
        """The rise may go on for as long again after the window, unless the size falls back first."""
        within = sizes[window]
        top = window.start + int((within - np.minimum.accumulate(within)).argmax())
        base = window.start + int(sizes[window.start : top + 1].argmin())
        risen = sizes - sizes[base]
        following = risen[top : window.stop + len(within) - 1]
        rise = float(following[np.minimum.accumulate(following) >= risen[top] / 2].max())

        def crossing(share: float) -> float:
            after = base + 1 + int((risen[base + 1 :] >= share * rise).argmax())
            return float(np.interp(share * rise, risen[after - 1 : after + 1], [after - 1, after]))

        onset = crossing(0.5)
        fallen = np.flatnonzero((risen < rise / 2) & (np.arange(len(risen)) > onset))
        return cls(base, crossing(0.1), onset, crossing(0.9), rise, int(fallen[0]) if len(fallen) else None)

    @property
    def transient(self) -> bool:
        return self.faded is not None and bool(self.faded - np.ceil(self.onset) <= 1)


@dataclass(frozen=True)
class Arrival:
    """Some edges whose features have labels of one kind, and whose strengths double within a window."""

    view: str
    domain: str | None
    """With a domain, they are that domain's features whatever their labels, and sizes are on its tokens alone."""
    edges: pd.DataFrame
    """A row has an edge's `component` as an index, its `feature`, and the `gain` in its size."""
    sizes: Float[np.ndarray, " step"]
    window: slice
    attends: bool
    """Whether its components are heads that attend to the view's token."""

    @cached_property
    def course(self) -> Course:
        return Course.of(self.sizes, self.window)

    def gains_by(self, column: str) -> pd.Series:
        """Total the gains by `component` or by `feature`, with the largest first."""
        return self.edges.groupby(column)["gain"].sum().sort_values(ascending=False, kind="stable")


@dataclass(frozen=True)
class ArrivalFinder:
    """It holds what does not depend on the dictionary."""

    layout: Layout
    threshold: float
    roles: xr.DataArray
    """The axes are (step, component, view). It is NaN at a step that was not measured."""
    domain_sizes: Mapping[str, float]
    """Each domain has this share of the tokens."""
    attending: Mapping[str, list[str]]
    """For some views, these heads attend to the view's token."""

    def find(self, dictionary: Dictionary) -> list[Arrival]:
        """Find the groups within each component, and then join those that match, from the largest down."""
        parts = [part for component in range(len(self.layout.names)) for part in self._parts(dictionary, component)]
        parts.sort(key=lambda part: -part.course.rise)
        arrivals = []
        while leader := next((part for part in parts if part.attends or part.course.rise >= _LEAST_SIZE), None):
            joins = [part is leader or self._belongs_with(leader, part) for part in parts]
            members = [part for part, joining in zip(parts, joins, strict=True) if joining]
            parts = [part for part, joining in zip(parts, joins, strict=True) if not joining]
            edges = pd.concat([part.edges for part in members], ignore_index=True)
            window = slice(min(part.window.start for part in members), max(part.window.stop for part in members))
            sizes = np.sum([part.sizes for part in members], axis=0)
            arrivals.append(
                Arrival(
                    leader.view,
                    leader.domain,
                    edges.drop_duplicates(["component", "feature"]),
                    sizes,
                    window,
                    leader.attends,
                )
            )
        return arrivals

    def _parts(self, dictionary: Dictionary, component: int) -> Iterator[Arrival]:
        strength, name = dictionary.strength[:, component].clip(0), self.layout.names[component]
        steps = len(strength)
        length = min(max(_LEAST_WINDOW, steps // _WINDOWS), steps - 1) + 1
        windows = [slice(first, first + length) for first in range(steps - length + 1)]
        error = dictionary.error[:, component]
        gains = np.stack([_doublings(strength[window], error[window], self.threshold) for window in windows])
        unclaimed = np.ones(gains.shape, bool)

        def search(view: str, domain: str | None, features: Int[np.ndarray, " member"]) -> Iterator[Arrival]:
            rate = dictionary.rate[features] / (self.domain_sizes[domain] if domain else 1)
            own = gains[:, features] * unclaimed[:, features] * rate
            attends = name in self.attending.get(view, ())
            least = _LEAST_ATTENDING if attends else _LEAST_PART
            for chosen in _peaks(own.sum(1), least, apart=length - 1):
                rises = own[chosen] > 0
                edges = pd.DataFrame({"component": component, "feature": features[rises], "gain": own[chosen, rises]})
                sizes = strength[:, features[rises]] @ rate[rises]
                part = Arrival(view, domain, edges, sizes, windows[chosen], attends)
                if part.course.rise >= least and not self._role(part, name) < _BORNE_OUT * part.course.rise:
                    yield part

        for view, features in dictionary.labels.groupby("kind").indices.items():
            for part in search(view, None, features):
                yield part
                first = part.window.start
                unclaimed[max(first - length + 2, 0) : first + length - 1, features] = False
        for domain, features in dictionary.domains.groupby(dictionary.domains).indices.items():
            yield from search("domain", domain, features)

    def _role(self, part: Arrival, component: str) -> float:
        """It is NaN where there is no such role to set against the part."""
        if part.domain or part.view not in self.roles["view"]:
            return np.nan
        return float(self.roles.sel(component=component, view=part.view)[int(np.ceil(part.course.end))])

    def _belongs_with(self, leader: Arrival, part: Arrival) -> bool:
        kinds = {
            (each.view, each.domain, each.attends, self.layout.components[each.edges["component"].iloc[0]].kind)
            for each in (leader, part)
        }
        if len(kinds) > 1 or abs(part.course.onset - leader.course.onset) > _TOGETHER:
            return False
        first, second = (each.gains_by("feature") for each in (leader, part))
        alike = (first * second).sum() >= _SAME_FEATURES * np.linalg.norm(first) * np.linalg.norm(second)
        return bool(alike) or leader.view != NO_VIEW


def _doublings(
    strength: Float[np.ndarray, "step feature"], error: Float[np.ndarray, "step feature"], threshold: float
) -> Float[np.ndarray, " feature"]:
    """Give each edge's greatest rise over these steps if that clearly doubles it and ends above the threshold, or 0."""
    least = np.minimum.accumulate(strength)
    noise = np.hypot(error, np.maximum.accumulate(np.where(strength == least, error, 0)))
    doubled = (strength >= np.maximum(threshold, 2 * least)) & (strength - least > _CLEAR * noise)
    return np.where(doubled, strength - least, 0).max(0)


def _peaks(gains: Float[np.ndarray, " window"], least: float, apart: int) -> list[int]:
    """Choose the windows that gain enough, and at least as much as every window that overlaps them."""
    chosen: list[int] = []
    for window in np.argsort(-gains, kind="stable").tolist():
        nearby = gains[max(window - apart + 1, 0) : window + apart]
        if gains[window] >= max(least, nearby.max()) and all(abs(window - other) >= apart for other in chosen):
            chosen.append(window)
    return chosen
