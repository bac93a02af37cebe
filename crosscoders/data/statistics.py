"""One look at a checkpoint alone: its mean, its scale, and its attention sinks."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, is_training
from crosscoders.data.layout import Layout
from crosscoders.data.source import Source
from crosscoders.errors import InputError

_SINK_NORM = 8.0
_ROUNDING_VARIANCE = 1e-10


@dataclass(frozen=True)
class ActivationStats:
    mean: Tensor
    """[width]"""
    scale: Tensor
    """[component]: the standard deviation per dimension, and 0 for a constant component."""
    sinks: Tensor
    """[token], true on outliers."""


def measure_stats(chunks: Iterable[tuple[slice, Tensor]], layout: Layout, folds: Tensor, name: str) -> ActivationStats:
    """Summarise one checkpoint's (span, activations) pairs. The mean and scale are the training tokens'."""
    usable, training = folds != EXCLUDED, is_training(folds)
    sinks = torch.zeros_like(usable)
    counts, means, squares = [], [], []
    for span, chunk in chunks:
        keep = usable[span].to(chunk.device)
        if not keep.any():
            continue
        energy = layout.energy(chunk)
        if not energy.isfinite().all():
            raise InputError(f"the activations of {name} hold NaN or infinite values")
        outlying = find_sinks(energy, layout, keep)
        sinks[span] = outlying.cpu()
        weight = (training[span] & ~sinks[span]).to(chunk)
        mean = weight @ chunk / weight.sum().clamp_min(1)
        counts.append(weight.sum())
        means.append(mean)
        squares.append(weight @ chunk.sub_(mean).square_())
    if not counts:
        raise InputError("no token is usable")
    count, span_means = torch.stack(counts).double(), torch.stack(means).double()
    mean = count @ span_means / count.sum()
    square = torch.stack(squares).double().sum(0) + count @ (span_means - mean).square()
    variance = layout.total(square / count.sum())
    variance *= variance > _ROUNDING_VARIANCE * layout.energy(mean)
    return ActivationStats(mean.float().cpu(), (variance.cpu() / layout.widths).sqrt().float(), sinks)


def measure_series_stats(source: Source, folds: Tensor, count: int) -> list[ActivationStats]:
    """Survey the first `count` checkpoints."""
    spans = source.spans
    return [
        measure_stats(zip(spans, source.read(index, spans), strict=True), source.layout, folds, f"checkpoint {index}")
        for index in range(count)
    ]


def find_sinks(energy: Tensor, layout: Layout, keep: Tensor) -> Tensor:
    """Tokens on which one layer writes far more than it usually does, and more than all layers usually do.

    Whole layers are judged because a single head may rightly be silent on most tokens.
    """
    layers = torch.tensor([component.layer for component in layout.components], device=energy.device)
    by_layer = energy @ (layers[:, None] == layers.unique()).float()
    usual = by_layer[keep]
    limit = torch.maximum(_SINK_NORM**2 * usual.median(0).values, usual.sum(1).median())
    return keep & ((by_layer > limit) & (limit > 0)).any(1)
