"""How far strengths will move: a small state-space model of the variance of their change, driven by exposure.

    variance = quiet + shock
    log quiet = level + β log(Δ / clock) + trend · log clock, with a level that drifts between checkpoints
    a feature's quiet part is scaled by the change in its exposure, to a power
    shock = what a change of mix adds: most for the features of a domain that arrives, and some for all

Its few parameters have priors, so that a plan can hold a change of a kind that the history has not seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from tdyn.forecast.history import History, Plan

# β, trend, the power, and the logs of: an arriving domain's own shock, a leaving one's, and what each spills on all.
_PRIOR_MEAN = np.array([0.75, 0.0, 0.75, *np.log([0.25, 0.02, 0.2, 0.005])])
_PRIOR_SPREAD = np.array([0.15, 0.5, 0.3, 1.0, 1.0, 1.0, 1.0])
_DRIFT, _NOISE = 0.3, 0.15
"""Standard deviations of log variance: the level's, per checkpoint, and one transition's about it."""
_LEAST_SHARE = 0.01
"""A domain's share of the mix counts as nearly none below this."""
_SHARPNESS = 6
_SHARED = 0.03
"""The share of the mix that a domain seems to have when it has none, because others move its features too."""
_SETTLING = 0.1
"""The share of an interval's training by which half of a shock has come."""
_MOST_VARIANCE = 2.0
_CHANGE_OF_MIX = 0.05


@dataclass(frozen=True)
class TrainingInterval:
    """The training between a checkpoint and a later one."""

    amount: float
    clock: float
    """At its middle."""
    own: np.ndarray
    """[2, domain]: how nearly each domain arrives, and leaves. A mere change of weight counts little."""
    spill: np.ndarray
    """[2]: the same for the mix as a whole."""

    growth: np.ndarray
    """[domain]: its share of the mix, over that in the interval before."""
    moved: float
    """The share of the mix that is not as in the interval before."""

    @classmethod
    def of(cls, history: History, origin: int, plan: Plan) -> "TrainingInterval":
        clock, by_domain = history.clock, history.clock_by_domain
        amount = max(plan.clock - clock[origin], 0)
        own, spill, moved = np.zeros((2, by_domain.shape[1])), np.zeros(2), 0.0
        growth = np.ones(by_domain.shape[1])
        earlier = np.flatnonzero(clock[:origin] < clock[origin])
        if amount and len(earlier):
            before = clock[origin] - clock[earlier[-1]]
            old = (by_domain[origin] - by_domain[earlier[-1]]) / before
            new = (plan.clock_by_domain - by_domain[origin]) / amount
            change = (new - old) / (new + old + _LEAST_SHARE)
            own = (
                np.array([change.clip(0), change.clip(None, 0)]) ** _SHARPNESS * amount / (amount + _SETTLING * before)
            )
            spill, moved = np.array([own[0] @ new, own[1] @ old]), np.abs(new - old).sum() / 2
            growth = (new + _SHARED) / (old + _SHARED)
        return cls(amount, clock[origin] + amount / 2, own, spill, growth, moved)

    def exposure_factor(self, parameters: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The factor on the quiet variance, for each row of [row, domain] shares."""
        return 1 + shares @ (self.growth ** parameters[2] - 1)

    def mix_change_variance(self, parameters: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """For each row of [row, domain] shares."""
        return shares @ (np.exp(parameters[3:5]) @ self.own) + np.exp(parameters[5:]) @ self.spill


def changes_mix(history: History, plan: Plan) -> bool:
    return bool(TrainingInterval.of(history, len(history) - 1, plan).moved >= _CHANGE_OF_MIX)


class VolatilityModel:
    """Variance is the square of the mean absolute change, which a few wild edges cannot sway."""

    parameters: np.ndarray

    def __init__(self, history: History, gap: int = 1, pilots: Sequence["VolatilityModel"] = ()) -> None:
        self._history = history
        self._prior = np.mean([pilot.parameters for pilot in pilots], axis=0) if pilots else _PRIOR_MEAN
        self.measured: dict[tuple[int, int], float] = {}
        """By (origin, end), for the transitions in which there was training and something moved."""
        shares = history.domain_shares
        groups = shares[:, shares.any(0)] ** 2 if shares.any() else np.ones((len(shares), 1))
        by_group = []
        for origin, end in ((int(each), int(each + n)) for n in {1, gap} for each in history.origins(n)):
            change = (np.abs(history.level[end] - history.level[origin]) * history.threshold_weight[origin]).sum(
                0, dtype=float
            )
            threshold_weight = history.threshold_weight[origin].sum(0, dtype=float)
            if change.any() and history.clock[end] > history.clock[origin]:
                self.measured[origin, end] = float(change.sum() / threshold_weight.sum()) ** 2
                # Each group is shrunk to the whole by one edge's worth, so that an empty one says nothing.
                by_group.append(
                    ((change @ groups + change.sum() / threshold_weight.sum()) / (threshold_weight @ groups + 1)) ** 2
                )
        self._group_shares = groups.T @ shares / groups.sum(0).clip(1e-9)[:, None]
        self.parameters, self._levels = self._prior, np.zeros(1)
        if by_group:
            self._fit(np.log(by_group))

    def _interval(self, origin: int, end: int) -> TrainingInterval:
        return TrainingInterval.of(self._history, origin, self._history.plan_between(origin, end))

    def _base_variance(self, parameters: np.ndarray, level: float, interval: TrainingInterval) -> float:
        if not interval.amount:
            return 0.0
        clock = interval.clock / max(self._history.clock[-1], interval.amount * 1e-9)
        return np.exp(level) * (interval.amount / interval.clock) ** parameters[0] * clock ** parameters[1]

    def _fit(self, observed: np.ndarray) -> None:
        intervals = [self._interval(*pair) for pair in self.measured]
        groups, known = observed.shape[1], len(_PRIOR_MEAN)

        def residuals(unknowns: np.ndarray) -> np.ndarray:
            parameters, own, levels = np.split(unknowns, [known, known + groups])
            misses = []
            for (origin, end), interval, seen in zip(self.measured, intervals, observed, strict=True):
                base_variance = self._base_variance(parameters, levels[origin:end].mean(), interval)
                base_variance = base_variance * interval.exposure_factor(parameters, self._group_shares)
                miss = seen - own - np.log(base_variance + interval.mix_change_variance(parameters, self._group_shares))
                # Heavy tails: a burst that the plan does not explain should not be expected again.
                shared = np.arcsinh(miss.mean() / _NOISE)
                misses += [[shared], np.arcsinh((miss - miss.mean()) / (3 * _NOISE))]
            priors = (parameters - self._prior) / _PRIOR_SPREAD, own, [100 * own.mean()], np.diff(levels) / _DRIFT
            return np.concatenate([*misses, *priors])

        start = observed[-1].mean() - np.log(self._base_variance(self._prior, 0, intervals[-1]))
        first = np.concatenate([self._prior, np.zeros(groups), np.full(len(self._history) - 1, start)])
        best = least_squares(residuals, first, ftol=1e-5).x
        self.parameters, self._levels = best[:known], best[known + groups :]

    def _parts(self, level: float, interval: TrainingInterval) -> tuple[np.ndarray, np.ndarray]:
        parameters, shares = self.parameters, self._history.domain_shares
        base_variance = self._base_variance(parameters, level, interval) * interval.exposure_factor(parameters, shares)
        return base_variance, interval.mix_change_variance(parameters, shares)

    def coming(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's quiet variance and shock, from the cutoff to the plan's end."""
        base_variance, mix_change_variance = self._parts(
            self._levels[-1], TrainingInterval.of(self._history, len(self._history) - 1, plan)
        )
        return base_variance.clip(None, _MOST_VARIANCE), mix_change_variance.clip(None, _MOST_VARIANCE)

    def past(self, origin: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for a measured transition, scaled to what was measured."""
        base_variance, mix_change_variance = self._parts(self._levels[origin:end].mean(), self._interval(origin, end))
        fitted = (
            np.average(
                np.sqrt(base_variance + mix_change_variance), weights=self._history.threshold_weight[origin].sum(0)
            )
            ** 2
        )
        return base_variance * self.measured[origin, end] / fitted, mix_change_variance * self.measured[
            origin, end
        ] / fitted
