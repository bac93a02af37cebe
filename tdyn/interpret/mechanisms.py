"""Mechanisms: arrivals with their names and steps, where they came from, and whether a second dictionary has them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.linalg import solve
from scipy.sparse import csr_array, hstack

from crosscoders.lineage import STEPS_APART
from crosscoders.sparse import cross_product
from crosscoders.tensors import CPU
from tdyn.config.views import NO_VIEW
from tdyn.interpret.arrivals import Arrival, Dictionary
from tdyn.interpret.views import listed
from tdyn.run_folder.pieces.fit import StoredFit

HEAD_NAMES = {
    "induction": "induction head",
    "previous": "previous-token head",
    "two back": "two-back head",
    "repeated": "duplicate-token head",
}
"""This is what a head is called if it attends to the view's token."""
_FEATURE_NAMES = {
    NO_VIEW: "features that no view describes",
    "domain": "features of the kind of text",
    "token": "features of the current token",
    "repeated": "features of repetition",
    "previous": "features of the previous token",
    "induction": "induction features",
    "two back": "features of the token two back",
    "next": "features of the next token",
    "attended": "features of the token attended to",
}
_COMPONENTS_NAMED, _HEADS_NAMED = 4, 8
"""A name gives this many components, or heads with a known job, and counts the rest. More would not fit a sentence."""
MOST = 0.5
"""To recur, this share of a mechanism's gain must lie in the other's components, and of its write in their span."""
_RIDGE = 1e-3
"""This share is added to the diagonal of AᵀA, so that collinear features can be regressed on."""

_COLUMNS = {
    "mechanism": "int64",
    "name": "str",
    "view": "str",
    "components": object,
    "features": object,
    "start": "int64",
    "onset": "int64",
    "end": "int64",
    "size": float,
    "attends": bool,
    "domain": "str",
    "origin": "str",
    "related": object,
    "faded": "Int64",
    "transient": bool,
    "known_until": "int64",
    "recurs": "boolean",
    "span": float,
}
_SIZES = {"mechanism": "int64", "step": "int64", "size": float}


class MechanismTables:
    """It makes the tables of one fit's arrivals. `events` are its lineage's. The `device` compares codes."""

    def __init__(
        self, fit: StoredFit, dictionary: Dictionary, events: pd.DataFrame, device: torch.device = CPU
    ) -> None:
        self._fit = fit
        self._dictionary = dictionary
        self._events = events
        self._device = device

    def tabulate(
        self, arrivals: Sequence[Arrival], second: tuple[csr_array, Sequence[Arrival]] | None, first_number: int = 0
    ) -> dict[str, pd.DataFrame]:
        """Number the arrivals in order of onset. `second` is an independent code with the arrivals found in it."""
        numbered = dict(enumerate(sorted(arrivals, key=lambda arrival: arrival.course.onset), first_number))
        rows, edges, sizes = [], [], []
        for number, arrival in numbered.items():
            row = {"mechanism": number} | self._describe(arrival) | self._origin(arrival)
            if second:
                values, others = second
                row["span"] = best_span(self._fit, Group.of(arrival), values, list(map(Group.of, others)), self._device)
                row["recurs"] = row["span"] >= MOST
            rows.append(row)
            for component, feature, gain in arrival.edges.sort_values("gain", ascending=False).itertuples(index=False):
                edges.append((number, self._fit.layout.names[component], feature, gain))
            sizes += self._size_rows(number, arrival.sizes)
        return {
            "mechanisms": _table(rows, _COLUMNS),
            "edges": _table(edges, {"mechanism": "int64", "component": "str", "feature": "int64", "gain": float}),
            "sizes": _table(sizes, _SIZES),
        }

    def is_among(self, arrival: Arrival, mechanisms: pd.DataFrame) -> bool:
        """Say whether one of these has its view and leading component, and was seen rising when it was half formed."""
        own = self._describe(arrival)
        alike = (mechanisms["view"] == own["view"]) & (mechanisms["domain"].fillna("") == (own["domain"] or ""))
        at_once = (mechanisms["start"] <= own["end"]) & (mechanisms["end"] >= own["start"])
        at_once &= mechanisms["known_until"] >= own["onset"]
        return any(own["components"][0] in components for components in mechanisms["components"][alike & at_once])

    def sizes_of(self, edges: pd.DataFrame, token_shares: pd.Series) -> pd.DataFrame:
        """Tabulate stored mechanisms' sizes at all the fit's steps. Each is over its share of the tokens."""
        rows = []
        for number, own in edges.groupby("mechanism"):
            components = own["component"].map(self._fit.layout.names.index).to_numpy(int)
            sizes = self._dictionary.size(components, own["feature"].to_numpy()) / token_shares[number]
            rows += self._size_rows(number, sizes)
        return _table(rows, _SIZES)

    def _size_rows(self, number: Any, sizes: Float[np.ndarray, " step"]) -> list[tuple[int, int, float]]:
        return [(number, step, size) for step, size in zip(self._fit.steps, sizes, strict=True)]

    def _describe(self, arrival: Arrival) -> dict[str, Any]:
        course, steps = arrival.course, self._fit.steps
        components = [self._fit.layout.names[index] for index in arrival.gains_by("component").index]
        times = np.interp([course.start, course.onset, course.end], np.arange(len(steps)), steps)
        return {
            "name": _name(arrival, components),
            "view": arrival.view,
            "components": components,
            "features": arrival.gains_by("feature").index.tolist(),
            **dict(zip(("start", "onset", "end"), times.round(), strict=True)),
            "size": course.rise,
            "attends": arrival.attends,
            "domain": arrival.domain,
            "faded": None if course.faded is None else steps[course.faded],
            "transient": course.transient,
            "known_until": steps[-1],
        }

    def _origin(self, arrival: Arrival) -> dict[str, Any]:
        """Say what happened to the features that bring most of the gain, and which features they split from."""
        course, steps, gains = arrival.course, self._fit.steps, arrival.gains_by("feature")
        held_before = self._dictionary.strength[course.base][:, gains.index].max(0) >= self._fit.settings.threshold
        origins = pd.Series(np.where(held_before, "spread", "undecided"), gains.index, object)
        last = min(int(np.ceil(course.end)) + STEPS_APART, len(steps) - 1)
        events = self._events[self._events["step"].between(steps[course.base], steps[last], inclusive="right")]
        events = events[events["feature"].isin(gains.index)]
        splits = events[events["kind"] == "split"]
        origins[splits["feature"].unique()] = "split"
        origins[events["feature"][events["kind"] == "birth"].unique()] = "new"
        origin = gains.groupby(origins).sum().idxmax()
        parents = splits["related"].explode().value_counts().index.tolist() if origin == "split" else []
        return {"origin": origin, "related": [int(parent) for parent in parents]}


class Group(NamedTuple):
    """This is what recurrence needs of a mechanism: its `edges` as an `Arrival` has them, and two times."""

    edges: pd.DataFrame
    onset: float
    end: float

    @classmethod
    def of(cls, arrival: Arrival) -> Self:
        return cls(arrival.edges, arrival.course.onset, arrival.course.end)


def best_span(
    fit: StoredFit, group: Group, values: csr_array, others: Sequence[Group], device: torch.device = CPU
) -> float:
    """Give the most of a group's write that the features span of one other group, in its components and steps.

    `values` is the others' code of the fit's tokens.
    """
    gains = group.edges.groupby("component")["gain"].sum()
    alike = [
        other
        for other in others
        if abs(other.onset - group.onset) <= STEPS_APART
        and gains[gains.index.isin(other.edges["component"])].sum() >= MOST * gains.sum()
    ]
    if not alike:
        return 0.0
    features = group.edges["feature"].unique()
    own, decoders = fit.code.token_latents.values[:, features], _decoders(fit, group, features)
    return max(share_spanned(own, decoders, values[:, other.edges["feature"].unique()], device) for other in alike)


def _decoders(fit: StoredFit, group: Group, features: Int[np.ndarray, " member"]) -> Float[np.ndarray, "member width"]:
    """Give its edges' decoders once it has formed, with each component's scaled to that one's variance."""
    index, blocks = int(np.ceil(group.end)), []
    for component, members in group.edges.groupby("component")["feature"]:
        directions = fit.directions(fit.steps[index], fit.layout.names[component], masked=False, residual=False)
        size = max(fit.arrays["scale"][index, component] * directions.shape[1] ** 0.5, 1e-30)
        blocks.append(directions[features] * np.isin(features, members)[:, None] / size)
    return np.hstack(blocks)


def share_spanned(
    code: csr_array, decoders: Float[np.ndarray, "feature width"], other: csr_array, device: torch.device = CPU
) -> float:
    """Give the share of the variance of the write, `code` @ `decoders`, that is a linear function of the other code."""
    both = hstack([code, other], format="csr", dtype=float)
    mean = both.mean(axis=0)
    covariance = cross_product(both, both, device).cpu().numpy() / both.shape[0] - np.outer(mean, mean)
    own, theirs = slice(code.shape[1]), slice(code.shape[1], None)
    among_theirs, cross = covariance[theirs, theirs], covariance[theirs, own] @ decoders
    weights = solve(among_theirs + np.diag(_RIDGE * among_theirs.diagonal() + 1e-30), cross, assume_a="pos")
    return float((weights * cross).sum() / max((covariance[own, own] @ decoders * decoders).sum(), 1e-30))


def _name(arrival: Arrival, components: list[str]) -> str:
    most = _HEADS_NAMED if arrival.attends else _COMPONENTS_NAMED
    named, more = components[:most], len(components) - most
    where = listed([*named, f"{more} more"] if more > 0 else named)
    if arrival.attends:
        return f"{HEAD_NAMES[arrival.view]}{'s' * (len(components) > 1)} {where}"
    if arrival.domain:
        return f"features of {arrival.domain} text in {where}"
    return f"{_FEATURE_NAMES.get(arrival.view, f'features of {arrival.view}')} in {where}"


def _table(rows: Sequence[Any], types: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(types)).astype(types)
