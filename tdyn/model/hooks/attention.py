"""Where heads attend."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Integer
from torch import Tensor

from tdyn.model.hooks.architecture import Layer

_PATTERN_AT_ONCE = 2**28
"""A layer's pattern may have this many values (1 GB). A sequence that alone needs more is not watched."""


class AttentionRecorder:
    """It notes the position that each head attends to most.

    The first position does not count, because heads rest there when they have nothing to move.
    """

    def __init__(self, layers: Mapping[int, Layer], context: int) -> None:
        self._layers = layers
        self._type = torch.uint8 if context <= 256 else torch.int16
        self._seen: dict[int, list[Tensor]] = defaultdict(list)
        heads = max((layer.heads for layer in layers.values()), default=0)
        self.rows = _PATTERN_AT_ONCE // (heads * context**2) if heads else 0
        """A batch may have this many sequences."""

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """In a `with` block the model's attention is eager, since the fused kernels keep no pattern."""
        with ExitStack() as stack:
            if (usual := model.config._attn_implementation) != "eager":
                model.set_attn_implementation("eager")
                stack.callback(model.set_attn_implementation, usual)
            for index, layer in self._layers.items():
                stack.enter_context(layer.attention_module.register_forward_hook(partial(self._note, index)))
            yield

    def _note(self, layer: int, _: Any, __: Any, outputs: Any) -> None:
        for pattern in outputs if isinstance(outputs, tuple) else ():
            if isinstance(pattern, Tensor) and pattern.ndim == 4:
                positions = torch.arange(pattern.shape[2], device=pattern.device)
                pattern[..., 0] = 0  # the layer has done with it
                # NumPy's argmax is vectorised, and torch's on a CPU is not.
                most = torch.from_numpy(pattern.numpy().argmax(3)) if pattern.is_cpu else pattern.argmax(3)
                distance = (positions - most).to(self._type)
                self._seen[layer].append(rearrange(distance, "row head position -> head (row position)").cpu())

    def distances(self) -> dict[str, Integer[Tensor, " token"]]:
        """An architecture that does not show its pattern has no entries."""
        return {
            f"L{layer}.H{head}": distance.clone()
            for layer, batches in self._seen.items()
            for head, distance in enumerate(torch.cat(batches, 1))
        }
