"""What can be said of an onset from the run alone."""

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from tdyn.forecast.onsets.roles import FORMED, RoleRun

_BASE_RATE = 0.25
"""With nothing to go on, a role has this chance ever to form, and half of that in as much training again as so far."""
_FLOOR = 0.01
"""A role's log flattens out below this, where its growth is mostly noise."""
_LEAST_ROLE, _LEAST_GROWTH = 0.03, 2.0
"""A role is growing if it has reached the first, and has grown by the second as a factor. Noise seldom does both."""
_GOES_ON = 0.6
"""A growing role has this chance to go on until it has formed."""
_SPREAD = 0.8
"""The log of the training that it then needs has this standard deviation."""


def base_rate(run: RoleRun, steps: Float[np.ndarray, " point"]) -> Float[np.ndarray, " point"]:
    """Give the chance of an onset by each step, the first of which is the cutoff, from the amount of training alone."""
    clock = np.interp(steps, run.course.steps, run.course.clock)
    return _BASE_RATE * (clock - clock[0]) / clock.clip(1e-300)


def fastest_growth(run: RoleRun, view: str) -> tuple[dict[str, float] | None, float] | None:
    """Find the domain on which a component's role grows fastest, and the training on it that the role still needs.

    It is None if no role has risen at each of the last two checkpoints, and by enough in all.
    """
    history, found = run.history, []
    texts: list[dict[str, float] | None] = [{domain: 1.0} for domain in history.domains]
    for shown_on in [*texts, None] if len(history.steps) > 1 else []:
        roles = history.where_driven(view, shown_on)[-3:]
        growing = (np.diff(roles, axis=0) > 0).all(0) & (roles[-1] >= _LEAST_ROLE)
        growing &= roles[-1] + _FLOOR >= _LEAST_GROWTH * (roles[0] + _FLOOR)
        drive = shown_on if shown_on and shown_on.keys() <= run.course.clock_by_domain.keys() else None
        before, now = np.interp(history.steps[-2:], run.course.steps, run.course.progress(drive, 1))
        for component in np.flatnonzero(growing) if now > before else ():
            growth = np.log((roles[-1, component] + _FLOOR) / (roles[-2, component] + _FLOOR))
            # The whole probe holds other text too, so its role is taken as no less than an even share of the domain's.
            whole = max(history.of(view)[-1, component], roles[-1, component] / max(len(history.domains), 1))
            intervals = max(np.log((FORMED + _FLOOR) / (whole + _FLOOR)) / growth, 0.1)
            found.append((intervals, drive, intervals * (now - before)))
    return min(found, key=lambda option: option[0])[1:] if found else None


def extrapolate(
    run: RoleRun, steps: Float[np.ndarray, " point"], drive: dict[str, float] | None, needed: float
) -> Float[np.ndarray, " point"]:
    """Give the chance of an onset by each step, for a role that needs about so much more training on its domain."""
    progress = np.interp(steps, run.course.steps, run.course.progress(drive, 1))
    return _GOES_ON * ndtr(np.log((progress - progress[0]).clip(1e-300) / needed) / _SPREAD)
