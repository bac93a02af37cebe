"""What two independent runs share. Their features cannot be matched one by one, but mechanisms and roles can."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tdyn.config.views import NO_VIEW
from tdyn.results.derived.effects import halfway_step
from tdyn.results.interpretation import lasting
from tdyn.results.run import Run

_LEAST_ROLE = 0.05
"""A component has a role if the view explains this share of its write at the last step."""
_SIDE = {"mechanism": "Int64", "name": "str", "components": object, "onset": "Int64", "size": float}
"""Each run gives these columns. The second run's start with `other_`."""

_Side = dict[str, Any]


def compare(run: Run | Path | str, other: Run | Path | str) -> pd.DataFrame:
    """Make a row for each mechanism and each role that both runs have, with its components and onset in each.

    Mechanisms are paired if they have the same view and domain, and the same sort of component. Where one run has more
    of a kind, they are paired by size, and its extra ones go with the other's smallest.
    """
    first, second = (each if isinstance(each, Run) else Run(each) for each in (run, other))
    rows = []
    for kind, gather in ("mechanism", _mechanisms), ("role", _roles):
        ours, theirs = dict(gather(first)), dict(gather(second))
        for key in filter(theirs.__contains__, ours):
            for own, their in zip_longest(ours[key], theirs[key]):
                their = {f"other_{name}": value for name, value in (their or theirs[key][-1]).items()}
                rows.append({"kind": kind, "view": key[0]} | (own or ours[key][-1]) | their)
    types = {"kind": "str", "view": "str"} | _SIDE | {f"other_{name}": dtype for name, dtype in _SIDE.items()}
    return pd.DataFrame(rows, columns=list(types)).astype(types)


def _mechanisms(run: Run) -> Iterator[tuple[Any, list[_Side]]]:
    """Give each kind's mechanisms, largest first. Nothing says that two which no view describes are alike."""
    table = lasting(run.mechanisms).sort_values(["attends", "size"], ascending=False, kind="stable")
    table = table[table["view"] != NO_VIEW]
    sorts = {component.name: component.kind for component in run.layout.components}
    place = table["domain"].fillna(table["components"].map(lambda components: sorts[components[0]]))
    for key, alike in table.groupby(["view", "attends", place], sort=False):
        yield key, alike[list(_SIDE)].to_dict("records")


def _roles(run: Run) -> Iterator[tuple[Any, list[_Side]]]:
    """A role has an onset, halfway from its first size to its last, only if it at least doubles."""
    roles = run.roles.dropna("step")
    for view in roles["view"].values.tolist():
        by_step = pd.DataFrame(roles.sel(view=view).to_pandas())
        final = by_step.iloc[-1].sort_values(ascending=False, kind="stable")
        if components := tuple(final.index[final >= _LEAST_ROLE]):
            sizes = by_step[list(components)].sum(axis=1)
            onset = halfway_step(sizes, sizes.iloc[0]) if sizes.iloc[-1] >= 2 * sizes.iloc[0] else np.nan
            yield (view,), [{"name": view, "components": components, "onset": onset, "size": sizes.iloc[-1]}]
