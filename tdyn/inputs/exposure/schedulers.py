"""Recognising one of transformers' learning-rate schedulers from the few rates that a log holds.

Each rises linearly from 0 to a peak, and then decays to a floor. The warm-up is a whole number of steps and a logged
rate is exact, so two rates tell the schedulers apart. Where even that leaves a choice, the peak is taken to be a number
that a person would type.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int


class _Form(NamedTuple):
    """A decay, with a floor that is a share of the peak, a fixed rate, or free to be fitted."""

    kind: str
    floor_share: float = 0.0
    floor_rate: float = 0.0
    free_floor: bool = False


_FORMS = [
    _Form("constant"),
    _Form("linear"),
    _Form("cosine"),
    _Form("inverse square root"),
    _Form("linear", floor_rate=1e-7),
    _Form("cosine", floor_share=0.1),
    _Form("linear", free_floor=True),
    _Form("cosine", free_floor=True),
]
"""Of two that fit equally well, the earlier is taken. The fixed floors are `polynomial`'s default and the usual one."""
_DEFAULT_TIMESCALE = 10_000
"""transformers gives this timescale to an inverse square root with no warm-up."""
_EXACT = 1e-12
"""A miss below this share of the peak is the rounding of double precision."""
_ROUNDED = 1e-6
"""An inexact peak counts as typed within this share, since TensorBoard keeps rates in single precision."""
_MOST_MISS = 0.02
"""An inexact fit may miss by this share of the fall so far. That allows for steps skipped after an overflow."""
_FLOOR_PENALTY = 10
"""A floor always fits a little better, so it must fit this many times better."""
_TYPED_DIGITS = 2
"""A typed rate, such as 2.5e-4, has this many digits at most. More would let chance pass for one."""
_KEPT_DIGITS = 6
"""Fitted rates are rounded to this many digits, so that a longer log of one run gives the same ones."""
_MOST_KNEES = 4001
"""This is every step in two logging intervals of 2,000. Those of a sparser log are thinned, to bound the time."""
_MOST_RATES = 24
"""The search uses this many of the logged rates, which is ample for three unknowns."""


@dataclass(frozen=True)
class Scheduler:
    kind: str
    knee: int
    """The decay starts after this many steps."""
    end: int
    lag: int
    """A Trainer logs at step s the rate of the scheduler's step s - 1. Other loops may log that of s."""
    warms_up: bool
    """Otherwise the rate stays at its peak up to the knee, as in the middle of warmup-stable-decay."""
    peak: float = 1.0
    floor: float = 0.0
    miss: float = 0.0
    """This is the largest error at a logged rate, as a share of the highest."""

    def rates(self, steps: Float[np.ndarray, " step"]) -> Float[np.ndarray, " step"]:
        rise, fall = self.shapes(steps, np.array([self.knee]))
        return self.peak * rise[0] - (self.peak - self.floor) * fall[0]

    def shapes(
        self, steps: Float[np.ndarray, " step"], knees: Int[np.ndarray, " knee"]
    ) -> tuple[Float[np.ndarray, "knee step"], Float[np.ndarray, "knee step"]]:
        """Return how far the warm-up and the decay have gone, from 0 to 1, for each knee in place of its own."""
        at, knee = np.broadcast_arrays(np.maximum(steps - self.lag, 0)[None], knees[:, None])
        rise = np.where((at < knee) & self.warms_up, at / knee.clip(1), 1.0)
        since = (at - knee).clip(0)
        progress = (since / (self.end - knee).clip(1)).clip(max=1)
        match self.kind:
            case "linear":
                return rise, progress
            case "cosine":
                return rise, np.sin(np.pi / 2 * progress) ** 2
            case "inverse square root":
                return rise, 1 - (1 + since / np.where(knee > 0, knee, _DEFAULT_TIMESCALE)) ** -0.5
        return rise, np.zeros_like(progress)


class _Fit(NamedTuple):
    rank: tuple[float, bool, int]
    """Lower is better: the miss, whether the floor was fitted, and the digits of the peak."""
    scheduler: Scheduler


def fit_scheduler(logged: pd.Series, end: int) -> Scheduler | None:
    """Return the scheduler of `end` steps that gives these rates by step, or None if they do not show one."""
    at_peak = logged.index[logged == logged.max()]
    stable = len(at_peak) > 1 and at_peak[-1] < logged.index[-1]
    if stable:
        logged = logged.loc[at_peak[0] :]
    top = logged.index.get_loc(at_peak[-1] if stable else at_peak[0])
    around = np.r_[0, logged.index, logged.index[-1]][[top, top + 2]]
    knees = np.unique(np.linspace(max(around[0] - 1, 0), around[1], _MOST_KNEES).round().astype(int))
    spread = np.linspace(0, len(logged) - 1, _MOST_RATES).astype(int)
    sample = logged.iloc[np.union1d(spread, np.arange(top - 1, top + 2).clip(0, len(logged) - 1))]
    lags = (1, 0) if len(logged) > 1 else (1,)
    fits = (
        _fit_form(sample, form, Scheduler(form.kind, 0, end, lag, warms_up=not stable), knees)
        for form, lag in product(_FORMS, lags)
    )
    ranked = list(filter(None, fits))
    return min(ranked, key=lambda fit: fit.rank).scheduler if ranked else None


def still_warming_up(logged: pd.Series, end: int) -> bool:
    """Say whether the rates lie on a line from 0. A lone rate does if that line meets a typed peak at a whole step."""
    steps = logged.index.to_numpy(float)
    rates = logged.to_numpy()
    if len(logged) == 1:
        peaks = rates[0] * np.arange(steps[0], end)[: _MOST_KNEES * _MOST_RATES] / max(steps[0] - 1, 1)
        return bool(_digits(rates)[0] > _TYPED_DIGITS and (_digits(peaks) <= _TYPED_DIGITS).any())
    return any(np.allclose(rates * (steps[-1] - lag), rates[-1] * (steps - lag), rtol=1e-6, atol=0) for lag in (0, 1))


def _fit_form(logged: pd.Series, form: _Form, shape: Scheduler, knees: Int[np.ndarray, " knee"]) -> _Fit | None:
    """Try each knee, and return the best fit that the log bears out: by rates to spare, or by typed numbers."""
    steps = logged.index.to_numpy(float)
    highest = logged.max()
    knees = knees[knees < steps[-1] - shape.lag]
    rise, fall = shape.shapes(steps, knees)
    peak, floor, miss = _least_squares(rise, fall, logged.to_numpy(), form)
    miss = miss / highest
    # All the rates of a warm-up tell only its slope.
    spare_rates = (rise == 1).sum(1) + (rise < 1).any(1) - 1 - form.free_floor
    digits = _digits(peak, miss > _EXACT)
    typed = (digits <= _TYPED_DIGITS) & (_digits(floor) <= _TYPED_DIGITS)
    exact = (miss < _EXACT) & (typed | (spare_rates > form.free_floor))
    close = (miss < _MOST_MISS * (1 - logged.iloc[-1] / highest)) & (spare_rates > form.free_floor)
    usable = (exact | close) & (floor >= 0) & (floor < peak)
    if not usable.any():
        return None
    score = np.where(exact, 0, miss * (_FLOOR_PENALTY if floor.any() else 1))
    tied = np.flatnonzero(usable & (score <= score[usable].min() + _EXACT))
    # A warm-up that ended before the first logged rate may not show. No warm-up is the default, and a tiny one is rare.
    best = tied[np.lexsort((-knees[tied], knees[tied] > 0, digits[tied]))[0]]
    levels = [float(f"{level[best]:.{_KEPT_DIGITS}g}") for level in (peak, floor)]
    fitted = replace(shape, knee=int(knees[best]), peak=levels[0], floor=levels[1], miss=float(miss[best]))
    return _Fit((float(score[best]), form.free_floor, int(digits[best])), fitted)


def _least_squares(
    rise: Float[np.ndarray, "knee step"],
    fall: Float[np.ndarray, "knee step"],
    rates: Float[np.ndarray, " step"],
    form: _Form,
) -> tuple[Float[np.ndarray, " knee"], Float[np.ndarray, " knee"], Float[np.ndarray, " knee"]]:
    """Return the peak, the floor and the largest miss of rates = peak · (rise - fall) + floor · fall."""
    decay = rise - (1 - form.floor_share) * fall
    floor = np.full((len(decay), 1), form.floor_rate)
    if form.free_floor:
        rest = rates - _along(rates[None], decay) * decay
        floor = _along(rest, fall - _along(fall, decay) * decay)
    peak = _along(rates - floor * fall, decay)
    miss = np.abs(peak * decay + floor * fall - rates).max(1)
    return peak[:, 0], (floor + form.floor_share * peak)[:, 0], miss


def _along(
    values: Float[np.ndarray, "#knee step"], basis: Float[np.ndarray, "knee step"]
) -> Float[np.ndarray, "knee 1"]:
    """Return the multiple of each basis that lies closest to the values."""
    return (values * basis).sum(1, keepdims=True) / (basis**2).sum(1, keepdims=True).clip(1e-300)


def _digits(
    values: Float[np.ndarray, " value"], rounded: Bool[np.ndarray, " value"] | bool = False
) -> Int[np.ndarray, " value"]:
    """Count the significant digits that each value needs. All that need more than a typed one count alike."""
    leading = np.abs(values) / 10 ** np.floor(np.log10(np.abs(values).clip(1e-300)))
    tolerance = leading * np.where(rounded, _ROUNDED, 10 * _EXACT)
    return 1 + np.sum([np.abs(leading - leading.round(places)) > tolerance for places in range(_TYPED_DIGITS)], axis=0)
