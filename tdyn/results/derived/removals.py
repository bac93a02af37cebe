"""What it costs to remove a feature from all of its components.

That is not the sum of its edges' effects. An early edge's effect includes that of the later edges which follow from it,
so the sum can be several times too large; where edges stand in for one another, it is far too small.
"""

import numpy as np
import pandas as pd
import xarray as xr

from tdyn.causal.significance import is_unseen
from tdyn.results.derived.effects import measured_steps

KEYS = ["task", "step", "feature"]


def feature_removals(
    effects: pd.DataFrame, feature_effects: pd.DataFrame, losses: pd.DataFrame, mask: xr.DataArray
) -> xr.Dataset:
    """Give the effect of removing each feature, by (task, step, feature).

    `effect` is NaN where it is not known, and `method` says how it is: `exact` by ablation, `gradient` by the screen of
    a feature's only edge, or `absent`, which is an effect of 0. `largest_edge` is the effect of the feature's edge that
    is furthest from 0, and is known at every measured step. `low` and `high` are the interval of `effect`; for several
    edges that were not ablated together, they are the best edge's low end and the sum of the high ends.
    """
    table = _from_edges(effects)
    ablated = feature_effects.set_index(KEYS)[["effect", "low", "high", "method"]]
    table.loc[ablated.index, ablated.columns] = ablated
    return on_grid(table, measured_steps(losses, mask), mask["feature"])


def _from_edges(effects: pd.DataFrame) -> pd.DataFrame:
    """Give a row of `feature_removals` for each present feature, from its edges alone."""
    by_size = effects.iloc[np.argsort(-effects["effect"].abs().to_numpy(), kind="stable")]
    # An interval of no width comes from a feature that never fired.
    blind = (is_unseen(by_size) | (by_size["low"] == by_size["high"])) & (by_size["method"] != "exact")
    edges = by_size.assign(blind=blind, harm=by_size["high"].clip(lower=0)).groupby(KEYS)
    largest = edges[["effect", "high", "method", "blind"]].first()
    alone = edges.size() == 1
    known = alone & ~largest["blind"]
    return pd.DataFrame(
        {
            "effect": largest["effect"].where(known),
            "low": edges["low"].max(),
            "high": largest["high"].where(alone, edges["harm"].sum()),
            "method": largest["method"].where(known),
            "largest_edge": largest["effect"],
        }
    )


def on_grid(table: pd.DataFrame, measured: xr.DataArray, features: xr.DataArray) -> xr.Dataset:
    """Lay out a table that is indexed by `KEYS`. A feature without a row is absent, and an unmeasured step is NaN."""
    axes = [measured["task"].values, measured["step"].values, features.values]
    grid, shape = pd.MultiIndex.from_product(axes), tuple(map(len, axes))
    rows = table.index.get_indexer(grid).reshape(shape)  # −1 where there is none, which takes what is appended
    arrays = {
        name: (KEYS, np.append(column.to_numpy(), "absent" if name == "method" else 0)[rows])
        for name, column in table.items()
    }
    return xr.Dataset(arrays, dict(zip(KEYS, axes, strict=True))).where(measured)
