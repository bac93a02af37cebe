"""Changes: the features whose writes differ most between two checkpoints.

With s and s′ an edge's strength before and after, and θ the angle between its two directions, the edge has moved by

    d = s + s′ − 2 √(s s′) cos θ,

which is the squared distance between its two writes, in shares of the component's energy. A feature's `change` is

    (Σ d − drift · Σ (s + s′) + max(Σ (s′ − s), 0)) · (1 − kept / 2).

The sums are over components. `drift` is the median feature's Σ d / Σ (s + s′), and `kept` is the share of the tokens
that the feature promotes before which it still promotes after.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.labels import StoredLabels

_COMPONENTS_SHARE = 0.8
"""The components that are listed give this share of a feature's Σ d."""

StepPair = tuple[int, int]


def rank_changes(
    fit: StoredFit, labels: StoredLabels, pairs: Sequence[StepPair], count: int | None = None
) -> dict[StepPair, pd.DataFrame]:
    """For each pair of steps, rank the features that some component holds at either, and keep the first `count`."""
    promoted = {step: labels.promoted(step).to_dict() for step in _steps_in(pairs)}
    words = labels.labels["label"].to_numpy()
    return {
        pair: _rank(fit, pair, moved, promoted, words, count)
        for pair, moved in zip(pairs, edge_movements(fit, pairs), strict=True)
    }


def edge_movements(fit: StoredFit, pairs: Sequence[StepPair]) -> Float[np.ndarray, "pair component feature"]:
    """Give each edge's d. A checkpoint's directions are read once, however many pairs it is in."""
    moved = np.empty((len(pairs), *fit.arrays["strength"].shape[1:]), fit.arrays["strength"].dtype)
    for component, name in enumerate(fit.layout.names):
        directions = {step: fit.directions(step, name, masked=False) for step in _steps_in(pairs)}
        lengths = {step: np.linalg.norm(each, axis=1) for step, each in directions.items()}
        for index, (before, after) in enumerate(pairs):
            products = np.einsum("fw,fw->f", directions[before], directions[after])
            same = (directions[before] == directions[after]).all(1)
            cosine = np.where(same, 1, products / (lengths[before] * lengths[after]).clip(1e-30))
            old, new = (fit.arrays["strength"][fit.steps.index(step), component].clip(0) for step in (before, after))
            moved[index, component] = (old + new - 2 * np.sqrt(old * new) * cosine).clip(0)
    return moved


def _steps_in(pairs: Sequence[StepPair]) -> set[int]:
    return {step for pair in pairs for step in pair}


def _rank(
    fit: StoredFit,
    pair: StepPair,
    moved: Float[np.ndarray, "component feature"],
    promoted: Mapping[int, Mapping[int, tuple[str, ...]]],
    words: np.ndarray,
    count: int | None,
) -> pd.DataFrame:
    old, new = (fit.arrays["strength"][fit.steps.index(step)].clip(0) for step in pair)
    held = np.flatnonzero(np.maximum(old, new).max(0) >= fit.settings.threshold)
    before, after, distance = (each.sum(0)[held] for each in (old, new, moved))
    promotes_before, promotes_after = ([promoted[step].get(feature, ()) for feature in held.tolist()] for step in pair)

    drift = np.median(distance / (before + after)) if len(held) else 0
    promoted_pairs = zip(promotes_before, promotes_after, strict=True)
    kept = np.array([len(set(first) & set(second)) / max(len(first), 1) for first, second in promoted_pairs])
    change = (distance - drift * (before + after) + (after - before).clip(0)) * (1 - kept / 2)
    order = np.argsort(-change, kind="stable")[:count]
    components = [leading_components(moved[:, feature], fit.layout.names) for feature in held[order]]
    return pd.DataFrame(
        {
            "feature": held[order],
            "change": change[order],
            "label": pd.Series(words[held[order]], dtype="str"),
            "components": pd.Series(components, dtype=object),
            "promotes_before": pd.Series([promotes_before[index] for index in order], dtype=object),
            "promotes_after": pd.Series([promotes_after[index] for index in order], dtype=object),
            "strength_before": before[order],
            "strength_after": after[order],
            "moved": distance[order],
        }
    )


def leading_components(moved: Float[np.ndarray, " component"], names: list[str]) -> tuple[str, ...]:
    """Name the components that give most of the movement, the largest first."""
    order = np.argsort(-moved, kind="stable")
    enough = np.searchsorted(moved[order].cumsum(), _COMPONENTS_SHARE * moved.sum()) + 1
    return tuple(names[index] for index in order[:enough] if moved[index] > 0)
