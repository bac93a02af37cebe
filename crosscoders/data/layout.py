"""Which columns of a checkpoint's activations belong to which component."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from crosscoders.errors import InputError

_NAME = re.compile(r"L(\d+)\.(H|MLP|RESID)(\d*)")
_KINDS = {"H": "head", "MLP": "mlp", "RESID": "residual"}


@dataclass(frozen=True)
class Component:
    """A head, an MLP, a group of MLP channels or a residual stream, whose activations have `width` columns."""

    name: str
    layer: int
    kind: str
    index: int
    width: int

    @classmethod
    def named(cls, name: str, width: int) -> "Component":
        match = _NAME.fullmatch(name)
        if match is None:
            raise InputError(f"{name!r} is not a component name such as L3.H1, L3.MLP, L3.MLP2 or L3.RESID")
        return cls(name, int(match[1]), _KINDS[match[2]], int(match[3] or 0), width)


@dataclass(frozen=True)
class Layout:
    """The components lie side by side on the width axis, in order of layer, kind and index."""

    components: tuple[Component, ...]

    @classmethod
    def of(cls, widths: Mapping[str, int]) -> "Layout":
        """Lay out the components whose names, such as `L3.H1`, are the keys."""

        def order(component: Component) -> tuple[int, str, int, str]:
            return component.layer, component.kind, component.index, component.name

        return cls(tuple(sorted((Component.named(name, width) for name, width in widths.items()), key=order)))

    @cached_property
    def names(self) -> list[str]:
        return [component.name for component in self.components]

    @cached_property
    def widths(self) -> Int[Tensor, " component"]:
        return torch.tensor([component.width for component in self.components])

    @cached_property
    def width(self) -> int:
        return sum(component.width for component in self.components)

    @cached_property
    def columns(self) -> list[slice]:
        ends = accumulate(component.width for component in self.components)
        return [slice(end - component.width, end) for component, end in zip(self.components, ends, strict=True)]

    @cached_property
    def _block(self) -> int:
        """A block is the longest run of columns that never crosses from one component to the next."""
        return math.gcd(*self.widths.tolist())

    @cached_property
    def _membership(self) -> dict[tuple[torch.device, torch.dtype], Float[Tensor, "block component"]]:
        """This caches, for each device and type, the matrix that is 1 where a block lies in a component."""
        return {}

    def _total_of_blocks(self, sums: Float[Tensor, "*batch block"]) -> Float[Tensor, "*batch component"]:
        key = sums.device, sums.dtype
        if key not in self._membership:
            membership = torch.eye(len(self.components)).repeat_interleave(self.widths // self._block, 0)
            self._membership[key] = membership.to(sums)
        return sums @ self._membership[key]

    def total(self, values: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch component"]:
        """Sum the values within each component."""
        return self._total_of_blocks(reduce(values, "... (block column) -> ... block", "sum", column=self._block))

    def energy(self, values: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch component"]:
        """Sum the squares within each component, without making an array of them."""
        blocks = rearrange(values, "... (block column) -> ... block column", column=self._block)
        return self._total_of_blocks(torch.linalg.vector_norm(blocks, dim=-1).square_())

    def spread(self, values: Shaped[Tensor, "*batch component"]) -> Shaped[Tensor, "*batch width"]:
        """Repeat each component's value over its columns."""
        return values.repeat_interleave(self.widths.to(values.device), dim=-1)
