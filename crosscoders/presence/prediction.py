"""A prior's own forecast: each edge's chain, filtered to the last checkpoint and run on through more training."""

from dataclasses import replace

import torch
from jaxtyping import Float, Real
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.presence.inference import choose_warp, live_features, warped
from crosscoders.presence.likelihood import StrengthDensity
from crosscoders.priors import Family, MaskModel, learn_prior

_FEATURES_FOR_PRIOR = 128
"""Each family's prior is learned from this many features, which trades the noise of its few numbers against time."""


class PriorForecaster:
    """Forecasts presence from the chains alone, under any family of priors.

    `value` and `error` are the strengths so far and their standard errors, in units of the threshold. `clock` is the
    training done by each step, and `exposure` is as in `Setting`.
    """

    def __init__(
        self,
        value: Float[Tensor, "step component feature"],
        error: Float[Tensor, "step component feature"],
        layout: Layout,
        clock: Real[Tensor, " step"],
        exposure: Float[Tensor, "interval feature"],
        seed: int,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        self._shape = value.shape[1:]
        self._clock = clock
        self._live = live_features(value, error, generator)
        value, error = value[..., self._live], error[..., self._live]
        self._evidence = StrengthDensity.fit(value, error, generator).evidence(value, error).log_ratio
        self._sample = self._evidence[..., :_FEATURES_FOR_PRIOR]
        start = Family(dynamics="refresh").guess(layout, len(self._live))  # one clock serves every family
        self._warp, _ = choose_warp(start, layout, clock, self._sample)
        self._setting = warped(layout, clock, self._warp, exposure[:, self._live])
        self._models: dict[Family, MaskModel] = {}

    def presence(
        self, family: Family, clock: float, exposure: Float[Tensor, " feature"]
    ) -> Float[Tensor, "component feature"]:
        """Forecast presence once `clock` of training has been done in all. `exposure` is that of the interval."""
        if self._clock[-1] == self._clock[0]:
            family = replace(family, dynamics="refresh")  # the only one that does not drift before it has learned
        model = self._model(family)
        probability = self._evidence.new_zeros(self._shape)
        probability[:, self._live] = model.predict(self._evidence, self._interval_until(clock), exposure[self._live])
        return probability

    def _model(self, family: Family) -> MaskModel:
        if family not in self._models:
            start = family.guess(self._setting.layout, len(self._live))
            prior, _ = learn_prior(start, self._setting.of(slice(_FEATURES_FOR_PRIOR)), self._sample)
            self._models[family] = MaskModel(prior, self._setting)
        return self._models[family]

    def _interval_until(self, clock: float) -> float:
        """Measure the warped training after the last checkpoint, in units of the past's mean interval."""
        first, last = (self._clock[[0, -1]] ** self._warp).tolist()
        interval = max(clock**self._warp - last, 0.0)
        # With no interval in the past to measure it by, any counts as a usual one.
        return interval * (len(self._clock) - 1) / (last - first) if last > first else float(interval > 0)
