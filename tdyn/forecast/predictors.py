"""What the network is told of each edge. Nothing depends on how fast the run moves, so any transition can teach."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from tdyn.forecast.history import MEMORY, History
from tdyn.forecast.volatility import Variance

_NEIGHBOURS = 20
"""A mean is taken over this many similar features. More would be less noisy, but less alike."""
_CANDIDATES = 2048
"""Neighbours are sought among this many features, so that the search is linear in the dictionary's size."""
_POOLED_LAGS = 2
"""This many of the latest changes are also averaged over related edges, at four columns each."""
_RECENT_LAGS = 3
"""This many of the latest checkpoints give their direction's change, and bound the cutoff's jitter."""

_Columns = dict[str, Float[np.ndarray, "..."]]
"""Named arrays that broadcast to [component, feature]."""


def edge_predictors(
    history: History, origin: int, variance: Variance
) -> dict[str, Float[np.ndarray, "component feature"]]:
    """Describe each edge by the checkpoints up to `origin`, and by the variance of the change that follows it.

    Recent changes of level keep their sign. Every other column is centred on the edges near the threshold. The small
    offsets inside the logs say where a column flattens out.
    """
    steps = np.maximum(origin - np.arange(MEMORY + 1), 0)
    level = history.level[origin]
    weight = history.threshold_weight[origin] + np.float32(1e-9)
    means = _RelatedMeans(history, level, weight)
    changes = -np.diff(history.level[steps], axis=0)
    sizes = np.array([np.average(np.abs(change), weights=weight) for change in changes])
    changes /= np.where(sizes > 0, sizes, 1)[:, None, None]

    signed = _change_columns(changes, sizes, variance, means)
    unsigned = (
        _level_columns(history, origin, means)
        | _movement_columns(changes, sizes, means)
        | _direction_columns(history, steps[:_RECENT_LAGS], means)
        | _component_columns(history)
    )
    centred = {
        name: column - np.average(np.broadcast_to(column, level.shape), weights=weight)
        for name, column in unsigned.items()
    }
    return {
        name: np.broadcast_to(column.astype(np.float32), level.shape) for name, column in (signed | centred).items()
    }


class _RelatedMeans:
    """Means of a value over the edges that are related to each edge in some way."""

    def __init__(
        self,
        history: History,
        level: Float[np.ndarray, "component feature"],
        threshold_weight: Float[np.ndarray, "component feature"],
    ) -> None:
        self._threshold_weight = threshold_weight
        self._scored = history.scored.astype(np.float32)
        self._shares = history.domain_shares.astype(np.float32)
        self._scored_shares = self._shares * self._scored[:, None]
        self._neighbours = _similar_features(level, history.scored)

    @property
    def by_relation(self) -> dict[str, Callable]:
        return {
            "feature": self.by_feature,
            "component": self.by_component,
            "domain": self.by_domain,
            "neighbours": self.by_neighbours,
        }

    def by_feature(self, values: Float[np.ndarray, "component feature"]) -> Float[np.ndarray, "1 feature"]:
        return values.mean(0, keepdims=True)

    def by_component(self, values: Float[np.ndarray, "component feature"]) -> Float[np.ndarray, "component 1"]:
        return (values @ self._scored / max(self._scored.sum(), 1))[:, None]

    def by_domain(self, values: Float[np.ndarray, "component feature"]) -> Float[np.ndarray, "component feature"]:
        return (values @ self._scored_shares / self._scored_shares.sum(0).clip(1e-9)) @ self._shares.T

    def by_neighbours(self, values: Float[np.ndarray, "component feature"]) -> Float[np.ndarray, "component feature"]:
        return sum(values[:, neighbour] for neighbour in self._neighbours.T) / self._neighbours.shape[1]

    def near_threshold(
        self, values: Float[np.ndarray, "component feature"], axis: int
    ) -> Float[np.ndarray, "#component #feature"]:
        """Average along an axis, mostly over the edges near the threshold but a little over every scored one."""
        weights = self._threshold_weight + 0.02 * self._scored + 1e-6
        return np.average(values, axis=axis, weights=weights, keepdims=True)


def _change_columns(
    changes: Float[np.ndarray, "lag component feature"],
    sizes: Float[np.ndarray, " lag"],
    variance: Variance,
    means: _RelatedMeans,
) -> _Columns:
    """Scale the latest changes by how much of each can revert. Each comes in units of its mean size, `sizes`."""
    # Only the jitter of the cutoff reverts. It is a smaller part of a change that was, or will be, a large one.
    recent_sizes = sizes[:_RECENT_LAGS]
    jitter = min([np.median(variance.base) ** 0.5, *recent_sizes[recent_sizes > 0]])
    reverting = {
        f"change_{lag}": change * np.minimum(jitter / max(size, 1e-9), 1) * jitter / np.sqrt(variance.total + 1e-12)
        for lag, (change, size) in enumerate(zip(changes, sizes, strict=True))
    }
    return reverting | {
        f"change_{lag}_by_{relation}": mean(reverting[f"change_{lag}"])
        for relation, mean in means.by_relation.items()
        for lag in range(_POOLED_LAGS)
    }


def _level_columns(history: History, origin: int, means: _RelatedMeans) -> _Columns:
    level = history.level[origin]
    return {
        "level": level,
        **{f"level_by_{relation}": mean(level) for relation, mean in means.by_relation.items()},
        "highest_level": level.max(0, keepdims=True),
        "level_spread": level.std(0, keepdims=True),
        "relative_error": np.log(history.error[origin] / np.exp(level) + 0.01),
        "firing_rate": np.log(history.firing_rate.clip(1e-5)),
    }


def _movement_columns(
    changes: Float[np.ndarray, "lag component feature"], sizes: Float[np.ndarray, " lag"], means: _RelatedMeans
) -> _Columns:
    """Say how much each edge has been moving in either direction, relative to all edges."""
    movement = np.abs(changes).sum(0) / max((sizes > 0).sum(), 1)
    return {
        "movement": np.log(movement + 0.1),
        "movement_by_feature": np.log(means.near_threshold(movement, 0) + 0.05),
        "movement_by_component": np.log(means.near_threshold(movement, 1) + 0.05),
        "movement_by_neighbours": np.log(means.by_neighbours(movement) + 0.05),
        "latest_movement_by_component": np.log(means.near_threshold(np.abs(changes[0]), 1) + 0.01),
    }


def _direction_columns(history: History, steps: Int[np.ndarray, " lag"], means: _RelatedMeans) -> _Columns:
    changes = [np.log(history.direction_change[step] * (step > 0) + 1e-4) for step in steps]
    total = np.sum(changes, axis=0)
    return {
        **{f"direction_change_{lag}": change for lag, change in enumerate(changes)},
        "direction_change_by_feature": means.by_feature(total),
        "direction_change_by_component": means.by_component(total),
    }


def _component_columns(history: History) -> _Columns:
    components = history.layout.components
    return {
        "is_head": np.array([[component.kind == "head"] for component in components], float),
        "depth": np.array([[component.layer / max(components[-1].layer, 1)] for component in components]),
    }


def _similar_features(
    level: Float[np.ndarray, "component feature"], scored: Bool[np.ndarray, " feature"]
) -> Int[np.ndarray, "feature neighbour"]:
    """Find each feature's neighbours, which are the scored features that the same components hold."""
    profiles = level - level.mean(0)
    profiles -= profiles.mean(1, keepdims=True)
    profiles /= np.linalg.norm(profiles, axis=0).clip(1e-9)
    candidates = np.argsort(~scored, kind="stable")[: max(min(scored.sum(), _CANDIDATES), 1)]
    distance = -profiles.T @ profiles[:, candidates]
    distance[candidates, np.arange(len(candidates))] = np.inf
    count = min(_NEIGHBOURS, len(candidates))
    return candidates[np.argpartition(distance, count - 1, axis=1)[:, :count]]
