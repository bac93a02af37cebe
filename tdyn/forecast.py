"""Forecasting a mask from a history and a plan. Both are plain arrays: nothing here can open a checkpoint.

Every model learns from the transitions inside the history. An edge is on when its measured strength is
at least the threshold, with no temporal prior, so that no forecaster shapes its own labels.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.isotonic import IsotonicRegression

TRANSITIONS = 6
"""How many of the latest ones are learned from."""
MEMORY = 2
"""How many checkpoints before the start of a transition its inputs reach."""
LEAST_RATE = 4e-4
"""Features that fire on fewer tokens than this are not scored."""
_MOST_ROWS = 400_000
_LEAST_SWITCHES = 200
_SURE = 1e-4


@dataclass(frozen=True)
class History:
    """The checkpoints up to and including the cutoff."""

    strength: np.ndarray
    """[step, component, feature], in units of the threshold."""
    error: np.ndarray
    firing_rate: np.ndarray
    """[feature]"""
    domain_shares: np.ndarray
    """[feature, domain]"""
    clock: np.ndarray
    """[step]: the training done so far."""
    clock_by_domain: np.ndarray
    """[step, domain]"""

    @property
    def scored(self) -> np.ndarray:
        return self.firing_rate >= LEAST_RATE


@dataclass(frozen=True)
class Plan:
    """The training that will have been done by the step to forecast, `horizon` checkpoints on."""

    horizon: int
    clock: float
    clock_by_domain: np.ndarray


def _origins(history: History, plan: Plan) -> np.ndarray:
    return np.arange(len(history.strength) - plan.horizon)[-TRANSITIONS:]


def _transitions(history: History, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Scored edges' strengths at the start of each transition, and whether they were on at its end."""
    strength, origins = history.strength[..., history.scored], _origins(history, plan)
    return strength[origins].ravel(), strength[origins + plan.horizon].ravel() >= 1


def markov(history: History, plan: Plan) -> np.ndarray:
    """[component, feature] from the mask at the cutoff alone."""
    before, after = _transitions(history, plan)
    off, on = ((after[was].sum() + 0.5) / (was.sum() + 1) for was in (before < 1, before >= 1))
    return np.where(history.strength[-1] >= 1, on, off)


def last_strength(history: History, plan: Plan) -> np.ndarray:
    """[component, feature] from the strength at the cutoff alone."""
    curve = IsotonicRegression(y_min=_SURE, y_max=1 - _SURE, out_of_bounds="clip").fit(*_transitions(history, plan))
    return curve.predict(history.strength[-1].ravel()).reshape(history.strength[-1].shape)


def can_learn(history: History, plan: Plan) -> bool:
    """With too few switches to learn from, trees would fit noise."""
    before, after = _transitions(history, plan)
    return bool(((before >= 1) != after).sum() >= _LEAST_SWITCHES and after.any() and not after.all())


def default(history: History, plan: Plan) -> np.ndarray:
    """[component, feature] by boosted trees, or by last strength where they cannot learn.

    A plan with less training than any transition learned from gets fewer switches, as a random walk would.
    """
    probability = (_boosted if can_learn(history, plan) else last_strength)(history, plan)
    origins, was = _origins(history, plan), history.strength[-1] >= 1
    least, planned = (
        (history.clock[origins + plan.horizon] - history.clock[origins]).min(),
        plan.clock - history.clock[-1],
    )
    if planned < least:
        probability = was + (probability - was) * (planned / least) ** 0.5
    return probability.clip(_SURE, 1 - _SURE)


def _boosted(history: History, plan: Plan) -> np.ndarray:
    origins, shape = _origins(history, plan), history.strength.shape[1:]
    live = np.flatnonzero(np.broadcast_to(history.firing_rate > 0, shape))
    chosen = np.random.default_rng(0).permutation(live)[: _MOST_ROWS // len(origins)]
    inputs, outcomes = [], []
    for origin in origins:
        end = origin + plan.horizon
        inputs.append(_describe(history, origin, history.clock[end], history.clock_by_domain[end])[chosen])
        outcomes.append(history.strength[end].ravel()[chosen] >= 1)
    trees = HistGradientBoostingClassifier(
        max_iter=120,
        max_leaf_nodes=12,
        min_samples_leaf=200,
        l2_regularization=10,
        early_stopping=False,
        random_state=0,
    ).fit(np.concatenate(inputs), np.concatenate(outcomes))
    present = _describe(history, len(history.strength) - 1, plan.clock, plan.clock_by_domain)
    return trees.predict_proba(present)[:, 1].reshape(shape)


def _describe(history: History, origin: int, clock: float, clock_by_domain: np.ndarray) -> np.ndarray:
    """[edge, input] from the checkpoints up to `origin`, and the training to come after it."""
    recent = np.log(history.strength[np.maximum(origin - np.arange(MEMORY + 1), 0)].clip(0.01))
    level, change = recent[0], recent[0] - recent[1]
    scored = change[:, history.scored]
    past = max(origin - 1, 0)
    coming = _share(history, clock_by_domain - history.clock_by_domain[origin], clock - history.clock[origin])
    so_far = _share(
        history,
        history.clock_by_domain[origin] - history.clock_by_domain[past],
        history.clock[origin] - history.clock[past],
    )
    inputs = [
        level,
        (recent[0] + recent[1]) / 2,
        recent.mean(0),
        change,
        level - recent[-1],
        recent.std(0),
        history.error[origin] / history.strength[origin].clip(0.01),
        change.mean(0),
        np.abs(change).mean(0),
        np.median(np.abs(scored), axis=1, keepdims=True),
        history.firing_rate,
        coming - so_far,
    ]
    return np.stack(np.broadcast_arrays(*inputs), axis=-1, dtype=np.float32).reshape(level.size, -1)


def _share(history: History, by_domain: np.ndarray, total: float) -> np.ndarray:
    """Each feature's exposure: the training mix, weighted by where the feature fires."""
    return (history.domain_shares @ by_domain / max(total, 1e-30)).round(3)


MODELS = {"probability": default, "markov": markov, "last_strength": last_strength}
"""By the column that each fills."""
