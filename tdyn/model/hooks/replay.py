"""Running one layer again with something taken out of just one of its inputs: queries, keys, values or the MLP's.

What is read is the **hidden** state, which is the input of the last linear map: every head's z, or the MLP's channels.
Heads do not mix before that map. So all heads' keys can be changed at once, and each head's z is then what it would be
if its key alone had changed. That holds for grouped queries, rotary positions and norms of queries and keys alike.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel

from tdyn.model.hooks.architecture import HookOutput, Layer, Writer

HEAD_INPUTS = ("q", "k", "v")
MLP_INPUT = "mlp"

Hidden = Float[Tensor, "token _channel"]


class Finished(Exception):
    """Ends a forward pass once all that is wanted has been read."""


class BlockCall(NamedTuple):
    """The arguments with which the model called a layer."""

    positional: tuple[Any, ...]
    named: dict[str, Any]

    @property
    def stream(self) -> Float[Tensor, "sequence position d_model"]:
        return self.positional[0] if self.positional else self.named["hidden_states"]

    def repeat(self, block: Module, stream: Float[Tensor, "sequence position d_model"]) -> None:
        """Call it again on another stream, until a hook says that it has finished."""
        with suppress(Finished):
            if self.positional:
                block(stream, *self.positional[1:], **self.named)
            else:
                block(**self.named | {"hidden_states": stream})


@contextmanager
def replaced(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    """In a `with` block, calling the module calls `forward` in place of its own."""
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        del module.__dict__["forward"]


@torch.enable_grad()
def label_columns(layer: Layer, call: BlockCall) -> list[Int[Tensor, " _column"]]:
    """Give each output of each of `layer.qkv` its index in `HEAD_INPUTS`. The call needs two positions or more.

    Fused projections order their outputs in several ways, so the order is found from what z depends on. At the first
    position that is only the value. At the second it is also the first one's key, and never the first one's query.
    """
    if len(layer.qkv) != 1:
        return [torch.tensor([index]) for index in range(len(layer.qkv))]
    generator, (fused,) = torch.Generator().manual_seed(0), layer.qkv
    outputs = torch.randn(fused(call.stream).shape, generator=generator).to(call.stream).requires_grad_()
    seen: dict[Writer, Tensor] = {}
    with replaced(fused, lambda _: outputs), _reading(layer.attention, seen, last=True), sdpa_kernel(SDPBackend.MATH):
        call.repeat(layer.whole.module, call.stream)
    value, key_or_value = (
        torch.autograd.grad(z.square().sum(), outputs, retain_graph=True)[0][0, 0] != 0
        for z in seen[layer.attention][:2]
    )
    return [value.long() + key_or_value]


class LayerReplay:
    """One layer on one batch. `columns` come from `label_columns`."""

    def __init__(self, layer: Layer, call: BlockCall, columns: Sequence[Int[Tensor, " _column"]]) -> None:
        self._layer = layer
        self._call = call
        self._columns = [labels.to(call.stream.device) for labels in columns]
        self._attention_write: Tensor | None = None
        with torch.no_grad():
            self._projected, self._hidden = self._run(call.stream, None)

    def _writer(self, via: str) -> Writer:
        return self._layer.mlp if via == MLP_INPUT else self._layer.attention

    def hidden(self, via: str) -> Hidden:
        """Give the unedited hidden state of the heads or the MLP, whichever has this input."""
        return self._hidden[self._writer(via)]

    def write(self, via: str, hidden: Hidden) -> Float[Tensor, "token d_model"]:
        """Give what all the heads, or the MLP, add to the stream from this hidden state."""
        writer = self._writer(via)
        if writer.projection is None:
            return hidden
        projected = writer.projection.forward(hidden)
        return writer.module.forward(projected) if writer.normalised else projected

    def without(
        self, removed: Float[Tensor, "sequence position d_model"], vias: Collection[str], from_own_heads: bool = False
    ) -> dict[str, Hidden]:
        """For each of these inputs, give the hidden state if that input alone lacks what is `removed` from the stream.

        What was written by the layer's own heads can reach only its MLP.
        """
        stream = self._call.stream
        if from_own_heads:
            return {MLP_INPUT: self._run(stream, removed)[1][self._layer.mlp]}
        projected, hidden = self._run(stream - removed, None, with_mlp=MLP_INPUT in vias)
        return {via: hidden[self._layer.mlp] if via == MLP_INPUT else self._attend(projected, via) for via in vias}

    def _run(
        self,
        stream: Float[Tensor, "sequence position d_model"],
        from_heads: Float[Tensor, "sequence position d_model"] | None,
        with_mlp: bool = True,
    ) -> tuple[dict[Module, Float[Tensor, "sequence position _column"]], dict[Writer, Hidden]]:
        """Give the outputs of `qkv`, and the hidden states. The heads write as they first did, less `from_heads`."""
        layer = self._layer
        projected: dict[Module, Tensor] = {}
        hidden: dict[Writer, Tensor] = {}

        def keep(projection: Module, _: Any, output: Float[Tensor, "sequence position column"]) -> None:
            projected[projection] = output.clone()  # some models go on to clip it in place
            if not with_mlp and len(projected) == len(layer.qkv):
                raise Finished

        def hold(written: HookOutput) -> Float[Tensor, "token d_model"]:
            if self._attention_write is None:
                self._attention_write = written.output.clone()
            change = self._attention_write - written.output
            return change if from_heads is None else change - from_heads.view_as(change)

        with ExitStack() as hooks:
            for projection in layer.qkv:
                hooks.enter_context(projection.register_forward_hook(keep))
            hooks.enter_context(layer.attention.watched(hold))
            hooks.enter_context(_reading(layer.attention, hidden, last=False))
            hooks.enter_context(_reading(layer.mlp, hidden, last=True))
            self._call.repeat(layer.whole.module, stream)
        return projected, hidden

    def _attend(self, changed: Mapping[Module, Float[Tensor, "sequence position _column"]], via: str) -> Hidden:
        """Run the attention with these outputs of `qkv` for one input, and the unedited ones for the other two."""
        layer = self._layer
        hidden: dict[Writer, Tensor] = {}
        with ExitStack() as hooks:
            for projection, labels in zip(layer.qkv, self._columns, strict=True):
                mixed = torch.where(labels == HEAD_INPUTS.index(via), changed[projection], self._projected[projection])
                hooks.enter_context(replaced(projection, partial(lambda output, _: output, mixed)))
            hooks.enter_context(_reading(layer.attention, hidden, last=True))
            self._call.repeat(layer.whole.module, self._call.stream)
        return hidden[layer.attention]


@contextmanager
def _reading(writer: Writer, hidden: dict[Writer, Hidden], last: bool) -> Iterator[None]:
    """In a `with` block, note the writer's hidden state. A mixture of experts has none but its write."""

    def note(values: Float[Tensor, "*batch channel"]) -> None:
        hidden[writer] = rearrange(values, "... channel -> (...) channel")
        if last:
            raise Finished

    if writer.projection is None:
        with writer.watched(lambda written: note(written.output)):
            yield
    else:
        with writer.projection.register_forward_pre_hook(lambda _, given: note(given[0])):
            yield
