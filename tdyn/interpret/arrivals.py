"""Finding the groups of edges that arrive together.

An edge's size is its strength times its feature's firing rate, which is about the share of its component's write that
it explains. A group's size is the sum over its edges. Times are indices of checkpoints, or lie between them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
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
_LEAST_SIZE = 0.08
"""A group must come to explain this share of one component's write. Smaller ones recur less, and are many."""
_LEAST_PART = 0.025
"""Further components join it with this share."""
_LEAST_ATTENDING = 0.005
"""This share is enough in a head that attends as the view says while its role doubles, which is evidence too."""
_BORNE_OUT = 0.25
"""The component's role must be this share of a group's size, or else the features only stand in for something else."""
_DOMAIN_LEAD = 1.5
"""A domain's features must gain this many times what the others do, or the change is not the domain's own."""
_MOST_DOMAIN_RATE = 0.1
"""They fire on at most this share of its tokens. Denser ones only say which text this is, and seldom recur."""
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
        coded = int(np.count_nonzero(np.diff(self.values.indptr)))
        return np.bincount(self.values.indices, minlength=self.values.shape[1]) / max(coded, 1)

    def size(
        self, components: Int[np.ndarray, " edge"] | int, features: Int[np.ndarray, " edge"]
    ) -> Float[np.ndarray, " step"]:
        """Give the size of a group of edges, on all the tokens."""
        return self.strength[:, components, features].clip(0) @ self.rate[features]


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
    edges: pd.DataFrame
    """A row has an edge's `component` as an index, its `feature`, and the `gain` in its size."""
    sizes: Float[np.ndarray, " step"]
    window: slice
    domain: str | None = None
    """With a domain, they are that domain's features whatever their labels, and sizes are on its tokens alone."""
    attends: bool = False
    """Whether its components are heads that attend to the view's token."""
    stands_alone: bool = True
    """One component's part that does not can only join another's."""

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
        components = range(len(self.layout.names)) if len(dictionary.strength) > 1 else ()
        parts = [part for component in components for part in _Search(self, dictionary, component).parts()]
        parts.sort(key=lambda part: -part.course.rise)
        arrivals = []
        while leader := next((part for part in parts if part.stands_alone), None):
            joins = [part is leader or self._belongs_with(leader, part) for part in parts]
            members = list(compress(parts, joins))
            parts = [part for part, joining in zip(parts, joins, strict=True) if not joining]
            edges = pd.concat([part.edges for part in members]).drop_duplicates(["component", "feature"])
            window = slice(min(part.window.start for part in members), max(part.window.stop for part in members))
            sizes = np.sum([part.sizes for part in members], axis=0)
            arrivals.append(replace(leader, edges=edges, sizes=sizes, window=window))
        return arrivals

    def _belongs_with(self, leader: Arrival, part: Arrival) -> bool:
        """Heads join heads, and MLPs join MLPs, except in a domain's group."""
        kinds = {
            (each.view, each.attends, each.domain or self.layout.components[each.edges["component"].iloc[0]].kind)
            for each in (leader, part)
        }
        if len(kinds) > 1 or abs(part.course.onset - leader.course.onset) > _TOGETHER:
            return False
        if leader.view != NO_VIEW:
            return True
        first, second = (each.gains_by("feature") for each in (leader, part))
        return bool((first * second).sum() >= _SAME_FEATURES * np.linalg.norm(first) * np.linalg.norm(second))


class _Search:
    """The search of one component. An edge's rise goes to the first group that claims it."""

    def __init__(self, finder: ArrivalFinder, dictionary: Dictionary, component: int) -> None:
        self._finder = finder
        self._dictionary = dictionary
        self._component = component
        self._name = finder.layout.names[component]
        strength = dictionary.strength[:, component].clip(0)
        steps, error = len(strength), dictionary.error[:, component]
        self._intervals = min(max(_LEAST_WINDOW, steps // _WINDOWS), steps - 1)
        self._windows = [slice(first, first + self._intervals + 1) for first in range(steps - self._intervals)]
        rises = [_doublings(strength[window], error[window], finder.threshold) for window in self._windows]
        self._gains: Float[np.ndarray, "window feature"] = np.stack(rises) * dictionary.rate
        self._unclaimed = self._gains.copy()

    def parts(self) -> Iterator[Arrival]:
        """The most telling groups go first: views that the head attends by, then domains, then the other views."""
        dictionary = self._dictionary
        by_view = dictionary.labels.groupby("kind").indices
        attended = [view for view in by_view if self._name in self._finder.attending.get(view, ())]
        for view in attended:
            yield from self._of_view(view, by_view[view], attends=True)
        for domain, features in dictionary.domains.groupby(dictionary.domains).indices.items():
            yield from self._of_domain(domain, features)
        for view in (view for view in by_view if view not in attended):
            yield from self._of_view(view, by_view[view], attends=False)

    def _of_view(self, view: str, features: Int[np.ndarray, " member"], attends: bool) -> Iterator[Arrival]:
        roles = self._finder.roles.sel(component=self._name)
        role = roles.sel(view=view).values if view in roles["view"] else np.full(len(roles), np.nan)
        for part in self._candidates(view, features, 1, _LEAST_ATTENDING if attends else _LEAST_PART):
            course = part.course
            before, after = role[course.base], role[int(np.ceil(course.end))]
            becomes_so = attends and after - before >= max(before, _LEAST_PART)
            if not after < _BORNE_OUT * course.rise and (becomes_so or course.rise >= _LEAST_PART):
                yield self._claim(replace(part, attends=attends, stands_alone=part.stands_alone or becomes_so))

    def _of_domain(self, domain: str, features: Int[np.ndarray, " member"]) -> Iterator[Arrival]:
        share = self._finder.domain_sizes[domain]
        own = self._gains[:, features].sum(1)
        elsewhere = (self._gains.sum(1) - own) / max(1 - share, 1e-9)
        sparse = features[self._dictionary.rate[features] <= _MOST_DOMAIN_RATE * share]
        for part in self._candidates("domain", sparse, share, _LEAST_PART):
            if own[part.window.start] / share >= _DOMAIN_LEAD * elsewhere[part.window.start]:
                yield self._claim(replace(part, domain=domain))

    def _candidates(
        self, view: str, features: Int[np.ndarray, " member"], token_share: float, least: float
    ) -> Iterator[Arrival]:
        """Sizes are over this share of the tokens."""
        gains = self._unclaimed[:, features] / token_share
        for chosen in _peaks(gains.sum(1), least, apart=self._intervals):
            rises = gains[chosen] > 0
            members = features[rises]
            edges = pd.DataFrame({"component": self._component, "feature": members, "gain": gains[chosen, rises]})
            sizes = self._dictionary.size(self._component, members) / token_share
            part = Arrival(view, edges, sizes, self._windows[chosen])
            if part.course.rise >= least:
                yield replace(part, stands_alone=part.course.rise >= _LEAST_SIZE)

    def _claim(self, part: Arrival) -> Arrival:
        first = part.window.start
        self._unclaimed[max(first - self._intervals + 1, 0) : first + self._intervals, part.edges["feature"]] = 0
        return part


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
