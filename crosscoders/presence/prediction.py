"""A prior's own forecast: each edge's chain, filtered to the last checkpoint and run on through more training."""

from dataclasses import replace

import torch
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.presence.inference import choose_warp, live_features, warped
from crosscoders.presence.likelihood import StrengthDensity
from crosscoders.priors import Family, MaskModel, learn_prior

_FEATURES_FOR_PRIOR = 128


class PriorForecaster:
    """`value` and `error` are [step, component, feature] strengths in units of the threshold.

    `clock` is the training done by each step, and `exposure` is as in `Setting`.
    """

    def __init__(
        self, value: Tensor, error: Tensor, layout: Layout, clock: Tensor, exposure: Tensor, seed: int
    ) -> None:
        generator, self._shape, self._clock = torch.Generator().manual_seed(seed), value.shape[1:], clock
        self._live = live_features(value, error, generator)
        value, error = value[..., self._live], error[..., self._live]
        self._evidence = StrengthDensity.fit(value, error, generator).evidence(value, error).log_ratio
        self._sample = self._evidence[..., :_FEATURES_FOR_PRIOR]
        start = Family(dynamics="refresh").guess(layout, len(self._live))  # one clock serves every family
        self._warp, _ = choose_warp(start, layout, clock, self._sample)
        self._setting = warped(layout, clock, self._warp, exposure[:, self._live])
        self._models: dict[Family, MaskModel] = {}

    def presence(self, family: Family, clock: float, exposure: Tensor) -> Tensor:
        """[component, feature], once `clock` of training has been done in all, with this [feature] exposure."""
        if self._clock[-1] == self._clock[0]:
            family = replace(family, dynamics="refresh")  # the only one that does not drift before it has learned
        if family not in self._models:
            start, few = family.guess(self._setting.layout, len(self._live)), slice(_FEATURES_FOR_PRIOR)
            self._models[family] = MaskModel(learn_prior(start, self._setting.of(few), self._sample)[0], self._setting)
        first, last = (self._clock[[0, -1]] ** self._warp).tolist()
        interval = max(clock**self._warp - last, 0.0)
        # With no interval in the past to measure it by, any counts as a usual one.
        interval = interval * (len(self._clock) - 1) / (last - first) if last > first else float(interval > 0)
        probability = self._evidence.new_zeros(self._shape)
        probability[:, self._live] = self._models[family].predict(self._evidence, interval, exposure[self._live])
        return probability
