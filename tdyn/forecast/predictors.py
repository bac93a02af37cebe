"""What the learner is told of each edge. Nothing depends on how fast the run moves, so any transition can teach."""

import numpy as np

from tdyn.forecast.history import MEMORY, History

_NEIGHBOURS, _CANDIDATES = 20, 2048


def describe(
    history: History, origin: int, base_variance: np.ndarray, mix_change_variance: np.ndarray
) -> list[np.ndarray]:
    """Arrays that broadcast to [component, feature], from the checkpoints up to `origin` and the pace after it."""
    steps = np.maximum(origin - np.arange(MEMORY + 1), 0)
    level, threshold_weight = history.level[origin], history.threshold_weight[origin] + np.float32(1e-9)
    changes = -np.diff(history.level[steps], axis=0)
    sizes = np.array([np.average(np.abs(change), weights=threshold_weight) for change in changes])
    seen = sizes > 0
    changes /= np.where(seen, sizes, 1)[:, None, None]
    restless = np.abs(changes).sum(0) / max(seen.sum(), 1)

    scored = history.scored.astype(np.float32)
    shares = history.domain_shares.astype(np.float32)
    weights = shares * scored[:, None]
    neighbours = _similar_features(level, history.scored)

    def by_feature(values: np.ndarray) -> np.ndarray:
        return values.mean(0, keepdims=True)

    def by_component(values: np.ndarray) -> np.ndarray:
        return (values @ scored / max(scored.sum(), 1))[:, None]

    def by_domain(values: np.ndarray) -> np.ndarray:
        return (values @ weights / weights.sum(0).clip(1e-9)) @ shares.T

    def by_neighbours(values: np.ndarray) -> np.ndarray:
        return sum(values[:, column] for column in neighbours.T) / neighbours.shape[1]

    def near_threshold(values: np.ndarray, axis: int) -> np.ndarray:
        return np.average(values, axis=axis, weights=threshold_weight + 0.02 * scored + 1e-6, keepdims=True)

    # Only the jitter of the cutoff reverts. It is a smaller part of a change that was, or will be, a large one.
    jitter = min([np.median(base_variance) ** 0.5, *sizes[:3][seen[:3]]])
    reverting = [
        change * np.minimum(jitter / max(size, 1e-9), 1) * jitter / np.sqrt(base_variance + mix_change_variance + 1e-12)
        for change, size in zip(changes, sizes, strict=True)
    ]
    poolings = by_feature, by_component, by_domain, by_neighbours
    signed = [*reverting, *(pool(change) for pool in poolings for change in reverting[:2])]
    direction_changes = [np.log(history.direction_change[step] * (step > 0) + 1e-4) for step in steps[:3]]
    components = history.layout.components
    unsigned = [
        level,
        *(pool(level) for pool in poolings),
        level.max(0, keepdims=True),
        level.std(0, keepdims=True),
        np.log(history.error[origin] / np.exp(level) + 0.01),
        np.log(history.firing_rate.clip(1e-5)),
        np.log(restless + 0.1),
        *(np.log(each + 0.05) for each in (near_threshold(restless, 0), near_threshold(restless, 1))),
        np.log(by_neighbours(restless) + 0.05),
        np.log(near_threshold(np.abs(changes[0]), 1) + 0.01),
        *direction_changes,
        *(pool(np.sum(direction_changes, axis=0)) for pool in (by_feature, by_component)),
        np.array([[each.kind == "head"] for each in components], float),
        np.array([[each.layer / max(components[-1].layer, 1)] for each in components]),
    ]
    centred = [each - np.average(np.broadcast_to(each, level.shape), weights=threshold_weight) for each in unsigned]
    return [np.broadcast_to(each.astype(np.float32), level.shape) for each in (*signed, *centred)]


def _similar_features(level: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """[feature, neighbour]: those that the same components hold."""
    profiles = level - level.mean(0)
    profiles -= profiles.mean(1, keepdims=True)
    profiles /= np.linalg.norm(profiles, axis=0).clip(1e-9)
    candidates = np.argsort(~scored, kind="stable")[: max(min(scored.sum(), _CANDIDATES), 1)]
    distance = -profiles.T @ profiles[:, candidates]
    distance[candidates, np.arange(len(candidates))] = np.inf
    count = min(_NEIGHBOURS, len(candidates))
    return candidates[np.argpartition(distance, count - 1, axis=1)[:, :count]]
