"""How far levels will move: a small state-space model of the variance of their change, driven by exposure.

Over an interval with an amount Δ of training, a feature's variance has two parts:

    variance            = base_variance + mix_change_variance
    base_variance       = exp(log_scale) · (Δ / clock)^β · (clock / the cutoff's clock)^trend · exposure_factor
    exposure_factor     = the growth of each domain's share of the mix, to a power, averaged over where it fires
    mix_change_variance = what a domain that arrives or leaves adds: most for its own features, and some for all

`log_scale` drifts between checkpoints. The seven parameters have priors, so that a plan can hold a change of a kind
that the history has not seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

from tdyn.forecast.history import History, Plan


class VolatilityParameters(NamedTuple):
    """What the model learns from a history, besides its drifting scale."""

    amount_power: float
    """This is β, which would be 1 for a random walk in the amount of training."""
    trend: float
    """It is negative if the same share of the training so far moves levels less and less."""
    exposure_power: float
    """A feature's base variance follows its exposure to this power."""
    log_arrival_variance: float
    """A domain that arrives adds this variance to its own features."""
    log_departure_variance: float
    """A domain that leaves adds this variance to its own features."""
    log_arrival_spill: float
    """A domain that arrives adds this variance to every feature, times its share of the mix."""
    log_departure_spill: float
    """A domain that leaves adds this variance to every feature, times the share that it had."""


@dataclass(frozen=True)
class VolatilityConstants:
    """What the model does not learn. The parameters' priors were chosen on reference run a and on toy runs."""

    prior_mean: VolatilityParameters = VolatilityParameters(  # noqa: RUF009 (a NamedTuple is immutable)
        amount_power=0.75,
        trend=0.0,
        exposure_power=0.75,
        log_arrival_variance=np.log(0.25),
        log_departure_variance=np.log(0.02),
        log_arrival_spill=np.log(0.2),
        log_departure_spill=np.log(0.005),
    )
    """The priors are normal. Where there are pilots, the mean of their parameters takes the place of this one."""
    prior_spread: VolatilityParameters = VolatilityParameters(  # noqa: RUF009 (a NamedTuple is immutable)
        amount_power=0.15,
        trend=0.5,
        exposure_power=0.3,
        log_arrival_variance=1.0,
        log_departure_variance=1.0,
        log_arrival_spill=1.0,
        log_departure_spill=1.0,
    )
    """These are the priors' standard deviations."""
    drift: float = 0.3
    """The log scale drifts with this standard deviation per checkpoint. More follows a change sooner, and noise too."""
    noise: float = 0.15
    """One transition's log variance scatters about the model's with this standard deviation."""
    group_noise_factor: float = 3
    """One domain's features scatter this many times as much about the rest, being fewer."""
    centring: float = 100
    """The domains' biases are held to a mean of zero with this weight, or they would trade off against the scale."""
    least_share: float = 0.01
    """A domain's share of the mix counts as nearly none below this."""
    sharpness: int = 6
    """A relative change of share is raised to this even power, so that a mere change of weight counts little."""
    background_share: float = 0.03
    """A domain seems to have this share of the mix when it has none, because others move its features too."""
    settling: float = 0.1
    """Half of a change of mix is felt after this share of the training in the interval before."""
    most_variance: float = 2.0
    """Each part of a coming variance is capped here, since a far plan extrapolates the power law without bound."""
    least_mix_change: float = 0.05
    """The backtest's `mix_change` case takes the plans in which at least this share of the mix differs."""


CONSTANTS = VolatilityConstants()


class Variance(NamedTuple):
    """The two parts of the variance of a change of level."""

    base: Float[np.ndarray, " feature"]
    mix_change: Float[np.ndarray, " feature"]

    @property
    def total(self) -> Float[np.ndarray, " feature"]:
        return self.base + self.mix_change


@dataclass(frozen=True)
class TrainingInterval:
    """The training between a checkpoint and a later one, and how its mix differs from that of the interval before."""

    amount: float
    clock: float
    """This is the clock at the interval's middle."""
    turnover: Float[np.ndarray, "2 domain"]
    """The rows say, from 0 to 1, how nearly each domain arrives and how nearly it leaves."""
    spill: Float[np.ndarray, "2"]
    """These are the shares of the mix that arrive and that leave."""
    growth: Float[np.ndarray, " domain"]
    """This is each domain's share of the mix, over its share in the interval before."""
    moved: float
    """This share of the mix is not as in the interval before."""

    @classmethod
    def of(cls, history: History, origin: int, plan: Plan) -> "TrainingInterval":
        clock, by_domain = history.clock, history.clock_by_domain
        amount = max(plan.clock - clock[origin], 0)
        middle = clock[origin] + amount / 2
        earlier = np.flatnonzero(clock[:origin] < clock[origin])
        if not (amount and len(earlier)):
            domains = by_domain.shape[1]
            return cls(amount, middle, np.zeros((2, domains)), spill=np.zeros(2), growth=np.ones(domains), moved=0.0)
        amount_before = clock[origin] - clock[earlier[-1]]
        old_mix = (by_domain[origin] - by_domain[earlier[-1]]) / amount_before
        new_mix = (plan.clock_by_domain - by_domain[origin]) / amount
        change = (new_mix - old_mix) / (new_mix + old_mix + CONSTANTS.least_share)
        turnover = np.array([change.clip(0), change.clip(None, 0)]) ** CONSTANTS.sharpness
        turnover = turnover * amount / (amount + CONSTANTS.settling * amount_before)
        return cls(
            amount,
            middle,
            turnover,
            spill=np.array([turnover[0] @ new_mix, turnover[1] @ old_mix]),
            growth=(new_mix + CONSTANTS.background_share) / (old_mix + CONSTANTS.background_share),
            moved=np.abs(new_mix - old_mix).sum() / 2,
        )

    def exposure_factor(
        self, parameters: VolatilityParameters, shares: Float[np.ndarray, "row domain"]
    ) -> Float[np.ndarray, " row"]:
        return 1 + shares @ (self.growth**parameters.exposure_power - 1)

    def mix_change_variance(
        self, parameters: VolatilityParameters, shares: Float[np.ndarray, "row domain"]
    ) -> Float[np.ndarray, " row"]:
        by_domain = np.exp([parameters.log_arrival_variance, parameters.log_departure_variance]) @ self.turnover
        for_all = np.exp([parameters.log_arrival_spill, parameters.log_departure_spill]) @ self.spill
        return shares @ by_domain + for_all


def changes_mix(history: History, plan: Plan) -> bool:
    return bool(TrainingInterval.of(history, len(history) - 1, plan).moved >= CONSTANTS.least_mix_change)


class VolatilityModel:
    """The model above, fitted to the history's transitions of one checkpoint and of `gap` checkpoints.

    Variance here is the square of the mean absolute change, which a few wild edges cannot sway. It is measured for a
    soft group of features per domain. The fit is by least squares on its log, with the priors as further residuals.
    """

    parameters: VolatilityParameters
    measured: dict[tuple[int, int], float]
    """This holds the variance by (origin, end), for the transitions in which there was training and something moved."""

    def __init__(self, history: History, gap: int = 1, pilots: Sequence["VolatilityModel"] = ()) -> None:
        self._history = history
        self._prior = np.mean([pilot.parameters for pilot in pilots] or [CONSTANTS.prior_mean], axis=0)
        shares = history.domain_shares
        groups = shares[:, shares.any(0)] ** 2 if shares.any() else np.ones((len(shares), 1))
        self._group_shares = groups.T @ shares / groups.sum(0).clip(1e-9)[:, None]
        self.measured, by_group = _measure_variances(history, gap, groups)
        self.parameters = VolatilityParameters(*self._prior)
        self._log_scales = np.zeros(1)
        if by_group:
            self._fit(np.log(by_group))

    def _interval(self, origin: int, end: int) -> TrainingInterval:
        return TrainingInterval.of(self._history, origin, self._history.plan_between(origin, end))

    def _base_variance(self, parameters: VolatilityParameters, log_scale: float, interval: TrainingInterval) -> float:
        """Give the base variance of a feature whose exposure does not change."""
        if not interval.amount:
            return 0.0
        relative_amount = interval.amount / interval.clock
        relative_clock = interval.clock / max(self._history.clock[-1], interval.amount * 1e-9)
        return np.exp(log_scale) * relative_amount**parameters.amount_power * relative_clock**parameters.trend

    def _variance(
        self,
        parameters: VolatilityParameters,
        log_scale: float,
        interval: TrainingInterval,
        shares: Float[np.ndarray, "row domain"],
    ) -> Variance:
        base = self._base_variance(parameters, log_scale, interval) * interval.exposure_factor(parameters, shares)
        return Variance(base, interval.mix_change_variance(parameters, shares))

    def _fit(self, log_variances: Float[np.ndarray, "transition group"]) -> None:
        """Solve for the parameters, a bias for each group, and a log scale for each pair of neighbouring steps."""
        intervals = [self._interval(*transition) for transition in self.measured]
        groups = log_variances.shape[1]
        splits = [len(self._prior), len(self._prior) + groups]
        prior_spread = np.array(CONSTANTS.prior_spread)
        group_noise = CONSTANTS.group_noise_factor * CONSTANTS.noise

        def residuals(unknowns: Float[np.ndarray, " unknown"]) -> Float[np.ndarray, " residual"]:
            values, biases, log_scales = np.split(unknowns, splits)
            parameters = VolatilityParameters(*values)
            misses = []
            for (origin, end), interval, observed in zip(self.measured, intervals, log_variances, strict=True):
                variance = self._variance(parameters, log_scales[origin:end].mean(), interval, self._group_shares)
                miss = observed - biases - np.log(variance.total)
                # The tails are heavy, because a burst that the plan does not explain should not be expected again.
                misses += [[np.arcsinh(miss.mean() / CONSTANTS.noise)], np.arcsinh((miss - miss.mean()) / group_noise)]
            priors = (
                (values - self._prior) / prior_spread,
                biases,
                [CONSTANTS.centring * biases.mean()],
                np.diff(log_scales) / CONSTANTS.drift,
            )
            return np.concatenate([*misses, *priors])

        unscaled = self._base_variance(VolatilityParameters(*self._prior), 0, intervals[-1])
        log_scale = log_variances[-1].mean() - np.log(unscaled)
        start = np.concatenate([self._prior, np.zeros(groups), np.full(len(self._history) - 1, log_scale)])
        values, _, self._log_scales = np.split(least_squares(residuals, start, ftol=1e-5).x, splits)
        self.parameters = VolatilityParameters(*values)

    def coming(self, plan: Plan) -> Variance:
        """Forecast each feature's variance from the cutoff to the plan's end."""
        interval = TrainingInterval.of(self._history, len(self._history) - 1, plan)
        variance = self._variance(self.parameters, self._log_scales[-1], interval, self._history.domain_shares)
        return Variance(*(part.clip(None, CONSTANTS.most_variance) for part in variance))

    def past(self, origin: int, end: int) -> Variance:
        """Give each feature's variance in a measured transition, scaled so that the whole is as measured."""
        log_scale = self._log_scales[origin:end].mean()
        variance = self._variance(self.parameters, log_scale, self._interval(origin, end), self._history.domain_shares)
        fitted = np.average(np.sqrt(variance.total), weights=self._history.threshold_weight[origin].sum(0)) ** 2
        return Variance(*(part * self.measured[origin, end] / fitted for part in variance))


def _measure_variances(
    history: History, gap: int, groups: Float[np.ndarray, "feature group"]
) -> tuple[dict[tuple[int, int], float], list[Float[np.ndarray, " group"]]]:
    """Measure each transition's variance over all features, and in the same order over each group of them."""
    overall, by_group = {}, []
    transitions = [(int(origin), int(origin + length)) for length in {1, gap} for origin in history.origins(length)]
    for origin, end in transitions:
        edge_weight = history.threshold_weight[origin]
        change = (np.abs(history.level[end] - history.level[origin]) * edge_weight).sum(0, dtype=float)
        weight = edge_weight.sum(0, dtype=float)
        if change.any() and history.clock[end] > history.clock[origin]:
            mean_change = change.sum() / weight.sum()
            overall[origin, end] = float(mean_change) ** 2
            # Each group is shrunk to the whole by one edge's worth, so that an empty one says nothing.
            by_group.append(((change @ groups + mean_change) / (weight @ groups + 1)) ** 2)
    return overall, by_group
