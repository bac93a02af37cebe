"""One look at a checkpoint alone: its mean, its scale, and its attention sinks."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, is_training
from crosscoders.data.layout import Layout
from crosscoders.data.source import Source
from crosscoders.errors import InputError
from crosscoders.runtime.arithmetic import torch_defaults

_SINK_NORM = 8.0
"""A sink's write is over this many times its layer's median norm. A lower limit would drop ordinary tokens too."""
_ROUNDING_VARIANCE = 1e-10
"""A variance below this share of the squared mean is taken for float32's rounding of a constant."""


@dataclass(frozen=True)
class ActivationStats:
    """The mean and scale are those of the training tokens that are not attention sinks."""

    mean: Float[Tensor, " width"]
    scale: Float[Tensor, " component"]
    """This is the standard deviation per dimension, and 0 for a constant component."""
    sinks: Bool[Tensor, " token"]


def measure_stats(
    chunks: Iterable[tuple[slice, Float[Tensor, "row width"]]], layout: Layout, folds: Int[Tensor, " token"], name: str
) -> ActivationStats:
    """Summarise one checkpoint in one pass over its (span, activations) pairs, whose activations are overwritten.

    `name` is what an error message calls the checkpoint.
    """
    usable = folds != EXCLUDED
    training = is_training(folds)
    sinks = torch.zeros_like(usable)
    counts, means, squares = [], [], []
    for span, chunk in chunks:
        keep = usable[span].to(chunk.device)
        if not keep.any():
            continue
        energy = layout.energy(chunk)
        if not energy.isfinite().all():
            raise InputError(f"the activations of {name} hold NaN or infinite values")
        sinks[span] = find_sinks(energy, layout, keep).cpu()
        weight = (training[span] & ~sinks[span]).to(chunk)
        mean = weight @ chunk / weight.sum().clamp_min(1)
        counts.append(weight.sum())
        means.append(mean)
        squares.append(weight @ chunk.sub_(mean).square_())
    if not counts:
        raise InputError("no token is usable")
    span_counts = torch.stack(counts).double()
    span_means = torch.stack(means).double()
    mean = span_counts @ span_means / span_counts.sum()
    square = torch.stack(squares).double().sum(0) + span_counts @ (span_means - mean).square()
    variance = layout.total(square / span_counts.sum())
    variance *= variance > _ROUNDING_VARIANCE * layout.energy(mean)
    return ActivationStats(mean.float().cpu(), (variance.cpu() / layout.widths).sqrt().float(), sinks)


@torch_defaults()
def measure_series_stats(source: Source, folds: Int[Tensor, " token"], count: int) -> list[ActivationStats]:
    """Measure the mean, scale and attention sinks of each of the first `count` checkpoints."""
    spans, folds = source.spans, folds.cpu()
    return [
        measure_stats(zip(spans, source.read(index, spans), strict=True), source.layout, folds, f"checkpoint {index}")
        for index in range(count)
    ]


def find_sinks(
    energy: Float[Tensor, "token component"], layout: Layout, keep: Bool[Tensor, " token"]
) -> Bool[Tensor, " token"]:
    """Mark the tokens on which one layer writes far more than it usually does, and more than all layers usually do.

    Only the tokens in `keep` are marked, or count towards what is usual. Whole layers are judged because a single head
    may rightly be silent on most tokens.
    """
    layers = torch.tensor([component.layer for component in layout.components], device=energy.device)
    by_layer = energy @ (layers[:, None] == layers.unique()).float()
    usual = by_layer[keep]
    limit = torch.maximum(_SINK_NORM**2 * usual.median(0).values, usual.sum(1).median())
    return keep & ((by_layer > limit) & (limit > 0)).any(1)
