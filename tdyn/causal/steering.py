"""Steering: features scaled, removed or added in the running model.

A feature's value â is read from an unedited pass of the same tokens. Each chosen edge's write then changes by

    ((factor − 1) · â + amount) · v,

less as much of that as earlier changes have already brought about. A factor of 0 is thus the ablation to `zero`.
"""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from crosscoders import InputError, Layout
from crosscoders.runtime import torch_defaults
from tdyn.causal.ablation import CheckpointDecoders, Edge, stream_edits
from tdyn.inputs.probe.encoding import leading_ids, special_ids
from tdyn.model.hooked import HookedCheckpoint
from tdyn.progress import logger

type Target = int | tuple[str, int]
"""It is a feature in every component that holds it, or a (component, feature) pair."""


def edges_named(target: Any, layout: Layout, mask: Bool[np.ndarray, "component feature"]) -> list[Edge]:
    """List the present edges of a `Target`. A pair whose edge is absent is refused."""
    name, feature = target if isinstance(target, tuple) and len(target) == 2 else (None, target)
    if not isinstance(feature, Integral) or feature not in range(mask.shape[1]):
        raise InputError(f"there is no feature {feature!r}: they are 0 to {mask.shape[1] - 1}")
    feature = int(feature)
    if name is None:
        return [(component, feature) for component in np.flatnonzero(mask[:, feature]).tolist()]
    if not mask[component := component_named(name, layout), feature]:
        raise InputError(f"{name} does not hold feature {feature} at this step")
    return [(component, feature)]


def component_named(name: str, layout: Layout) -> int:
    if name not in layout.names:
        raise InputError(f"there is no component {name!r}: the fit has {', '.join(layout.names)}")
    return layout.names.index(name)


class Steering:
    """The changes that are asked for, at a checkpoint with this mask. Factors that meet on an edge multiply."""

    def __init__(
        self,
        layout: Layout,
        mask: Bool[np.ndarray, "component feature"],
        scale: Collection[tuple[Target, float]],
        add: Mapping[Target, float],
        positions: Collection[int] | None,
    ) -> None:
        self._factors, self._amounts = np.ones(mask.shape, np.float32), np.zeros(mask.shape, np.float32)
        for target, factor in scale:
            factor = _number(factor, target)
            if not (edges := edges_named(target, layout, mask)):
                logger.warning("No component holds feature %s at this step, so scaling it changes nothing.", target)
            for edge in edges:
                self._factors[edge] *= factor
        for target, amount in add.items():
            if not (edges := edges_named(target, layout, mask)):
                raise InputError(f"no component holds feature {target} at this step, so it has no direction to add")
            for edge in edges:
                self._amounts[edge] += _number(amount, target)
        if positions is not None and not all(isinstance(each, Integral) and int(each) > 0 for each in positions):
            raise InputError("`positions` must be whole numbers from 1 on: a sequence's first token is never edited")
        self._positions = positions

    @torch_defaults()
    def hooks(
        self,
        hooked: HookedCheckpoint,
        dictionary: CheckpointDecoders,
        tokenizer: Any,
        ids: Int[Tensor, "sequence position"],
        positions: Int[Tensor, "sequence position"],
        run_unedited: Callable[[], Any],
    ) -> AbstractContextManager[None]:
        """Give the hooks for one call of the model."""
        editable = ~torch.isin(ids, ids.new_tensor(sorted(special_ids(tokenizer))))
        editable &= positions >= max(len(leading_ids(tokenizer)), 1)
        writes = hooked.writes_in(run_unedited)
        code = dictionary.read_code(dictionary.limit(writes, hooked.layout))
        writes, code = (rearrange(each, "(row at) column -> row at column", row=len(ids)) for each in (writes, code))
        chosen = editable
        if self._positions is not None:
            chosen = editable & torch.isin(positions, positions.new_tensor(list(self._positions)))
        removed = {
            component: self._removed(component, code, dictionary.decoders[:, columns]) * chosen[..., None]
            for component, columns in enumerate(hooked.layout.columns)
            if self._changed(component).size
        }
        return hooked.editing(stream_edits(hooked, removed, (), lambda: (writes, editable[..., None])), len(ids))

    def _changed(self, component: int) -> Int[np.ndarray, " chosen"]:
        return np.flatnonzero((self._factors[component] != 1) | (self._amounts[component] != 0))

    def _removed(
        self, component: int, code: Float[Tensor, "row position feature"], decoders: Float[Tensor, "feature coordinate"]
    ) -> Float[Tensor, "row position coordinate"]:
        features = self._changed(component)
        factors, amounts = (code.new_tensor(each[component, features]) for each in (self._factors, self._amounts))
        return ((1 - factors) * code[..., features.tolist()] - amounts) @ decoders[features.tolist()]


def _number(value: Any, target: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"feature {target} needs a finite number, and has {value!r}")
    return float(value)
