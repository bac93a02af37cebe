"""Novelty: how much a component's held-out FVU will rise under the cutoff's code.

The history cannot teach it, because the code was fitted there. So it is a rule with two constants.
"""

import numpy as np

from tdyn.forecast.default_model import DefaultModel
from tdyn.forecast.history import Plan

_PER_BASE, _PER_MIX_CHANGE = 1.2, 0.26
_MEAN_ABSOLUTE_LOGISTIC = 2 * np.log(2)


def expected_novelty(model: DefaultModel, plan: Plan) -> np.ndarray:
    """[component]. It is NaN where the history has no transition to take a pace from."""
    history = model.history
    fvu, threshold_weight = history.fvu[-1].clip(0, 1), history.threshold_weight[-1] + 1e-9
    if not model.volatility.measured:
        return np.full(len(fvu), np.nan)
    base_variance, mix_change_variance = model.volatility.coming(plan)
    width = model.change(plan)[1] * _MEAN_ABSOLUTE_LOGISTIC if model.can_learn else np.ones(threshold_weight.shape)
    movement = (
        np.average(
            width * np.sqrt(_PER_BASE * base_variance + _PER_MIX_CHANGE * mix_change_variance),
            axis=1,
            weights=threshold_weight,
        )
        ** 2
    )
    return -np.expm1(-movement * np.sqrt(fvu)) * (1 - fvu)
