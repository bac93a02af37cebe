"""Every model, side by side, for one cutoff."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from crosscoders.presence import PriorForecaster
from crosscoders.priors import DYNAMICS, Family
from tdyn.forecast import baselines
from tdyn.forecast.default_model import DefaultModel
from tdyn.forecast.history import SURE, History, Plan, feature_exposure, window
from tdyn.forecast.novelty import expected_novelty

_MOST_EDGES_FOR_DEPENDENT = 200_000
BASELINES = {
    each.__name__: each
    for each in (
        baselines.base_rate,
        baselines.copy_last,
        baselines.markov,
        baselines.mask_history,
        baselines.last_strength,
    )
}


class Forecaster:
    """Each forecast is [component, feature], and depends on no other that was asked for."""

    def __init__(
        self, history: History, pilots: Sequence[History] = (), family: Family | None = None, seed: int = 0
    ) -> None:
        self.history, self._pilots, self._family, self._seed = history, pilots, family or Family(), seed
        self._default_models: dict[int, DefaultModel] = {}

    def of(self, history: History) -> "Forecaster":
        """The same in all else."""
        return Forecaster(history, self._pilots, self._family, self._seed)

    def _default_model(self, horizon: int) -> DefaultModel:
        gap = self.history.gap(horizon)
        if gap not in self._default_models:
            self._default_models[gap] = DefaultModel(self.history.latest(window(gap)), gap, self._pilots, self._seed)
        return self._default_models[gap]

    def learned(self, plan: Plan) -> bool:
        """Whether the history and the pilots are enough for the default model. If not, it is the prior's."""
        return self._default_model(plan.horizon).can_learn

    def default(self, plan: Plan) -> np.ndarray:
        return self._default_model(plan.horizon).probability(plan) if self.learned(plan) else self.prior(plan)

    def novelty(self, plan: Plan) -> np.ndarray:
        return expected_novelty(self._default_model(plan.horizon), plan)

    @cached_property
    def _prior_forecaster(self) -> PriorForecaster:
        recent = self.history.latest(window(1))
        value, error, clock = (torch.from_numpy(each) for each in (recent.strength, recent.error, recent.clock))
        exposure = feature_exposure(recent.domain_shares, recent.clock, recent.clock_by_domain)
        return PriorForecaster(value, error, recent.layout, clock, torch.from_numpy(exposure), self._seed)

    def prior(self, plan: Plan, dynamics: str = "refresh") -> np.ndarray:
        """With the chosen allocation. Of the dynamics, refresh foresees no drift where the history shows none."""
        history, family = self.history, replace(self._family, dynamics=dynamics)
        clocks = (
            np.array([history.clock[-1], plan.clock]),
            np.array([history.clock_by_domain[-1], plan.clock_by_domain]),
        )
        exposure = torch.from_numpy(feature_exposure(history.domain_shares, *clocks)[0])
        return (
            self._prior_forecaster.presence(family, float(plan.clock), exposure).double().numpy().clip(SURE, 1 - SURE)
        )

    def priors(self, plan: Plan) -> dict[str, np.ndarray]:
        """With each dynamics. The dependent buffet would swamp a large job's cost."""
        small = self.history.strength[-1].size <= _MOST_EDGES_FOR_DEPENDENT
        names = [name for name in DYNAMICS if small or name != "dependent"]
        each = {f"prior_{name}": self.prior(plan, name) for name in names}
        return each | {"prior": each["prior_refresh"]}

    @cached_property
    def _unexposed(self) -> "Forecaster":
        pilots = [pilot.without_exposure() for pilot in self._pilots]
        return Forecaster(self.history.without_exposure(), pilots, self._family, self._seed)

    def strength_history(self, plan: Plan) -> np.ndarray:
        """The default model, told nothing of exposure."""
        blind = self._unexposed
        return blind.default(Plan(plan.horizon, blind.history.clock[-1] + plan.horizon, np.zeros(0)))

    def baselines(self, plan: Plan) -> dict[str, np.ndarray]:
        return {name: model(self.history, plan.horizon) for name, model in BASELINES.items()}
