"""Changes: the features whose writes differ most between two checkpoints.

With s and s′ an edge's strength before and after, and θ the angle between its two directions, the edge has moved by

    d = s + s′ − 2 √(s s′) cos θ,

which is the squared distance between its two writes, in shares of the component's energy. A feature's `change` is

    (Σ d − drift · Σ (s + s′) + max(Σ (s′ − s), 0)) · (1 − kept / 2).

The sums are over components. `drift` is the median feature's Σ d / Σ (s + s′), and `kept` is the share of the tokens
that the feature promotes before which it still promotes after.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float

from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.labels import StoredLabels

_COMPONENTS_SHARE = 0.8
"""The components that are listed give this share of a feature's Σ d."""


def rank_changes(fit: StoredFit, labels: StoredLabels, before: int, after: int) -> pd.DataFrame:
    """Make a row for each feature that some component holds at either step, with the largest `change` first."""
    old, new = (fit.arrays["strength"][fit.steps.index(step)].clip(0) for step in (before, after))
    moved = (old + new - 2 * np.sqrt(old * new) * _cosines(fit, before, after)).clip(0)
    table = pd.DataFrame({"strength_before": old.sum(0), "strength_after": new.sum(0), "moved": moved.sum(0)})
    table = table[np.maximum(old, new).max(0) >= fit.settings.threshold]
    for side, step in ("before", before), ("after", after):
        promoted = labels.promoted(step)
        table[f"promotes_{side}"] = pd.Series(
            [promoted.get(feature, ()) for feature in table.index], table.index, object
        )

    total, rise = table["strength_after"] + table["strength_before"], table["strength_after"] - table["strength_before"]
    beyond_drift = table["moved"] - (table["moved"] / total).median() * total
    promoted_pairs = zip(table["promotes_before"], table["promotes_after"], strict=True)
    kept = np.array([len(set(first) & set(second)) / max(len(first), 1) for first, second in promoted_pairs])
    table = table.assign(
        change=(beyond_drift + rise.clip(lower=0)) * (1 - kept / 2),
        label=labels.labels["label"],
        components=[_leading(moved[:, feature], fit.layout.names) for feature in table.index],
    )
    columns = ["change", "label", "components", "promotes_before", "promotes_after"]
    table = table[[*columns, "strength_before", "strength_after", "moved"]].reset_index(names="feature")
    return table.sort_values("change", ascending=False, kind="stable", ignore_index=True)


def _cosines(fit: StoredFit, before: int, after: int) -> Float[np.ndarray, "component feature"]:
    cosines = []
    for name in fit.layout.names:
        old, new = (fit.directions(step, name, masked=False) for step in (before, after))
        lengths = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
        cosines.append(np.where((old == new).all(1), 1, (old * new).sum(1) / lengths.clip(1e-30)))
    return np.stack(cosines)


def _leading(moved: Float[np.ndarray, " component"], names: list[str]) -> tuple[str, ...]:
    order = np.argsort(-moved, kind="stable")
    enough = np.searchsorted(moved[order].cumsum(), _COMPONENTS_SHARE * moved.sum()) + 1
    return tuple(names[index] for index in order[:enough] if moved[index] > 0)
