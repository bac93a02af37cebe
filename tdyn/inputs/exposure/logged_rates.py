"""The learning rate at every step, from those that were logged at a few."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.optimize import least_squares

from tdyn.inputs.exposure.schedulers import Scheduler, fit_scheduler, still_warming_up

HELD = "its last rate held"
_DECAY_TOLERANCE = 0.02
"""A decay explains a log within this share of the peak rate. More would continue schedules of other kinds."""
_LINE_TOLERANCE = 0.02
"""Lines through the logged rates assume the least, so they stand where they are within this share of a scheduler."""
_FARTHEST_END = 100
"""A log says little of an end that lies more than this many times as far as its last step."""


def fill_in_rates(
    logged: pd.Series, at: Float[np.ndarray, " row"], steps: Float[np.ndarray, " row"], end: int, stretch: int
) -> tuple[Float[np.ndarray, " row"], str]:
    """Return the learning rate of rows that end at `steps`, and the words that say how it goes on past the log.

    Lines through the logged rates are read off at `at`. If the log shows a scheduler of `end` steps, that replaces
    them in each stretch of `stretch` steps whose sum they get wrong, as they do around the end of a warm-up.
    """
    rates, continuation = _joined_by_lines(logged, at, end)
    if len(logged) > 1 and still_warming_up(logged, end):
        return rates, f"{HELD}, though its warm-up may go on"
    scheduler = fit_scheduler(logged, end) if end else None
    if scheduler is None and still_warming_up(logged, end):
        return rates * np.minimum(at / logged.index[0], 1), f"{HELD}, though its warm-up may go on"
    if scheduler is None:
        return rates, continuation
    fitted = _through_logged(scheduler, logged, middles(steps))
    if not scheduler.warms_up:
        fitted = np.where(steps <= logged.idxmax(), rates, fitted)
    stretches = np.unique((steps - 1) // stretch, return_inverse=True)[1]
    joined_sums, fitted_sums = (np.bincount(stretches, each * np.diff(steps, prepend=0)) for each in (rates, fitted))
    wrong = np.abs(joined_sums - fitted_sums) > _LINE_TOLERANCE * fitted_sums
    continuation = HELD if scheduler.kind == "constant" else f"its {scheduler.kind} decay continued"
    return np.where(wrong[stretches], fitted, rates), continuation


def middles(steps: Float[np.ndarray, " row"]) -> Float[np.ndarray, " row"]:
    """Return the mean of the steps that each row describes."""
    return steps - (np.diff(steps, prepend=0) - 1) / 2


def likely_end(logged: pd.Series, last_step: int) -> int:
    """Estimate where the decay ends, for a log that does not say. It goes up to `last_step`, with or without rates."""
    falling = logged.loc[logged.index[logged == logged.max()][-1] :]
    falling = falling.iloc[1:] if len(falling) > 3 else falling  # the highest rate may be one of the warm-up
    ends = [last_step]
    if len(falling) > 1 and falling.iloc[-1] < falling.iloc[0]:
        zeros = _zeros(falling.index.to_numpy(float) / last_step, falling.to_numpy() / logged.max())
        ends += [round(zero * last_step) - lag for zero in zeros if zero < _FARTHEST_END for lag in (1, 0)]
    fits = [fit_scheduler(logged, end) for end in dict.fromkeys(ends) if end >= last_step]
    # A line fits any end if it may stop at a floor near the last rate, so that says nothing of the end.
    telling = [fit for fit in fits if fit and not (fit.kind == "linear" and fit.floor > logged.iloc[-1] / 2)]
    return min(telling, key=lambda fit: fit.miss).end if telling else last_step


def _zeros(steps: Float[np.ndarray, " step"], rates: Float[np.ndarray, " step"]) -> list[float]:
    """Return where a line through these falling rates reaches 0, and where a cosine does if there are enough."""
    by_line = float(steps[-1] + rates[-1] * (steps[-1] - steps[0]) / (rates[0] - rates[-1]))
    if len(steps) < 3:
        return [by_line]

    def misses(cosine: Float[np.ndarray, " 3"]) -> Float[np.ndarray, " step"]:
        peak, start, end = cosine
        return peak * np.cos(np.pi / 2 * (steps - start) / (end - start)) ** 2 - rates

    guess = steps[-1] * np.pi / 2 / np.arccos(np.sqrt(rates[-1]))
    return [by_line, float(least_squares(misses, [1, 0, guess], method="lm").x[2])]


def _through_logged(scheduler: Scheduler, logged: pd.Series, at: Float[np.ndarray, " at"]) -> Float[np.ndarray, " at"]:
    """Bend the scheduler's rates so that they pass through the logged ones, which an inexact fit misses."""
    steps = logged.index.to_numpy(float)
    misses = logged.to_numpy() - scheduler.rates(steps)
    bend = np.interp(at, np.r_[-1, steps, max(scheduler.end, steps[-1]) + 1], np.r_[0, misses, 0])
    return (scheduler.rates(at) + bend).clip(0)


def _joined_by_lines(
    logged: pd.Series, steps: Float[np.ndarray, " step"], end: int
) -> tuple[Float[np.ndarray, " step"], str]:
    """Join the logged rates by lines, with a warm-up that starts from 0.

    If the rates since the peak follow a linear or cosine decay to 0 at step `end`, that is continued, whatever came
    before the peak. Otherwise the last rate is held.
    """
    rates = np.interp(steps, logged.index, logged)
    if logged.idxmax() > logged.index[0] > 0:
        rates = np.where(steps < logged.index[0], rates * steps / logged.index[0], rates)
    falling = logged.loc[logged.idxmax() :]
    falling_steps = falling.index.to_numpy(float)
    last_logged = logged.index[-1]
    if len(falling) < 2 or end <= last_logged or falling.iloc[-1] == falling.iloc[0]:
        return rates, HELD

    def decay(kind: str, at: Float[np.ndarray, " at"] | float) -> Float[np.ndarray, " at"] | float:
        remaining = np.maximum(end - at, 0) / (end - falling_steps[0])
        return remaining if kind == "linear" else np.sin(np.pi / 2 * remaining) ** 2

    relative_rates = falling / falling.iloc[0]
    errors = {kind: np.abs(decay(kind, falling_steps) - relative_rates).max() for kind in ("linear", "cosine")}
    best = min(errors, key=lambda kind: errors[kind])
    if errors[best] > _DECAY_TOLERANCE:
        return rates, HELD
    continued = falling.iloc[-1] * decay(best, steps) / decay(best, falling_steps[-1])
    return np.where(steps > last_logged, continued, rates), f"its {best} decay continued"
