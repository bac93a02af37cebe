"""Novelty: how much a component's held-out FVU will rise under the cutoff's code.

The history cannot teach it, because the code was fitted there. So it is a rule with two constants.
"""

import numpy as np
from jaxtyping import Float

from tdyn.forecast.default_model import DefaultModel
from tdyn.forecast.history import Plan

_PER_BASE, _PER_MIX_CHANGE = 1.2, 0.26
"""These weigh the two parts of the variance. Both were chosen on reference run a and on toy runs."""
_MEAN_ABSOLUTE_LOGISTIC = 2 * np.log(2)


def expected_novelty(model: DefaultModel, plan: Plan) -> Float[np.ndarray, " component"]:
    """Give (1 − FVU) · (1 − exp(−m² √FVU)), where m is the weighted mean size of a component's coming changes.

    It is NaN where the history has no transition in which to measure a variance.
    """
    fvu = model.history.fvu[-1].clip(0, 1)
    if not model.volatility.measured:
        return np.full(len(fvu), np.nan)
    threshold_weight = model.history.threshold_weight[-1] + 1e-9
    variance = model.volatility.coming(plan)
    width = model.change(plan).width * _MEAN_ABSOLUTE_LOGISTIC if model.can_learn else np.ones(threshold_weight.shape)
    sizes = width * np.sqrt(_PER_BASE * variance.base + _PER_MIX_CHANGE * variance.mix_change)
    movement = np.average(sizes, axis=1, weights=threshold_weight) ** 2
    return -np.expm1(-movement * np.sqrt(fvu)) * (1 - fvu)
