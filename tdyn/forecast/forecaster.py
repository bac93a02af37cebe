"""Every model, side by side, for one cutoff."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float

from crosscoders.presence import PriorForecaster
from crosscoders.priors import DYNAMICS, Family
from tdyn.forecast import baselines
from tdyn.forecast.default_model import DefaultModel
from tdyn.forecast.history import SURE, History, Plan, feature_exposure, window
from tdyn.forecast.look_ahead import LookAhead, foresee
from tdyn.forecast.novelty import expected_novelty

_MOST_EDGES_FOR_DEPENDENT = 200_000
"""Above this, the dependent buffet is left out, because it would swamp the job's cost."""
_MASK_BASELINES = {
    model.__name__: model
    for model in (
        baselines.base_rate,
        baselines.copy_last,
        baselines.markov,
        baselines.mask_history,
    )
}


class Forecaster:
    """Each model gives the probability that an edge is on at a plan's end, whatever else has been asked for.

    `pilots` are the histories of other runs, which the default model also learns from. `family` gives the allocation
    of the prior's forecasts, and is by default that of `Family()`.
    """

    def __init__(
        self, history: History, pilots: Sequence[History] = (), family: Family | None = None, seed: int = 0
    ) -> None:
        self.history = history
        self._pilots = pilots
        self._family = family or Family()
        self._seed = seed
        self._default_models: dict[int, DefaultModel] = {}

    def of(self, history: History) -> "Forecaster":
        """Make a forecaster of another history, with the same pilots, prior and seed."""
        return Forecaster(history, self._pilots, self._family, self._seed)

    def _default_model(self, horizon: int) -> DefaultModel:
        gap = self.history.gap(horizon)
        if gap not in self._default_models:
            self._default_models[gap] = DefaultModel(self.history.latest(window(gap)), gap, self._pilots, self._seed)
        return self._default_models[gap]

    def learned(self, plan: Plan) -> bool:
        """Say whether the history and the pilots are enough for the default model. See `default`."""
        return self._default_model(plan.horizon).can_learn

    def default(self, plan: Plan, look_ahead: LookAhead | None = None) -> Float[np.ndarray, "component feature"]:
        """With too little to learn from, this is last strength, which only a plan that intervenes then moves."""
        if look_ahead is None:
            return (
                self._default_model(plan.horizon).probability(plan) if self.learned(plan) else self.last_strength(plan)
            )
        rehearsal = self._default_model(1).rehearsal if self.learned(plan) else None
        foresight = foresee(look_ahead, self.history.threshold_weight[-1], rehearsal, self._amount(plan))
        if self.learned(plan):
            probability = self._default_model(plan.horizon).probability(plan, foresight)
        else:
            probability = self.last_strength(plan, foresight.shift * look_ahead.intervenes)
        return np.where(look_ahead.ablated[:, None], SURE, probability)

    def _amount(self, plan: Plan) -> float:
        """What a look-ahead shows is mostly quick, so a short plan has the root of its share of it."""
        before, now = np.r_[0, self.history.clock][-2:]
        return float(np.clip((plan.clock - now) / max(now - before, 1e-300), 0, 1) ** 0.5)

    def last_strength(
        self, plan: Plan, shift: Float[np.ndarray, "component feature"] | float = 0.0
    ) -> Float[np.ndarray, "component feature"]:
        """It is corrected as the default model is for a code that has seen the history.

        One checkpoint has no transition to calibrate it on, and gets the prior's forecast.
        """
        if len(self.history) < 2:
            return self.prior(plan)
        rise = self._default_model(plan.horizon).unseen_rise(plan)
        return baselines.last_strength(self.history, plan.horizon, rise + shift)

    def novelty(self, plan: Plan) -> Float[np.ndarray, " component"]:
        """Forecast the rise in each component's held-out FVU."""
        return expected_novelty(self._default_model(plan.horizon), plan)

    @cached_property
    def _prior_forecaster(self) -> PriorForecaster:
        recent = self.history.latest(window(1))
        value, error, clock = map(torch.from_numpy, (recent.strength, recent.error, recent.clock))
        exposure = feature_exposure(recent.domain_shares, recent.clock, recent.clock_by_domain)
        return PriorForecaster(value, error, recent.layout, clock, torch.from_numpy(exposure), self._seed)

    def prior(self, plan: Plan, dynamics: str = "refresh") -> Float[np.ndarray, "component feature"]:
        """Run the prior's chain on through the plan. Of the dynamics, refresh foresees no drift where none was seen."""
        clock = np.array([self.history.clock[-1], plan.clock])
        clock_by_domain = np.array([self.history.clock_by_domain[-1], plan.clock_by_domain])
        exposure = torch.from_numpy(feature_exposure(self.history.domain_shares, clock, clock_by_domain)[0])
        family = replace(self._family, dynamics=dynamics)
        presence = self._prior_forecaster.presence(family, float(plan.clock), exposure)
        return presence.double().numpy().clip(SURE, 1 - SURE)

    def priors(self, plan: Plan) -> dict[str, Float[np.ndarray, "component feature"]]:
        """Give the prior's forecast under each dynamics."""
        small = self.history.strength[-1].size <= _MOST_EDGES_FOR_DEPENDENT
        forecasts = {f"prior_{name}": self.prior(plan, name) for name in DYNAMICS if small or name != "dependent"}
        return forecasts | {"prior": forecasts["prior_refresh"]}

    @cached_property
    def _unexposed(self) -> "Forecaster":
        pilots = [pilot.without_exposure() for pilot in self._pilots]
        return Forecaster(self.history.without_exposure(), pilots, self._family, self._seed)

    def strength_history(self, plan: Plan) -> Float[np.ndarray, "component feature"]:
        """Forecast with a default model that is told nothing of exposure."""
        blind = self._unexposed
        return blind.default(Plan(plan.horizon, blind.history.clock[-1] + plan.horizon, np.zeros(0)))

    def baselines(self, plan: Plan) -> dict[str, Float[np.ndarray, "component feature"]]:
        by_mask = {name: model(self.history, plan.horizon) for name, model in _MASK_BASELINES.items()}
        return by_mask | {"last_strength": self.last_strength(plan)}
