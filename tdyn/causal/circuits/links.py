"""What is measured of links for one task at one checkpoint: screen all, then patch the leading ones on other text."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from tdyn.causal.ablation import Removal
from tdyn.causal.circuits.paths import LINK, Link, PathPatcher
from tdyn.causal.significance import estimate

_FEATURES_PER_LINK = 3
"""This many of the features that a link carries are patched alone. Each costs as much as the link does."""
_NAMES = dict.fromkeys(LINK, "str")


def as_links(table: pd.DataFrame) -> list[Link]:
    return [Link(*row) for row in table[LINK].itertuples(index=False)]


def between_heads(table: pd.DataFrame) -> pd.Series:
    return table["source"].str.contains(".H", regex=False) & (table["via"] != "mlp")


def leading_links(screened: pd.DataFrame, count: int, targets: Sequence[str] = ()) -> list[Link]:
    """Choose `count` links between heads, `count` others, and the largest into each of the `targets`.

    The two sorts are ranked apart, because the first MLP feeds nearly everything, and would take every place.
    """
    ranked = screened[screened["screened"] > 0].sort_values("screened", ascending=False, kind="stable")
    by_sort = ranked.groupby(between_heads(ranked)).head(count)
    by_target = ranked[ranked["target"].isin(targets)].drop_duplicates("target")
    return as_links(pd.concat([by_sort, by_target]).drop_duplicates(LINK))


def patch_links(test: PathPatcher, patches: Sequence[tuple[Link, Removal]], floor: float) -> pd.DataFrame:
    """Make a row for each patch, with its `effect` and 95% interval.

    It is `confirmed` if it is above the floor when the patches share the error rate equally.
    """
    changes, sizes = test.patch(patches), test.runner.examples.sizes
    alone, together = estimate(changes, sizes), estimate(changes, sizes, share=1 / max(len(patches), 1))
    table = pd.DataFrame([link for link, _ in patches], columns=LINK).astype(_NAMES)
    return table.assign(effect=alone.effect, low=alone.low, high=alone.high, confirmed=together.low > floor)


def confirm_links(screened: pd.DataFrame, test: PathPatcher, links: Sequence[Link], floor: float) -> pd.DataFrame:
    """Add the exact effects of these links to the screen's table. The others get no `effect`."""
    exact = patch_links(test, [(link, test.removal(link.source)) for link in dict.fromkeys(links)], floor)
    table = screened.merge(exact, how="left", on=LINK)
    method = np.where(table["effect"].notna(), "exact", "gradient")
    table = table.assign(method=method, confirmed=table["confirmed"].eq(True)).astype({"method": "str"})
    return table.sort_values(["effect", "screened"], ascending=False, kind="stable", ignore_index=True)


def links_to_follow(final: pd.DataFrame) -> pd.DataFrame:
    """Keep each confirmed link of one step for just the task on which it matters most."""
    return final[final["confirmed"]].sort_values("effect", ascending=False, kind="stable").drop_duplicates(LINK)


def patch_features(screening: PathPatcher, test: PathPatcher, links: Sequence[Link], floor: float) -> pd.DataFrame:
    """Patch each link with its source restricted to one `feature`, for those that attribution ranks highest."""
    carried = []
    for link, shares in zip(links, screening.attribute(links), strict=True):
        leading = np.argsort(-shares, kind="stable")[:_FEATURES_PER_LINK]
        carried += [(link, int(feature)) for feature in leading if shares[feature] > 0]
    table = patch_links(test, [(link, test.removal(link.source, [feature])) for link, feature in carried], floor)
    return table.assign(feature=np.array([feature for _, feature in carried], np.int64))


def patch_mechanisms(
    test: PathPatcher, links: Sequence[Link], features: Mapping[tuple[int, str], list[int]], floor: float
) -> pd.DataFrame:
    """Patch each link with its source restricted to one `mechanism`. `features` are by (mechanism, component)."""
    carried = [(link, key) for link in links for key in features if key[1] == link.source]
    table = patch_links(test, [(link, test.removal(link.source, features[key])) for link, key in carried], floor)
    return table.assign(mechanism=np.array([mechanism for _, (mechanism, _) in carried], np.int64))
