"""Limiting the weight of outlying writes, such as the massive ones on attention sinks.

A write is taken about the checkpoint's mean. Where a component's has the norm n, its layer's usual norm is u, and its
own is m,

    the limited norm is n if n ≤ 5u, and otherwise max((5u)³ / n², m).

The direction stays, and so do the token's other components. The norm falls again beyond the limit because sinks can
be a twentieth of the tokens: held at the limit, they would still be most of a component's variance.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.data.source import PackedActivations

_OUTLYING = 5.0
"""Ordinary writes reach 3 or 4 times their layer's usual norm. At a higher limit, a few tokens would outweigh more."""
_QUARTILE_PER_MEDIAN = 2.0
"""An upper quartile beyond this many medians is itself taken for outlying. Sparse signals come near it."""
_ROUNDING = 1.02
"""A norm that is taken in bfloat16 may be short by this factor."""
_SINK_NORM = 8.0
"""This is the multiple of a layer's median norm by which stored statistics without `usual_norm` marked their sinks."""

UsualNorm = Float[Tensor, "2 component"] | None
"""The rows are each component's u and m. Where u is 0, or there are none, nothing is limited."""


def measure_usual_norm(energy: Float[Tensor, "token component"], layout: Layout) -> Float[Tensor, "2 component"]:
    """Give each component its layer's usual norm, and its own median norm.

    The first says what is outlying, because a head may rightly be silent on most tokens. So may a layer, which then
    takes the median layer's. It is the upper quartile, because a sparse signal has many tokens with little on them.
    """
    membership = _layer_membership(layout, energy.device)
    norms = (energy @ membership).sqrt().sort(0).values
    usual = torch.minimum(norms[3 * len(norms) // 4], _QUARTILE_PER_MEDIAN * norms[len(norms) // 2])
    usual = usual.clamp_min(usual.sort().values[len(usual) // 2])
    return torch.stack([membership @ usual, energy.median(0).values.sqrt()])


def outlier_weights(
    energy: Float[Tensor, "token component"], usual_norm: Float[Tensor, "2 component"]
) -> Float[Tensor, "token component"]:
    """Give the factor that limits each write of this square norm. It is exactly 1 where a write is not outlying."""
    layer, own = usual_norm.to(energy.device)
    norm, limit = energy.sqrt(), _OUTLYING * layer
    return torch.where((norm > limit) & (limit > 0), torch.maximum((limit / norm) ** 3, own / norm), 1)


def limit_deviations(
    deviations: Float[Tensor, "token width"], layout: Layout, usual_norm: UsualNorm
) -> tuple[Float[Tensor, "token component"], Bool[Tensor, "token component"]]:
    """Limit, in place, writes that have had the mean taken off. Return their square norms, and which were limited."""
    energy = layout.energy(deviations)
    weights = torch.ones_like(energy) if usual_norm is None else outlier_weights(energy, usual_norm)
    limited = weights < 1
    rows = limited.any(1).nonzero()[:, 0]
    deviations[rows] *= layout.spread(weights[rows])
    return energy.mul_(weights.square_()), limited


def limit_packed(
    deviations: PackedActivations, layout: Layout, usual_norm: UsualNorm
) -> tuple[Int[Tensor, " row"], Float[Tensor, "row width"]]:
    """Return the rows that have an outlying write, and those rows limited. Only rows that may have one are unpacked."""
    values, origin = deviations
    rows = torch.zeros(0, dtype=torch.long, device=values.device)
    if usual_norm is not None:
        longest = (layout.energy(values).float().sqrt() + layout.energy(origin).sqrt()) * _ROUNDING
        rows = (outlier_weights(longest.square(), usual_norm) < 1).any(1).nonzero()[:, 0]
    unpacked = PackedActivations(values[rows], origin).restored()
    _, limited = limit_deviations(unpacked, layout, usual_norm)
    return rows[limited.any(1)], unpacked[limited.any(1)]


def find_sinks(
    energy: Float[Tensor, "token component"], layout: Layout, keep: Bool[Tensor, " token"]
) -> Bool[Tensor, " token"]:
    """Mark the tokens on which one layer writes far more than it usually does, and more than all layers usually do.

    A stored fit that has no `usual_norm` left such tokens out, and must do so on new text too. Only the tokens in
    `keep` are marked, or count towards what is usual.
    """
    by_layer = energy @ _layer_membership(layout, energy.device)
    usual = by_layer[keep]
    limit = torch.maximum(_SINK_NORM**2 * usual.median(0).values, usual.sum(1).median())
    return keep & ((by_layer > limit) & (limit > 0)).any(1)


def _layer_membership(layout: Layout, device: torch.device) -> Float[Tensor, "component layer"]:
    layers = torch.tensor([component.layer for component in layout.components], device=device)
    return (layers[:, None] == layers.unique()).float()
