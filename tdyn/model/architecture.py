"""Which modules of a model write to its residual stream. The only user of TransformerLens, which maps them.

The model itself stays plain: TransformerLens's bridge always runs eager attention, and is slow to build and to free.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module

from crosscoders.tensors import reciprocal


class HookOutput(NamedTuple):
    """One batch, as [token, …]."""

    output: Tensor
    inputs: Tensor
    """What `Writer.weights` turns into the output, but for a bias."""


@dataclass(frozen=True)
class Writer:
    """A layer's attention or MLP, or the whole layer."""

    module: Module
    """Its output is the write."""
    projection: Module | None = None
    """The last linear map. A mixture of experts has none."""
    normalised: bool = False
    """Whether `module` is an RMS norm that follows the projection, as in OLMo-2 and Gemma-2."""

    @cached_property
    def _unscaled(self) -> Tensor:
        weights: Any = self.projection.weight if self.projection else None
        return weights.T if isinstance(self.projection, Linear) else weights

    @cached_property
    def gain(self) -> Tensor:
        """[d_model]. Asked of the norm itself, since some store the gain and some the gain less one."""
        ones = torch.ones_like(self._unscaled[:1])
        return self.module.forward(1e4 * ones)[0] if self.normalised else ones[0]

    @property
    def weights(self) -> Tensor:
        """[input, d_model]"""
        return self._unscaled * self.gain

    @contextmanager
    def watched(self, react: Callable[[HookOutput], Tensor | None]) -> Iterator[None]:
        """What `react` returns is added to the stream. It must use what it is shown at once, or copy it."""
        inputs: list[Tensor] = []

        def after(_: Module, given: tuple[Tensor, ...], result: Any) -> Any:
            output = result if isinstance(result, Tensor) else result[0]
            rows = output.flatten(0, -2)
            before = inputs.pop().flatten(0, -2) if inputs else rows
            if self.normalised and self.projection:
                gained = given[0].flatten(0, -2) * self.gain
                before = before * (torch.linalg.vecdot(rows, gained) * reciprocal(gained.square().sum(1)))[:, None]
            change = react(HookOutput(rows, before))
            if change is None:
                return None
            changed = output + change.reshape(output.shape)
            return changed if isinstance(result, Tensor) else (changed, *result[1:])

        with ExitStack() as hooks:
            if self.projection:
                hooks.enter_context(self.projection.register_forward_pre_hook(lambda _, given: inputs.append(given[0])))
            hooks.enter_context(self.module.register_forward_hook(after))
            yield


class Layer(NamedTuple):
    attention: Writer
    mlp: Writer
    whole: Writer
    heads: int


def find_layers(model: Any) -> list[Layer]:
    from transformer_lens.factories.architecture_adapter_factory import (
        SUPPORTED_ARCHITECTURES,
        ArchitectureAdapterFactory,
    )
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf

    known = [kind.__name__ for kind in type(model).__mro__ if kind.__name__ in SUPPORTED_ARCHITECTURES]
    if not known:
        raise ValueError(f"TransformerLens does not know the architecture {type(model).__name__}")
    config = build_bridge_config_from_hf(model.config, known[0], "", torch.float32)
    try:
        blocks = ArchitectureAdapterFactory.select_architecture_adapter(config).component_mapping["blocks"]
        return [
            Layer(
                _writer(block, blocks.submodules, "attn", "o", "ln1_post"),
                _writer(block, blocks.submodules, "mlp", "out", "ln2_post"),
                Writer(block),
                config.n_heads,
            )
            for block in model.get_submodule(blocks.name)
        ]
    except (KeyError, AttributeError) as error:
        raise ValueError(f"{known[0]} is not a transformer with attention and an MLP in every layer") from error


def _writer(block: Module, parts: dict[str, Any], part: str, last: str, norm: str) -> Writer:
    # Outputs are read at the projection, since some parts add the stream to it before they return.
    module, inside = block.get_submodule(parts[part].name or ""), parts[part].submodules
    projection = module.get_submodule(inside[last].name) if last in inside or part == "attn" else None
    if norm in parts:
        return Writer(block.get_submodule(parts[norm].name), projection, normalised=True)
    return Writer(projection or module, projection)
