"""Taps: from what a writer did to its components' coordinates."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from tdyn.model.hooks.architecture import HookOutput, Writer


@dataclass(frozen=True)
class Tap:
    """Components of one size that share a writer, such as a layer's heads."""

    names: list[str]
    writer: Writer
    transform: Float[Tensor, "component input coordinate"] | None
    """It takes the writer's inputs to coordinates, and is None where the writer's output is the coordinates."""
    bases: Float[Tensor, "component coordinate d_model"]

    @classmethod
    def projected(cls, names: list[str], writer: Writer) -> Self:
        """Give each component an equal run z of the writer's inputs, which reaches the stream as z W.

        Its coordinates are z (W Wᵀ)^½, or z W itself where that takes no more numbers.
        """
        weights = rearrange(
            writer.weights, "(component input) d_model -> component input d_model", component=len(names)
        )
        count, inputs, d_model = weights.shape
        if inputs >= d_model:
            identity = torch.eye(d_model).to(weights)
            bases = repeat(identity, "coordinate d_model -> component coordinate d_model", component=count)
            return cls(names, writer, weights, bases)
        left, singular, right = torch.linalg.svd(weights.double(), full_matrices=False)
        root = left * singular[:, None] @ left.mT
        return cls(names, writer, root.float(), (left @ right).float())

    @property
    def width(self) -> int:
        return self.bases.shape[0] * self.bases.shape[1]

    def coordinates(self, written: HookOutput) -> Float[Tensor, "token component coordinate"]:
        if self.transform is None:
            return written.output[:, None]
        inputs = rearrange(
            written.inputs, "token (component input) -> component token input", component=len(self.names)
        )
        return rearrange(inputs @ self.transform, "component token coordinate -> token component coordinate")


class LayerTaps(NamedTuple):
    """The fields are in the layout's order, and `StreamPosition.stage` indexes them."""

    heads: Tap
    mlp: Tap
    residual: Tap


def record(seen: dict[str, Float[Tensor, "token _component _coordinate"]], tap: Tap, written: HookOutput) -> None:
    seen[tap.names[0]] = tap.coordinates(written).clone()


def fill(columns: Float[Tensor, "token column"], tap: Tap, written: HookOutput) -> None:
    # Splitting an axis always gives a view, so this writes into `columns`.
    target = rearrange(columns, "token (component coordinate) -> token component coordinate", component=len(tap.names))
    target.copy_(tap.coordinates(written))
