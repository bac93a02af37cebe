"""Forecasts to beat. Each gives [component, feature], and is calibrated on the latest transitions in the history."""

import numpy as np
from sklearn.isotonic import IsotonicRegression

from tdyn.forecast.history import SURE, TRANSITIONS, History

_MASKS_REMEMBERED = 3


def base_rate(history: History, horizon: int) -> np.ndarray:
    """The same for every edge."""
    return _by_frequency(history, horizon, np.zeros(history.strength.shape, np.int8))


def copy_last(history: History, horizon: int) -> np.ndarray:
    return (history.strength[-1] >= 1).astype(float)


def markov(history: History, horizon: int) -> np.ndarray:
    """From the mask at the cutoff alone."""
    return _by_frequency(history, horizon, (history.strength >= 1).astype(np.int8))


def mask_history(history: History, horizon: int) -> np.ndarray:
    """From the last few masks."""
    on, steps = (history.strength >= 1).astype(np.int8), np.arange(len(history))
    pattern = sum(on[np.maximum(steps - lag, 0)] << lag for lag in range(_MASKS_REMEMBERED))
    return _by_frequency(history, horizon, np.asarray(pattern), markov(history, horizon))


def last_strength(history: History, horizon: int) -> np.ndarray:
    """From the strength at the cutoff alone."""
    before, after = _transitions(history, horizon, history.strength)
    if not len(before):
        return markov(history, horizon)
    curve = IsotonicRegression(y_min=SURE, y_max=1 - SURE, out_of_bounds="clip").fit(before, after)
    return curve.predict(history.strength[-1].ravel()).reshape(history.strength[-1].shape)


def _transitions(history: History, horizon: int, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scored edges' states at the start of each transition, and whether they were on at its end."""
    gap = history.gap(horizon)
    origins = history.origins(gap)[-TRANSITIONS:]
    return states[origins][..., history.scored].ravel(), (history.strength[origins + gap] >= 1)[
        ..., history.scored
    ].ravel()


def _by_frequency(history: History, horizon: int, states: np.ndarray, unseen: np.ndarray | float = 0.5) -> np.ndarray:
    before, after = _transitions(history, horizon, states)
    seen, on = (np.bincount(before, weights, 2**_MASKS_REMEMBERED)[states[-1]] for weights in (None, after))
    return (on + unseen) / (seen + 1)
