"""Learning a prior's numbers by maximising the marginal likelihood."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.optimize import minimize
from torch import Tensor

from crosscoders.priors.allocation import Bounds
from crosscoders.priors.dynamics import Setting
from crosscoders.priors.inference import MaskModel, RateGrid, Table
from crosscoders.priors.prior import Prior

_CONCENTRATIONS = 0.05, 500
_ROUNDS, _SETTLED = 4, 0.35
_STEP, _TOLERANCE = 2e-3, 1e-6
"""Differences are taken over a step that float32 chains can resolve."""


def learn_prior(start: Prior, setting: Setting, evidence: Tensor) -> tuple[Prior, float]:
    """The prior of this form that best explains the evidence, and its log likelihood per feature.

    The evidence may be of a random sample of the features. The grid of rates follows the estimate.
    """
    prior, grid = start, RateGrid.about(start.dynamics)
    for _ in range(_ROUNDS):
        prior, likelihood = _maximise(prior, setting, evidence, grid)
        wanted, reach = RateGrid.about(prior.dynamics), _SETTLED * grid.width
        if abs(wanted.centre - grid.centre) <= 2 * reach and abs(wanted.width - grid.width) <= reach:
            break
        centre = np.clip(wanted.centre, grid.centre - 2 * grid.width, grid.centre + 2 * grid.width)
        grid = RateGrid(centre, np.clip(wanted.width, grid.width / 2, grid.width * 2))
    return prior, likelihood


def _maximise(start: Prior, setting: Setting, evidence: Tensor, grid: RateGrid) -> tuple[Prior, float]:
    limits: list[Bounds] = [
        start.allocation.LEARNED,
        dict.fromkeys(start.concentration or {}, _CONCENTRATIONS),
        start.dynamics.LEARNED,
    ]
    known = vars(start.allocation), start.concentration or {}, vars(start.dynamics)
    bounds = np.array([each for part in limits for each in part.values()], float)
    positive = bounds[:, 0] > 0

    def free(values: np.ndarray) -> np.ndarray:
        return np.log(values, where=positive, out=values.copy())

    def unpack(point: np.ndarray) -> Prior:
        values = iter(np.where(positive, np.exp(point), point).tolist())
        allocation, concentration, dynamics = ({name: next(values) for name in part} for part in limits)
        return Prior(
            replace(start.allocation, **allocation), concentration or None, replace(start.dynamics, **dynamics)
        )

    # Most of the optimiser's steps change only numbers that leave one or both of these as they were.
    @lru_cache(2)
    def table(shape: tuple[tuple[str, float], ...]) -> Table:
        shaped = replace(start, dynamics=replace(start.dynamics, **dict(shape)))
        return MaskModel(shaped, setting, grid).table(evidence)

    @lru_cache(4)
    def pooled(shape: tuple[tuple[str, float], ...], concentration: tuple[tuple[str, float], ...]) -> Table:
        return MaskModel(replace(start, concentration=dict(concentration) or None), setting, grid).pooled(table(shape))

    def loss(point: np.ndarray) -> float:
        prior = unpack(point)
        shape = tuple((name, getattr(prior.dynamics, name)) for name in start.dynamics.SHAPING)
        pool = pooled(shape, tuple((prior.concentration or {}).items()))
        likelihood = float(MaskModel(prior, setting, grid).log_likelihood_of(pool).mean())
        # A constant as large as the evidence would swamp the optimiser's relative tolerance.
        return offset.setdefault("first", likelihood) - likelihood

    offset: dict[str, float] = {}
    first = np.array([values[name] for part, values in zip(limits, known, strict=True) for name in part], float)
    best = minimize(
        loss,
        free(first.clip(*bounds.T)),
        method="L-BFGS-B",
        bounds=list(zip(free(bounds[:, 0]), free(bounds[:, 1]), strict=True)),
        options={"ftol": 1e-4, "eps": _STEP if start.dynamics.SHAPING else _TOLERANCE, "maxiter": 60},
    )
    return unpack(best.x), offset["first"] - best.fun
