"""One look at a checkpoint alone: its mean, its scale, and the usual norms by which its outliers are limited."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, is_training
from crosscoders.data.layout import Layout
from crosscoders.data.outliers import UsualNorm, limit_packed, measure_usual_norm, outlier_weights
from crosscoders.data.source import PackedActivations, Source
from crosscoders.errors import InputError
from crosscoders.runtime.arithmetic import torch_defaults
from crosscoders.tensors import spread_evenly

_SAMPLE_TOKENS = 1024
"""The usual norms come from this many tokens, which gives them to a few percent. More would take more memory."""
_CENTRE_TOKENS = 63
"""They are taken about the median of this many tokens, which no outlier moves. More would slow every span."""
_TOKENS_AT_ONCE = 512
"""This many are centred at once, because a copy of a whole span would be slower and take more memory."""
_ROUNDING_VARIANCE = 1e-10
"""A variance below this share of the squared mean is taken for float32's rounding of a constant."""


@dataclass(frozen=True)
class ActivationStats:
    """The mean and scale are those of the training tokens, with outlying writes limited."""

    mean: Float[Tensor, " width"]
    scale: Float[Tensor, " component"]
    """This is the standard deviation per dimension, and 0 for a constant component."""
    sinks: Bool[Tensor, " token"]
    """These tokens must be left out. Only stored statistics that lack `usual_norm` have any."""
    usual_norm: UsualNorm = None
    """Every reading of the checkpoint limits its writes about `mean` by these norms."""

    def limit(self, writes: Float[Tensor, "token width"], layout: Layout) -> Float[Tensor, "token width"]:
        """Limit the checkpoint's writes on any text as a fit does, in place, and return them."""
        mean = self.mean.to(writes.device)
        rows, deviations = limit_packed(PackedActivations(writes, -mean), layout, self.usual_norm)
        writes[rows] = deviations + mean
        return writes


class _SpanMoments(NamedTuple):
    tokens: Float[Tensor, "*span"]
    mean: Float[Tensor, "*span width"]
    square: Float[Tensor, "*span width"]
    """This is the sum of squares about the span's own mean."""


def measure_stats(
    chunks: Iterable[tuple[slice, Float[Tensor, "row width"]]], layout: Layout, folds: Int[Tensor, " token"], name: str
) -> ActivationStats:
    """Summarise one checkpoint in one pass over its (span, activations) pairs, whose activations are overwritten.

    The usual norms come from tokens that are spread over all the text, however it is cut into spans. They are known
    only at the end, so for the mean and scale each span is limited by its own. `name` is what an error message calls
    the checkpoint.
    """
    training = is_training(folds)
    sampled = _spread_over(training, _SAMPLE_TOKENS)
    spans, samples = [], []
    for span, chunk in chunks:
        if (folds[span] == EXCLUDED).all():
            continue
        if not layout.energy(chunk).isfinite().all():
            raise InputError(f"the activations of {name} hold NaN or infinite values")
        if training[span].any():
            samples.append(chunk[sampled[span].to(chunk.device)])
            spans.append(_measure_span(chunk, layout, training[span]))
    if not spans:
        raise InputError("no token is usable")
    sample = torch.cat(samples)
    centre = sample[spread_evenly(len(sample), _CENTRE_TOKENS)].median(0).values
    usual_norm = measure_usual_norm(layout.energy(sample - centre), layout)
    moments = _SpanMoments(*(torch.stack(field).double() for field in zip(*spans, strict=True)))
    counts, means, squares = _limit_spans(moments, centre, usual_norm, layout)
    mean = counts @ means / counts.sum()
    square = squares.sum(0) + counts @ (means - mean).square()
    variance = layout.total(square / counts.sum())
    variance *= variance > _ROUNDING_VARIANCE * layout.energy(mean)
    return ActivationStats(
        mean=mean.float().cpu(),
        scale=(variance.cpu() / layout.widths).sqrt().float(),
        sinks=torch.zeros_like(training),
        usual_norm=usual_norm.cpu(),
    )


@torch_defaults()
def measure_series_stats(source: Source, folds: Int[Tensor, " token"], count: int) -> list[ActivationStats]:
    """Measure the mean, scale and usual norms of each of the first `count` checkpoints."""
    spans, folds = source.spans, folds.cpu()
    return [
        measure_stats(zip(spans, source.read(index, spans), strict=True), source.layout, folds, f"checkpoint {index}")
        for index in range(count)
    ]


def weigh_tokens(
    writes: Float[Tensor, "token width"], layout: Layout, typical: Bool[Tensor, " token"]
) -> tuple[Float[Tensor, " width"], Float[Tensor, "token component"]]:
    """Return a centre, and the factors that limit writes about it, judged by the `typical` ones among them alone."""
    centre = writes[_spread_over(typical, _CENTRE_TOKENS).to(writes.device)].median(0).values
    energy = torch.cat([layout.energy(rows - centre) for rows in writes.split(_TOKENS_AT_ONCE)])
    return centre, outlier_weights(energy, measure_usual_norm(energy[typical.to(writes.device)], layout))


def _spread_over(among: Bool[Tensor, " token"], wanted: int) -> Bool[Tensor, " token"]:
    """Mark at most `wanted` of the tokens, evenly spaced."""
    rows = among.nonzero()[:, 0]
    return torch.zeros_like(among).index_fill_(0, rows[spread_evenly(len(rows), wanted)], True)


def _measure_span(
    chunk: Float[Tensor, "token width"], layout: Layout, training: Bool[Tensor, " token"]
) -> _SpanMoments:
    """Limit a span's writes by what is usual in it, and sum them over its training tokens."""
    centre, weights = weigh_tokens(chunk, layout, training)
    rows = (weights < 1).any(1).nonzero()[:, 0]
    chunk[rows] = centre.lerp(chunk[rows], layout.spread(weights[rows]))
    counted = training.to(chunk)
    mean = counted @ chunk / counted.sum()
    return _SpanMoments(counted.sum(), mean, counted @ chunk.sub_(mean).square_())


def _limit_spans(
    spans: _SpanMoments, centre: Float[Tensor, " width"], usual_norm: Float[Tensor, "2 component"], layout: Layout
) -> _SpanMoments:
    """Limit the spans that are outlying as a whole, which their own usual norms cannot show."""
    energy = layout.energy(spans.mean - centre) + layout.total(spans.square) / spans.tokens[:, None]
    weights = layout.spread(outlier_weights(energy, usual_norm))
    return _SpanMoments(spans.tokens, centre.double().lerp(spans.mean, weights), spans.square * weights.square())
