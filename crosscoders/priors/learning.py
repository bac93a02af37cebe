"""Learning a prior's numbers by maximising the marginal likelihood."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from torch import Tensor

from crosscoders.priors.allocation import Bounds
from crosscoders.priors.dynamics import Setting
from crosscoders.priors.inference import MaskModel, RateGrid, Table
from crosscoders.priors.prior import Prior

_CONCENTRATION_BOUNDS = (0.05, 500)
"""They run from groups that hold a feature wholly or not at all, to nearly the flat prior."""
_MOST_ROUNDS = 4
"""The prior is learned on at most this many grids of rates. Each costs a whole optimisation."""
_SETTLED = 0.35
"""The grid stays once its width would change by at most this share, and its centre by at most twice as much."""
_CHAIN_STEP = 2e-3
"""Where the numbers change the chains, finite differences are taken over a step that float32 can resolve."""
_TABLE_STEP = 1e-6
"""Elsewhere the numbers only weigh a float64 table, which resolves a finer step."""
_TOLERANCE, _MOST_ITERATIONS = 1e-4, 60
"""The optimiser stops at these, which trade the last fraction of a nat per feature against time."""

_Fields = tuple[tuple[str, float], ...]
"""Names and their values, in a form that can be the key of a cache."""


def learn_prior(
    start: Prior, setting: Setting, evidence: Float[Tensor, "step component feature"]
) -> tuple[Prior, float]:
    """Return the prior that best explains the evidence, and its log marginal likelihood per feature.

    The mean of `MaskModel(prior, setting).log_likelihood(evidence)` is maximised by L-BFGS-B, over the concentrations
    and the `LEARNED` fields of the allocation and the dynamics. The grid of rates follows the estimate.

    Args:
        start: The form of the prior and the numbers to start from, such as `Family.guess` gives.
        setting: The series that the evidence is of.
        evidence: log L₁/L₀ for each measurement. It may be of a random sample of the features.
    """
    prior = start
    grid = RateGrid.about(start.dynamics)
    for _ in range(_MOST_ROUNDS):
        prior, log_likelihood = _maximise(prior, setting, evidence, grid)
        wanted = RateGrid.about(prior.dynamics)
        reach = _SETTLED * grid.width
        if abs(wanted.centre - grid.centre) <= 2 * reach and abs(wanted.width - grid.width) <= reach:
            break
        centre = np.clip(wanted.centre, grid.centre - 2 * grid.width, grid.centre + 2 * grid.width)
        grid = RateGrid(centre, np.clip(wanted.width, grid.width / 2, grid.width * 2))
    return prior, log_likelihood


class _Coordinates:
    """A prior's learned numbers as one vector for the optimiser. Those that must be positive are kept as logs."""

    def __init__(self, start: Prior) -> None:
        self._start = start
        self._parts: list[Bounds] = [
            start.allocation.LEARNED,
            dict.fromkeys(start.concentration or {}, _CONCENTRATION_BOUNDS),
            start.dynamics.LEARNED,
        ]
        lowest, highest = np.array([bounds for part in self._parts for bounds in part.values()], float).T
        self._positive = lowest > 0
        self.bounds = list(zip(self._point_of(lowest), self._point_of(highest), strict=True))
        fields = vars(start.allocation), start.concentration or {}, vars(start.dynamics)
        numbers = [values[name] for part, values in zip(self._parts, fields, strict=True) for name in part]
        self.first_point = self._point_of(np.array(numbers, float).clip(lowest, highest))

    def _point_of(self, numbers: Float[np.ndarray, " parameter"]) -> Float[np.ndarray, " parameter"]:
        return np.log(numbers, where=self._positive, out=numbers.copy())

    def prior_at(self, point: Float[np.ndarray, " parameter"]) -> Prior:
        numbers = iter(np.where(self._positive, np.exp(point), point).tolist())
        allocation, concentration, dynamics = ({name: next(numbers) for name in part} for part in self._parts)
        start = self._start
        return Prior(
            replace(start.allocation, **allocation), concentration or None, replace(start.dynamics, **dynamics)
        )


def _maximise(
    start: Prior, setting: Setting, evidence: Float[Tensor, "step component feature"], grid: RateGrid
) -> tuple[Prior, float]:
    """Learn the prior on one fixed grid of rates."""
    coordinates = _Coordinates(start)

    # Most of the optimiser's steps change only numbers that leave one or both of these tables as they were.
    @lru_cache(2)
    def table(shaping: _Fields) -> Table:
        prior = replace(start, dynamics=replace(start.dynamics, **dict(shaping)))
        return MaskModel(prior, setting, grid).table(evidence)

    @lru_cache(4)
    def pooled(shaping: _Fields, concentration: _Fields) -> Table:
        prior = replace(start, concentration=dict(concentration) or None)
        return MaskModel(prior, setting, grid).pooled(table(shaping))

    def log_likelihood(point: Float[np.ndarray, " parameter"]) -> float:
        prior = coordinates.prior_at(point)
        shaping = tuple((name, getattr(prior.dynamics, name)) for name in start.dynamics.SHAPING)
        concentration = tuple((prior.concentration or {}).items())
        return float(MaskModel(prior, setting, grid).log_likelihood_of(pooled(shaping, concentration)).mean())

    # The loss starts from 0, since a constant as large as the evidence would swamp the optimiser's relative tolerance.
    baseline = log_likelihood(coordinates.first_point)
    step = _CHAIN_STEP if start.dynamics.SHAPING else _TABLE_STEP
    best = minimize(
        lambda point: baseline - log_likelihood(point),
        coordinates.first_point,
        method="L-BFGS-B",
        bounds=coordinates.bounds,
        options={"ftol": _TOLERANCE, "eps": step, "maxiter": _MOST_ITERATIONS},
    )
    return coordinates.prior_at(best.x), baseline - best.fun
