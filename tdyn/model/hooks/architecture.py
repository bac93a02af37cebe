"""Which modules of a model write to its residual stream.

TransformerLens supplies the map of each architecture, and no other module imports it. The model itself stays plain,
because TransformerLens's bridge always runs eager attention, and is slow to build and to free.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn import Linear, Module

from crosscoders.tensors import reciprocal

_LARGE_INPUT = 1e4
"""An RMS norm turns a constant input into its gain, if the input is large enough to drown the norm's epsilon."""


class HookOutput(NamedTuple):
    """What a writer did in one batch."""

    output: Float[Tensor, "token d_model"]
    inputs: Float[Tensor, "token input"]
    """`Writer.weights` turns these into the output, but for a bias."""


@dataclass(frozen=True)
class Writer:
    """A layer's attention or MLP, or the whole layer."""

    module: Module
    """Its output is the write."""
    projection: Module | None = None
    """This is the last linear map. A mixture of experts has none, and nor has a whole layer."""
    normalised: bool = False
    """It is true if `module` is an RMS norm that follows the projection, as in OLMo-2 and Gemma-2."""

    @cached_property
    def _unscaled(self) -> Float[Tensor, "input d_model"]:
        assert self.projection is not None
        weights: Any = self.projection.weight
        return weights.T if isinstance(self.projection, Linear) else weights  # GPT-2's Conv1D is already this way round

    @cached_property
    def gain(self) -> Float[Tensor, " d_model"]:
        """Ask the norm itself for its gain, since some store the gain and some the gain less one."""
        ones = torch.ones_like(self._unscaled[:1])
        return self.module.forward(_LARGE_INPUT * ones)[0] if self.normalised else ones[0]

    @property
    def weights(self) -> Float[Tensor, "input d_model"]:
        return self._unscaled * self.gain

    def _norm_scale(
        self, before: Float[Tensor, "token d_model"], after: Float[Tensor, "token d_model"]
    ) -> Float[Tensor, " token"]:
        """Find the s for which after = s · gain · before, which is how the norm scaled each token."""
        gained = before * self.gain
        return torch.linalg.vecdot(after, gained) * reciprocal(gained.square().sum(1))

    @contextmanager
    def watched(self, react: Callable[[HookOutput], Float[Tensor, "*batch d_model"] | None]) -> Iterator[None]:
        """In a `with` block, show `react` each write, and add what it returns to the stream.

        It must use what it is shown at once, or copy it.
        """
        pending: list[Tensor] = []

        def after(_: Module, given: tuple[Any, ...], result: Any) -> Any:
            output = result if isinstance(result, Tensor) else result[0]
            rows = _by_token(output)
            inputs = _by_token(pending.pop()) if pending else rows
            if self.normalised and self.projection:
                inputs = inputs * self._norm_scale(_by_token(given[0]), rows)[:, None]
            change = react(HookOutput(rows, inputs))
            if change is None:
                return None
            changed = output + change.reshape_as(output)
            return changed if isinstance(result, Tensor) else (changed, *result[1:])

        with ExitStack() as hooks:
            if self.projection:
                before = self.projection.register_forward_pre_hook(lambda _, given: pending.append(given[0]))
                hooks.enter_context(before)
            hooks.enter_context(self.module.register_forward_hook(after))
            yield


def _by_token(values: Float[Tensor, "*batch channel"]) -> Float[Tensor, "token channel"]:
    return rearrange(values, "... channel -> (...) channel")


class Layer(NamedTuple):
    attention: Writer
    mlp: Writer
    whole: Writer
    heads: int
    attention_module: Module
    """With eager attention, its outputs include the pattern."""
    qkv: tuple[Module, ...]
    """These project the stream to the queries, keys and values: three, one fused, or none if it is done otherwise."""


def find_layers(model: Any) -> list[Layer]:
    """Find the writers of each layer of a transformers model. An unknown architecture raises ValueError."""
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
                block.get_submodule(blocks.submodules["attn"].name or ""),
                _qkv(block, blocks.submodules["attn"]),
            )
            for block in model.get_submodule(blocks.name)
        ]
    except (KeyError, AttributeError) as error:
        raise ValueError(f"{known[0]} is not a transformer with attention and an MLP in every layer") from error


def _qkv(block: Module, attention: Any) -> tuple[Module, ...]:
    module, inside = block.get_submodule(attention.name or ""), attention.submodules
    try:
        return tuple(module.get_submodule(inside[part].name) for part in (["qkv"] if "qkv" in inside else "qkv"))
    except (KeyError, AttributeError):
        return ()


def _writer(block: Module, parts: dict[str, Any], part: str, last: str, norm: str) -> Writer:
    """`part`, `last` and `norm` are TransformerLens's names for the part, its projection and any norm after it."""
    module = block.get_submodule(parts[part].name or "")
    inside = parts[part].submodules
    projection = module.get_submodule(inside[last].name) if last in inside or part == "attn" else None
    if norm in parts:
        return Writer(block.get_submodule(parts[norm].name), projection, normalised=True)
    # The output is read at the projection, since some parts add the stream to it before they return.
    return Writer(projection or module, projection)
