"""Novelty: how much a component's held-out FVU will rise under the cutoff's code.

The history cannot teach it, because the code was fitted there. So it is a rule with two constants.
"""

import numpy as np

from tdyn.forecast.history import Plan
from tdyn.forecast.learner import Learner

_PER_QUIET, _PER_SHOCK = 1.2, 0.26
_MEAN_ABSOLUTE_LOGISTIC = 2 * np.log(2)


def expected_novelty(learner: Learner, plan: Plan) -> np.ndarray:
    """[component]. It is NaN where the history has no transition to take a pace from."""
    history = learner.history
    fvu, stake = history.fvu[-1].clip(0, 1), history.stake[-1] + 1e-9
    if not learner.pace.measured:
        return np.full(len(fvu), np.nan)
    quiet, shock = learner.pace.coming(plan)
    width = learner.change(plan)[1] * _MEAN_ABSOLUTE_LOGISTIC if learner.can_learn else np.ones(stake.shape)
    movement = np.average(width * np.sqrt(_PER_QUIET * quiet + _PER_SHOCK * shock), axis=1, weights=stake) ** 2
    return -np.expm1(-movement * np.sqrt(fvu)) * (1 - fvu)
