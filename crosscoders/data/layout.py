"""Which columns of a checkpoint's activations belong to which component."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from crosscoders.errors import InputError

_NAME = re.compile(r"L(\d+)\.(H|MLP|RESID)(\d*)")
_KINDS = {"H": "head", "MLP": "mlp", "RESID": "residual"}


@dataclass(frozen=True)
class Component:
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
    """Components side by side, in order of layer, kind and index."""

    components: tuple[Component, ...]

    @classmethod
    def of(cls, widths: Mapping[str, int]) -> "Layout":
        components = (Component.named(name, width) for name, width in widths.items())
        return cls(tuple(sorted(components, key=lambda c: (c.layer, c.kind, c.index, c.name))))

    @cached_property
    def names(self) -> list[str]:
        return [component.name for component in self.components]

    @cached_property
    def widths(self) -> Tensor:
        return torch.tensor([component.width for component in self.components])

    @cached_property
    def width(self) -> int:
        return sum(component.width for component in self.components)

    @cached_property
    def columns(self) -> list[slice]:
        ends = accumulate(component.width for component in self.components)
        return [slice(end - c.width, end) for c, end in zip(self.components, ends, strict=True)]

    @cached_property
    def _block(self) -> int:
        """The longest run of columns that never crosses from one component to the next."""
        return math.gcd(*self.widths.tolist())

    @cached_property
    def _membership(self) -> dict[tuple[torch.device, torch.dtype], Tensor]:
        return {}

    def _total_of_blocks(self, sums: Tensor) -> Tensor:
        key = sums.device, sums.dtype
        if key not in self._membership:
            self._membership[key] = (
                torch.eye(len(self.components)).repeat_interleave(self.widths // self._block, 0).to(sums)
            )
        return sums @ self._membership[key]

    def total(self, values: Tensor) -> Tensor:
        """Sum [..., width] within each component, giving [..., component]."""
        return self._total_of_blocks(values.unflatten(-1, (-1, self._block)).sum(-1))

    def energy(self, values: Tensor) -> Tensor:
        """The total of the squares, with no array of them."""
        return self._total_of_blocks(
            torch.linalg.vector_norm(values.unflatten(-1, (-1, self._block)), dim=-1).square_()
        )

    def spread(self, values: Tensor) -> Tensor:
        """Repeat [..., component] over each component's columns, giving [..., width]."""
        return values.repeat_interleave(self.widths.to(values.device), dim=-1)
