"""Keeping components from learning: frozen as they are, or ablated so that they write nothing."""

from collections.abc import Collection
from typing import Any

import torch

from crosscoders import InputError
from crosscoders.data import Component
from tdyn.causal.learning_coefficient import Masks, head_masks
from tdyn.model.hooked import HookedCheckpoint


class HeldWeights:
    """The weights of some components, by name, so that they can be held in any copy of the model.

    A frozen head keeps its query, key, value and output weights. An ablated one has its output weights held at 0. The
    norms before a component are not its own, and go on learning.
    """

    def __init__(self, hooked: HookedCheckpoint, frozen: Collection[str], ablated: Collection[str] = ()) -> None:
        weights = dict(hooked.model.named_parameters())
        self._masks: Masks = {}
        self._values: dict[str, torch.Tensor] = {}
        for name in [*frozen, *ablated]:
            component = hooked.layout.components[hooked.layout.names.index(name)]
            outputs = _output_weights(hooked, component) if name in ablated else set()
            for key, mask in _masks_of(hooked, component).items():
                mask = mask.to(hooked.device)
                self._masks[key] = self._masks.get(key, mask) | mask
                value = self._values.setdefault(key, weights[key].detach().clone())
                if id(weights[key]) in outputs:
                    value.masked_fill_(mask, 0)

    @torch.no_grad()
    def restore(self, model: Any) -> None:
        """Undo what a step did to them, weight decay included."""
        for key, mask in self._masks.items():
            weights = model.get_parameter(key)
            weights.copy_(torch.where(mask, self._values[key], weights))


def _masks_of(hooked: HookedCheckpoint, component: Component) -> Masks:
    if component.kind == "head":
        return head_masks(hooked, component.layer, component.index)
    layer = hooked.layers[component.layer]
    attention = set(layer.attention_module.modules())
    own = {
        id(weights)
        for module in layer.whole.module.modules()
        if module not in attention and any(weights.ndim > 1 for weights in module.parameters(recurse=False))
        for weights in module.parameters(recurse=False)
    }
    named = hooked.model.named_parameters()
    return {key: torch.ones(weights.shape, dtype=torch.bool) for key, weights in named if id(weights) in own}


def _output_weights(hooked: HookedCheckpoint, component: Component) -> set[int]:
    layer = hooked.layers[component.layer]
    projection = (layer.attention if component.kind == "head" else layer.mlp).projection
    if projection is None:
        raise InputError(f"{component.name} is a mixture of experts, which a plan can freeze but not ablate")
    return {id(weights) for weights in projection.parameters()}
