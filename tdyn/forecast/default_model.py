"""The default model: the pace says how far levels will move, and a network which edges move most, and which way."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import stdtr

from tdyn.forecast.history import LEAST_TRANSITIONS, SURE, THRESHOLD_LEVEL, TRANSITIONS, History, Plan
from tdyn.forecast.network import Network
from tdyn.forecast.predictors import describe
from tdyn.forecast.volatility import VolatilityModel

_LEAST_THRESHOLD_WEIGHT = 150
_ROWS, _PILOT_TRANSITIONS = 120_000, 24
_FADING = 0.7
"""A transition counts this much less than the next."""
_PILOT_WEIGHT = 2.0
"""All pilots together count as this many of the latest transition."""
_BASE_DOUBT, _MIX_CHANGE_DOUBT = 0.4, 1.0
"""Standard deviations of the log of each part of the coming variance."""
_UNSEEN_RISE, _UNSEEN_RISE_PER_LEVEL = 0.4, 1.2
"""A change that the code has not seen lands on the widely held features, which the history cannot show. Per unit of
variance, a level rises by the first, and by the second for each unit of its feature's mean level above the usual."""
_TAIL_DEGREES, _TAIL_SCALE = 4, 1.42
"""A Student's t with the logistic's middle. The future holds more surprises than a history of known pace."""
_QUADRATURE = (-(3**0.5), 1 / 6), (0, 2 / 3), (3**0.5, 1 / 6)


class DefaultModel:
    """It learns from transitions that span `gap` checkpoints, and serves any plan."""

    def __init__(self, history: History, gap: int, pilots: Sequence[History] = (), seed: int = 0) -> None:
        self.history, self._gap, self._seed = history, gap, seed
        volatilities = [VolatilityModel(pilot, pilot.gap(gap)) for pilot in pilots]
        self.volatility = VolatilityModel(history, gap, volatilities)
        own = _transitions(self.volatility, gap)[-TRANSITIONS:]
        self._lessons = [(history, self.volatility, pair, _FADING ** (len(history) - 1 - pair[1])) for pair in own]
        for pilot, volatility in zip(pilots, volatilities, strict=True):
            pairs = _transitions(volatility, pilot.gap(gap))
            pairs = pairs[:: -(-len(pairs) // _PILOT_TRANSITIONS) or 1]
            self._lessons += [(pilot, volatility, pair, _PILOT_WEIGHT / len(pilots) / len(pairs)) for pair in pairs]

    @property
    def can_learn(self) -> bool:
        threshold_weight = sum(history.threshold_weight[origin].sum() for history, _, (origin, _), _ in self._lessons)
        return bool(
            self.volatility.measured
            and len(self._lessons) >= LEAST_TRANSITIONS
            and threshold_weight >= _LEAST_THRESHOLD_WEIGHT
        )

    @cached_property
    def _network(self) -> Network:
        rng, total = np.random.default_rng(self._seed), sum(lesson[-1] for lesson in self._lessons)
        inputs, changes = [], []
        for history, volatility, (origin, end), weight in self._lessons:
            threshold_weight, (base_variance, mix_change_variance) = (
                history.threshold_weight[origin].astype(float),
                volatility.past(origin, end),
            )
            drawn = rng.choice(
                threshold_weight.size, int(_ROWS * weight / total), p=threshold_weight.ravel() / threshold_weight.sum()
            )
            edges = np.unravel_index(drawn, threshold_weight.shape)
            inputs.append(
                np.stack(
                    [each[edges] for each in describe(history, origin, base_variance, mix_change_variance)], axis=1
                )
            )
            changes.append(
                ((history.level[end] - history.level[origin]) / np.sqrt(base_variance + mix_change_variance))[edges]
            )
        return Network.learn(np.concatenate(inputs), np.concatenate(changes, dtype=np.float32), self._seed)

    def change(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """[component, feature]: the centre of the coming change over its width, and that width over the pace."""
        inputs = describe(self.history, len(self.history) - 1, *self.volatility.coming(plan))
        rows = (np.stack(component, axis=1) for component in zip(*inputs, strict=True))
        centres, widths = zip(*map(self._network, rows), strict=True)
        return np.stack(centres), np.stack(widths)

    def probability(self, plan: Plan) -> np.ndarray:
        history, (base_variance, mix_change_variance), (centre, width) = (
            self.history,
            self.volatility.coming(plan),
            self.change(plan),
        )
        # Beyond the transitions that it was learned from, a trend is trusted less.
        centre = centre * (1 + min(self._gap / plan.horizon, 1)) / 2
        mean_level = history.level[-1].mean(0)
        usual = np.average(mean_level, weights=history.threshold_weight[-1].sum(0) + 1e-9)
        rise = (_UNSEEN_RISE + _UNSEEN_RISE_PER_LEVEL * (mean_level - usual)) * history.in_sample
        probability = np.zeros(centre.shape)
        for place, weight in _QUADRATURE:
            variance = base_variance * np.exp(place * _BASE_DOUBT) + mix_change_variance * np.exp(
                place * _MIX_CHANGE_DOUBT
            )
            above = history.level[-1] - THRESHOLD_LEVEL + rise * np.log1p(variance)
            widths_above = above / (width * np.sqrt(variance + 1e-18)) + centre
            probability += weight * stdtr(_TAIL_DEGREES, widths_above / _TAIL_SCALE)
        return probability.clip(SURE, 1 - SURE)


def _transitions(volatility: VolatilityModel, gap: int) -> list[tuple[int, int]]:
    return sorted(pair for pair in volatility.measured if pair[1] - pair[0] == gap)
