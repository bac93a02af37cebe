"""The default model: the volatility says how far levels will move, and a network which move most, and which way."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtr

from tdyn.forecast.history import LEAST_TRANSITIONS, SURE, THRESHOLD_LEVEL, TRANSITIONS, History, Plan
from tdyn.forecast.look_ahead import Foresight, Rehearsal
from tdyn.forecast.network import Network
from tdyn.forecast.predictors import edge_predictors
from tdyn.forecast.volatility import Variance, VolatilityModel

_LEAST_THRESHOLD_WEIGHT = 150
"""With fewer edges' worth near the threshold, over all the transitions, the network would learn mostly noise."""
_ROWS = 120_000
"""This many edges are drawn to learn from, so that learning costs the same for any size of run."""
_PILOT_TRANSITIONS = 24
"""A longer pilot is thinned to this many transitions, because each costs a pass over all its edges."""
_FADING = 0.7
"""A transition weighs this share of the next one. Less follows a changing run sooner, and learns from fewer."""
_PILOT_WEIGHT = 2.0
"""All pilots together weigh as much as this many of the latest transition, so a long history outweighs them."""
_BASE_DOUBT, _MIX_CHANGE_DOUBT = 0.4, 1.0
"""The log of each part of the coming variance has this standard deviation. A change of mix is the less known."""
_UNSEEN_RISE, _UNSEEN_RISE_PER_LEVEL = 0.4, 1.2
"""A change that the code has not seen lands on the widely held features, which the history cannot show. Per unit of
variance, a level rises by the first, and by the second for each unit of its feature's mean level above the usual.
Both were chosen on reference run a and on toy runs."""
_TAIL_DEGREES, _TAIL_SCALE = 4, 1.42
"""This Student's t has the logistic's middle. The future holds more surprises than a past of known variance."""
_QUADRATURE = (-(3**0.5), 1 / 6), (0, 2 / 3), (3**0.5, 1 / 6)
"""These are the nodes and weights of the three-point Gauss–Hermite rule for a standard normal."""
_BLIND = Foresight()


class _Transition(NamedTuple):
    """A transition to learn from, in the run's own history or in a pilot's."""

    history: History
    volatility: VolatilityModel
    origin: int
    end: int
    weight: float

    def draw_edges(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "row predictor"], Float[np.ndarray, " row"]]:
        """Draw edges, mostly near the threshold, and give their predictors and their change over √variance."""
        weight = self.history.threshold_weight[self.origin].astype(float)
        edges = np.unravel_index(rng.choice(weight.size, count, p=weight.ravel() / weight.sum()), weight.shape)
        variance = self.volatility.past(self.origin, self.end)
        inputs = [column[edges] for column in edge_predictors(self.history, self.origin, variance).values()]
        change = (self.history.level[self.end] - self.history.level[self.origin]) / np.sqrt(variance.total)
        return np.stack(inputs, axis=1), change[edges]


class Change(NamedTuple):
    """The network's forecast of each edge's change of level."""

    centre: Float[np.ndarray, "component feature"]
    """It is in units of the width."""
    width: Float[np.ndarray, "component feature"]
    """It is in units of √variance."""


class DefaultModel:
    """A forecast of each edge's change of level, with t a scaled Student's t:

        change = width · √variance · (centre + t) + rise · log(1 + variance)

    The volatility model gives the variance, the network gives the centre and the width, and the rise corrects for a
    history that its own code has seen. It learns from transitions that span `gap` checkpoints, in the history and in
    the `pilots` (other runs), and then serves any plan.
    """

    def __init__(self, history: History, gap: int, pilots: Sequence[History] = (), seed: int = 0) -> None:
        self.history = history
        self._gap = gap
        self._seed = seed
        pilot_volatilities = [VolatilityModel(pilot, pilot.gap(gap)) for pilot in pilots]
        self.volatility = VolatilityModel(history, gap, pilot_volatilities)
        self._transitions = [
            _Transition(history, self.volatility, origin, end, _FADING ** (len(history) - 1 - end))
            for origin, end in _measured_pairs(self.volatility, gap)[-TRANSITIONS:]
        ]
        for pilot, volatility in zip(pilots, pilot_volatilities, strict=True):
            pairs = _measured_pairs(volatility, pilot.gap(gap))
            pairs = pairs[:: ceil(len(pairs) / _PILOT_TRANSITIONS) or 1]
            self._transitions += [
                _Transition(pilot, volatility, origin, end, _PILOT_WEIGHT / len(pilots) / len(pairs))
                for origin, end in pairs
            ]

    @property
    def can_learn(self) -> bool:
        threshold_weight = sum(
            transition.history.threshold_weight[transition.origin].sum() for transition in self._transitions
        )
        return bool(
            self.volatility.measured
            and len(self._transitions) >= LEAST_TRANSITIONS
            and threshold_weight >= _LEAST_THRESHOLD_WEIGHT
        )

    @cached_property
    def _network(self) -> Network:
        rng = np.random.default_rng(self._seed)
        total = sum(transition.weight for transition in self._transitions)
        drawn = [transition.draw_edges(int(_ROWS * transition.weight / total), rng) for transition in self._transitions]
        inputs, changes = zip(*drawn, strict=True)
        return Network.learn(np.concatenate(inputs), np.concatenate(changes, dtype=np.float32), self._seed)

    def change(self, plan: Plan) -> Change:
        return self._change_after(len(self.history) - 1, self.volatility.coming(plan))

    def _change_after(self, origin: int, variance: Variance) -> Change:
        columns = edge_predictors(self.history, origin, variance).values()
        # The columns are stacked for one component at a time, because many of them are only broadcast.
        rows = (np.stack(component, axis=1) for component in zip(*columns, strict=True))
        centres, widths = zip(*map(self._network, rows), strict=True)
        return Change(np.stack(centres), np.stack(widths))

    @cached_property
    def rehearsal(self) -> Rehearsal | None:
        """Forecast the transition into the cutoff, if anything moved in it."""
        history, origin = self.history, len(self.history) - 2
        if not self.can_learn or (origin, origin + 1) not in self.volatility.measured:
            return None
        variance = self.volatility.past(origin, origin + 1)
        centre, width = self._change_after(origin, variance)
        width = width * np.sqrt(variance.total)
        return Rehearsal(history.level[-1] - history.level[-2], centre * width, width, history.threshold_weight[-2])

    def probability(self, plan: Plan, foresight: Foresight = _BLIND) -> Float[np.ndarray, "component feature"]:
        """Give the chance that each edge ends at or above the threshold, averaged over the doubt in the variance."""
        coming = self.volatility.coming(plan)
        base, mix_change = coming.base * foresight.base, coming.mix_change * foresight.mix_change
        centre, width = self.change(plan)
        # Beyond the transitions that it was learned from, a trend is trusted less.
        centre = foresight.trend * centre * (1 + min(self._gap / plan.horizon, 1)) / 2
        probability = np.zeros(centre.shape)
        for node, weight in _QUADRATURE:
            variance = base * np.exp(node * _BASE_DOUBT) + mix_change * np.exp(node * _MIX_CHANGE_DOUBT)
            own_width = width * np.sqrt(variance + 1e-18)
            rise = self._unseen_rise * np.log1p(variance - (1 - foresight.rise) * base * np.exp(node * _BASE_DOUBT))
            change = foresight.shift + centre * own_width + rise
            above = self.history.level[-1] + change - THRESHOLD_LEVEL
            widths_above = above / np.sqrt(own_width**2 + foresight.added_variance)
            probability += weight * stdtr(_TAIL_DEGREES, widths_above / _TAIL_SCALE)
        return probability.clip(SURE, 1 - SURE)

    def unseen_rise(self, plan: Plan) -> Float[np.ndarray, " feature"]:
        """Give the rise in level that comes only of leaving the checkpoints that the code has seen."""
        return self._unseen_rise * np.log1p(self.volatility.coming(plan).total) * bool(self.volatility.measured)

    @cached_property
    def _unseen_rise(self) -> Float[np.ndarray, " feature"]:
        mean_level = self.history.level[-1].mean(0)
        usual = np.average(mean_level, weights=self.history.threshold_weight[-1].sum(0) + 1e-9)
        return (_UNSEEN_RISE + _UNSEEN_RISE_PER_LEVEL * (mean_level - usual)) * self.history.in_sample


def _measured_pairs(volatility: VolatilityModel, gap: int) -> list[tuple[int, int]]:
    return sorted((origin, end) for origin, end in volatility.measured if end - origin == gap)
