"""The prior's own forecast: each edge's chain, filtered to the last checkpoint and run on through more exposure."""

import torch
from torch import Tensor

from crosscoders.evidence import StrengthDensity
from crosscoders.layout import Layout
from crosscoders.presence import WARPS
from crosscoders.prior import MaskModel

_FEATURES_FOR_PRIOR = 256


class Outlook:
    """`value` and `error` are [step, component, feature] strengths in units of the threshold."""

    def __init__(
        self, value: Tensor, error: Tensor, layout: Layout, exposure: Tensor, hierarchy: bool, seed: int
    ) -> None:
        generator, self._shape, self._now = torch.Generator().manual_seed(seed), value.shape[1:], exposure[-1]
        live = ((value != 0) | (error != 0)).any(0).any(0).nonzero()[:, 0]
        self._live = live[torch.randperm(len(live), generator=generator)]
        value, error = value[..., self._live], error[..., self._live]
        self._evidence = StrengthDensity.fit(value, error, generator).evidence(value, error).log_ratio
        models = {warp: MaskModel(layout, (exposure**warp).diff(), value.device) for warp in WARPS}
        priors = {warp: models[warp].learn(self._evidence[..., :_FEATURES_FOR_PRIOR], hierarchy) for warp in WARPS}
        self._warp = max(WARPS, key=lambda warp: priors[warp][1])
        self._model, self._prior = models[self._warp], priors[self._warp][0]

    def presence(self, exposure: float) -> Tensor:
        """[component, feature], once this much training has been done in all."""
        interval = max(exposure**self._warp - float(self._now) ** self._warp, 0.0)
        probability = self._evidence.new_zeros(self._shape)
        probability[:, self._live] = self._model.predict(self._evidence, self._prior, interval)
        return probability
