"""Comparing features' directions, over all components together, at every checkpoint.

Which pairs matter is known only after the last checkpoint. So every pair's cosine is kept until then, in 16 bits.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from crosscoders.runtime.workspace import Workspace
from crosscoders.tensors import reciprocal

ALIKE, APART = 0.9, 0.8
"""Two directions, over all components together, are alike or apart at these cosines. The gap keeps out noise."""
_UNITY = torch.iinfo(torch.int16).max
"""A cosine of 1 is kept as this whole number, so each is right to 0.00002."""


@dataclass(frozen=True)
class Pairs:
    """Pairs of features, and their geometry in the scaled space at each step."""

    members: Int[Tensor, "pair 2"]
    cosine: Float[Tensor, "step half pair"]
    """It is corrected for noise."""
    lengths: Float[Tensor, "step pair 2"]
    """The length of each member's mean write, ā·v."""

    def summed_write(self, step: int, pair: int) -> float:
        """Return the length of the sum of the two members' mean writes."""
        first, second = self.lengths[step, pair]
        cosine = self.cosine[step, :, pair].mean()
        return float((first**2 + second**2 + 2 * first * second * cosine).clamp_min(0) ** 0.5)


class Directions:
    """It takes each checkpoint's mean writes in turn, and then gives the geometry of any pairs.

    The cosines lie on the device if there is room `beside` that many other bytes, and otherwise on disk.
    """

    def __init__(self, steps: int, features: int, workspace: Workspace, beside: int) -> None:
        self._cosines = workspace.zeros(steps, features, features, dtype=torch.int16, beside=beside)
        """Those on the first half of the documents are above the diagonal, and those on the second below it."""
        self._lengths = torch.zeros(steps, features)
        self._alike = torch.zeros(0, 2, dtype=torch.long)

    def add(
        self, step: int, writes: Float[Tensor, "quarter feature width"], compared: Bool[Tensor, " feature"]
    ) -> None:
        """In each half, one quarter's writes are multiplied by the other's. Alike pairs are sought among `compared`."""
        above, first_squares = _cosines(writes[0], writes[1])
        below, second_squares = _cosines(writes[2], writes[3])
        self._cosines[step] = above.triu_(1).add_(below.tril_(-1))
        self._lengths[step] = ((first_squares + second_squares) / 2).sqrt()
        del above, below
        self._alike = torch.cat([self._alike, _find_alike(writes, compared)]).unique(dim=0)

    def parallel(self) -> Pairs:
        """Give the pairs that were alike, or nearly so, at some step."""
        return self.of(self._alike)

    def of(self, members: Int[Tensor, "pair 2"]) -> Pairs:
        low, high = members.sort(1).values.T.to(self._cosines.device)
        cosine = torch.stack([self._cosines[:, low, high], self._cosines[:, high, low]], 1)
        return Pairs(members, cosine.cpu() / _UNITY, self._lengths[:, members])


def _cosines(
    first: Float[Tensor, "feature width"], second: Float[Tensor, "feature width"]
) -> tuple[Int[Tensor, "feature feature"], Float[Tensor, " feature"]]:
    """Given two estimates from disjoint documents, return all cosines in units of `_UNITY`, and the square lengths."""
    products = first @ second.T
    squares = products.diagonal().clamp_min(0)
    inverse_length = reciprocal(squares.sqrt())
    products.mul_(inverse_length).mul_(inverse_length[:, None])
    return (products + products.T).clamp_(-2, 2).mul_(_UNITY / 2).round_().short(), squares


def _find_alike(
    writes: Float[Tensor, "quarter feature width"], compared: Bool[Tensor, " feature"]
) -> Int[Tensor, "pair 2"]:
    """Find the pairs whose cosine is nearer to ALIKE than to APART, by products of estimates from disjoint halves."""
    products = writes[:2].sum(0) @ writes[2:].sum(0).T
    inverse_length = reciprocal(products.diagonal()).sqrt() * compared
    cosines = products.mul_(inverse_length).mul_(inverse_length[:, None])
    return (cosines + cosines.T >= ALIKE + APART).triu_(1).nonzero().cpu()
