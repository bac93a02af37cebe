"""What a fit reads: activations that arrive a span of tokens at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.errors import InputError
from crosscoders.tensors import cut_spans


class Source(Protocol):
    """The same tokens at every checkpoint. `spans` are consecutive ranges that cover them."""

    @property
    def layout(self) -> Layout: ...

    @property
    def spans(self) -> Sequence[slice]: ...

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]:
        """Yield a float32 [token, width] tensor for each span, which the caller may overwrite."""
        ...


class PackedActivations(NamedTuple):
    """Activations as [token, width] values, perhaps of a short type, about a [width] origin."""

    values: Tensor
    origin: Tensor

    def restored(self, into: Tensor | None = None) -> Tensor:
        """In float32, in the first rows of `into` if that is given."""
        whole = self.values.float() if into is None else into[: len(self.values)].copy_(self.values)
        return whole.add_(self.origin)


def read_centred(source: Source, checkpoint: int, spans: Sequence[slice], mean: Tensor) -> Iterator[PackedActivations]:
    """Less the mean, on its device. A source can spare passes over its activations by offering `read_packed`."""
    if read_packed := getattr(source, "read_packed", None):
        for values, origin in read_packed(checkpoint, spans):
            yield PackedActivations(values.to(mean.device), origin.to(mean.device) - mean)
    else:
        for chunk in source.read(checkpoint, spans):
            yield PackedActivations(chunk.to(mean.device).sub_(mean), torch.zeros_like(mean))


class TensorSource:
    """Activations already in memory: for each checkpoint, a [token, width] tensor per component."""

    def __init__(self, checkpoints: Sequence[Mapping[str, Tensor]]) -> None:
        if not checkpoints or not checkpoints[0]:
            raise InputError("there are no activations to fit")
        shapes = [{name: tuple(tensor.shape) for name, tensor in each.items()} for each in checkpoints]
        first = shapes[0]
        if any(len(shape) != 2 for shape in first.values()) or len({s[0] for s in first.values()}) > 1:
            raise InputError(f"each component must be [token, width], over the same tokens; got {first}")
        for index, other in enumerate(shapes):
            if other != first:
                raise InputError(f"checkpoint {index} has shapes {other}, but checkpoint 0 has {first}")
        self._checkpoints = checkpoints
        self.layout = Layout.of({name: shape[1] for name, shape in first.items()})
        self.spans: Sequence[slice] = cut_spans(first[self.layout.names[0]][0], 4096)

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]:
        tensors = self._checkpoints[checkpoint]
        for span in spans:
            yield torch.cat([tensors[name][span].detach().float() for name in self.layout.names], dim=1)
