"""What a fit reads: activations that arrive a span of tokens at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.errors import InputError
from crosscoders.tensors import cut_spans

_SPAN_TOKENS = 4096
"""Longer spans make larger products, and hold more memory at once."""


class Source(Protocol):
    """A source gives the same tokens at every checkpoint. `spans` are consecutive ranges that cover them."""

    @property
    def layout(self) -> Layout: ...

    @property
    def spans(self) -> Sequence[slice]: ...

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Float[Tensor, "token width"]]:
        """Yield a float32 tensor for each span, which the caller may overwrite."""
        ...


class PackedActivations(NamedTuple):
    """The activations are `values + origin`, which lets the values have a short type such as bfloat16."""

    values: Float[Tensor, "token width"]
    origin: Float[Tensor, " width"]

    def restored(self, into: Float[Tensor, "row width"] | None = None) -> Float[Tensor, "token width"]:
        """Return the activations in float32.

        They are written to the first rows of `into` if that is given, and otherwise over `values` if those are float32.
        """
        whole = self.values.float() if into is None else into[: len(self.values)].copy_(self.values)
        return whole.add_(self.origin)


def read_centred(
    source: Source, checkpoint: int, spans: Sequence[slice], mean: Float[Tensor, " width"]
) -> Iterator[PackedActivations]:
    """Yield each span's activations less the mean, on the mean's device.

    A source can spare passes over its activations by offering `read_packed`, because then only the origin is shifted.
    """
    if read_packed := getattr(source, "read_packed", None):
        for values, origin in read_packed(checkpoint, spans):
            yield PackedActivations(values.to(mean.device), origin.to(mean.device) - mean)
    else:
        for chunk in source.read(checkpoint, spans):
            yield PackedActivations(chunk.to(mean.device).sub_(mean), torch.zeros_like(mean))


class TensorSource:
    """A source of activations in memory. Each checkpoint maps a component's name to its [token, width] tensor."""

    def __init__(self, checkpoints: Sequence[Mapping[str, Shaped[Tensor, "..."]]]) -> None:
        if not checkpoints or not checkpoints[0]:
            raise InputError("there are no activations to fit")
        shapes = [{name: tuple(tensor.shape) for name, tensor in tensors.items()} for tensors in checkpoints]
        first = shapes[0]
        if any(len(shape) != 2 for shape in first.values()) or len({shape[0] for shape in first.values()}) > 1:
            raise InputError(f"each component must be [token, width], over the same tokens; got {first}")
        for index, other in enumerate(shapes):
            if other != first:
                raise InputError(f"checkpoint {index} has shapes {other}, but checkpoint 0 has {first}")
        self._checkpoints = checkpoints
        self.layout = Layout.of({name: shape[1] for name, shape in first.items()})
        self.spans: Sequence[slice] = cut_spans(first[self.layout.names[0]][0], _SPAN_TOKENS)

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Float[Tensor, "token width"]]:
        tensors = self._checkpoints[checkpoint]
        for span in spans:
            yield torch.cat([tensors[name][span].detach().float() for name in self.layout.names], dim=1)
