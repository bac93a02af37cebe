"""Forecasts to beat. Each gives P(on), and all but `copy_last` are calibrated on the history's latest transitions."""

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float, Int, Real
from sklearn.isotonic import IsotonicRegression

from tdyn.forecast.history import SURE, TRANSITIONS, History

_MASKS_REMEMBERED = 3
"""Each further mask doubles the number of patterns whose frequencies must be counted."""


def base_rate(history: History, horizon: int) -> Float[np.ndarray, "component feature"]:
    """Give every edge the share of edges that are on."""
    return _by_frequency(history, horizon, np.zeros(history.strength.shape, np.int8))


def copy_last(history: History, horizon: int) -> Float[np.ndarray, "component feature"]:
    """Take the mask at the cutoff as a certainty."""
    return (history.strength[-1] >= 1).astype(float)


def markov(history: History, horizon: int) -> Float[np.ndarray, "component feature"]:
    """Forecast from the mask at the cutoff alone."""
    return _by_frequency(history, horizon, (history.strength >= 1).astype(np.int8))


def mask_history(history: History, horizon: int) -> Float[np.ndarray, "component feature"]:
    """Forecast from the last few masks, and fall back on `markov` for a pattern that has not been seen."""
    on = (history.strength >= 1).astype(np.int8)
    steps = np.arange(len(history))
    pattern = sum(on[np.maximum(steps - lag, 0)] << lag for lag in range(_MASKS_REMEMBERED))
    return _by_frequency(history, horizon, np.asarray(pattern), markov(history, horizon))


def last_strength(
    history: History, horizon: int, shift: Float[np.ndarray, "*shape"] | float = 0.0
) -> Float[np.ndarray, "component feature"]:
    """Forecast from the level at the cutoff alone, plus any `shift`, through an isotonic curve."""
    before, after = _transitions(history, horizon, history.level)
    if not len(before):
        return markov(history, horizon)
    curve = IsotonicRegression(y_min=SURE, y_max=1 - SURE, out_of_bounds="clip").fit(before, after)
    latest = (history.level[-1] + shift).astype(np.float32)
    return rearrange(curve.predict(latest.ravel()), "(component feature) -> component feature", component=len(latest))


def _transitions(
    history: History, horizon: int, states: Real[np.ndarray, "step component feature"]
) -> tuple[Real[np.ndarray, " row"], Bool[np.ndarray, " row"]]:
    """List the scored edges' states at the start of each transition, and whether they were on at its end."""
    gap = history.gap(horizon)
    origins = history.origins(gap)[-TRANSITIONS:]
    before = states[origins][..., history.scored].ravel()
    after = (history.strength[origins + gap] >= 1)[..., history.scored].ravel()
    return before, after


def _by_frequency(
    history: History,
    horizon: int,
    states: Int[np.ndarray, "step component feature"],
    unseen: Float[np.ndarray, "component feature"] | float = 0.5,
) -> Float[np.ndarray, "component feature"]:
    """Count how often edges in each state were on afterwards. `unseen` is added as one more observation."""
    before, after = _transitions(history, horizon, states)
    seen, on = (np.bincount(before, weights, 2**_MASKS_REMEMBERED)[states[-1]] for weights in (None, after))
    return (on + unseen) / (seen + 1)
