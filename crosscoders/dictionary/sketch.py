"""The leading principal directions of the anchor checkpoints' stacked activations.

Plain variance would favour what every checkpoint writes, and miss a mechanism that one head has in a few. So such
heads are given more weight. So are those that the caller knows to matter, and so are the weaker directions, which tell
nearly parallel features apart.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Real
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.data.outliers import UsualNorm, limit_deviations, limit_packed
from crosscoders.data.source import PackedActivations, Source, read_centred
from crosscoders.data.statistics import ActivationStats
from crosscoders.footprint import SAMPLE_PER_RANK, Footprint
from crosscoders.runtime.workspace import Workspace, take_rows
from crosscoders.tensors import reciprocal, spread_evenly

_POOL_PER_SAMPLE = 8
"""The sample is drawn from this many times its size. More would vary its documents, and read more spans."""
_OVERSAMPLING = 1.25
"""The iteration carries spare directions, so that the last of those that are kept converge too."""
_POWER_ITERATIONS = 1
"""Each further one sharpens the directions, and costs two products with the whole sample."""
_UNUSUAL_RESIDUAL = 1.35
"""Emphasis starts at this multiple of the usual residual. A lower one would stress ordinary components too."""
_LEAST_USUAL_RESIDUAL = 0.05
"""Where the sketch leaves almost nothing, this floor keeps a tiny residual from counting as unusual."""
_MOST_EMPHASIS = 2.0
"""A component gets at most 4 times its weight in variance, so that a few cannot take over the sketch."""
_MOST_GAIN = 0.7
"""Over all anchors, its weight grows by at most this share. More would only tile its write with more features."""
_IMPORTANT = (0.1, 0.18)
"""Between these shares of the greatest importance, a component goes from no gain to `_IMPORTANT_GAIN`."""
_IMPORTANT_GAIN = 1.45
"""An important component's weight grows by this share. More raises its coverage, and the others' FVU."""
_IMPORTANT_SHARE = 0.17
"""All that is added for importance is at most this share of the variance, however many components matter."""
_WHITENING = 0.5
"""At 0 the directions keep their variances, and at 1 they are made equal, which raises the noise in the weak ones."""
_WHITENED_VARIANCES = (0.1, 1.5)
"""Variances over their mean are clipped to this range first, which bounds what whitening does to any direction."""
_NULL_EIGENVALUE = 1e-7
"""An eigenvalue below this share of the largest is within float32's rounding of 0."""


@dataclass(frozen=True)
class Projection:
    """It takes the anchor checkpoints' activations r to the sketch, whitening · Σ_anchor limited(r − mean) @ basis."""

    anchors: list[int]
    """These are the checkpoints' indices in the source."""
    means: Float[Tensor, "anchor width"]
    bases: Float[Tensor, "anchor width rank"]
    """They include each component's scaling and emphasis."""
    whitening: Float[Tensor, " rank"]
    usual_norms: list[UsualNorm]
    """Each anchor's outlying writes are limited by its own."""

    def __call__(
        self,
        source: Source,
        workspace: Workspace,
        watch: Callable[[slice, PackedActivations], None] | None = None,
        footprint: Footprint | None = None,
    ) -> Float[Tensor, "token rank"]:
        """Project every token. One checkpoint is read at a time, and `watch` is shown those that have no limit.

        The `footprint` of a fit says what room the result has, and its type.
        """
        dtype, beside = (footprint.sketch_type, footprint.beside_sketch) if footprint else (torch.float32, None)
        projected = workspace.zeros(source.spans[-1].stop, len(self.whitening), dtype=dtype, beside=beside)
        for index, checkpoint in enumerate(workspace.progress(self.anchors, "Sketching")):
            basis = self.bases[index].to(workspace.device, workspace.fast_type)
            float_basis = basis.float()
            mean, usual_norm = self.means[index].to(workspace.device), self.usual_norms[index]
            chunks = read_centred(source, checkpoint, source.spans, mean)
            for span, (values, origin) in zip(source.spans, chunks, strict=True):
                product = torch.addmm((origin @ float_basis).to(basis), values.to(basis), basis)
                rows, limited = limit_packed(PackedActivations(values, origin), source.layout, usual_norm)
                product[rows] = limited.to(basis) @ basis
                projected[span] += product.to(projected.device)
                if watch and usual_norm is None:
                    watch(span, PackedActivations(values, origin + mean))
        return projected.mul_(self.whitening.to(projected.device))


@dataclass(frozen=True)
class Sketch:
    projection: Projection
    coordinates: Float[Tensor, "token rank"]
    metrics: Float[Tensor, "component rank rank"]
    """dᵀMd is the part of a direction's square norm that lies in the component, with the whitening left aside."""


def choose_anchors(exposure: Real[Tensor, " step"], wanted: int) -> list[int]:
    """Return the indices of at most `wanted` checkpoints, the last among them.

    They are spread half by count and half by exposure, so that a crowd of early checkpoints does not own the code.
    """
    count = len(exposure)
    places = torch.linspace(0, 1, count) + (exposure - exposure[0]) / (exposure[-1] - exposure[0]).clamp_min(1e-300)
    anchors: list[int] = []
    for target in torch.linspace(float(places[-1]), 0, min(count, wanted)):
        nearest_first = (places - target).abs().argsort(stable=True).tolist()
        anchors.append(next(index for index in nearest_first if index not in anchors))
    return sorted(anchors)


def sketch(
    source: Source,
    anchors: Mapping[int, ActivationStats],
    training: Bool[Tensor, " token"],
    footprint: Footprint,
    generator: torch.Generator,
    workspace: Workspace,
    importance: Float[Tensor, " component"] | None = None,
) -> Sketch:
    """Project every token on the leading principal directions of the anchors' scaled activations, side by side.

    `anchors` maps a checkpoint's index to its statistics. The directions are found on a sample of the `training`
    tokens. There are `footprint.rank`, or fewer if the sample spans fewer. `importance` is that at the last anchor.
    """
    rank = footprint.rank
    sample = _sample(source, anchors, training, footprint, generator, workspace)
    residual = _relative_residual(sample, source.layout, rank, generator, workspace)
    gains = _gains_for_residual(residual)
    if importance is not None and importance.max() > 0:
        gains[-1] += _gains_for_importance(importance.to(gains), residual[-1], gains, source.layout)
    emphasis = source.layout.spread((1 + gains).sqrt())
    for block, factor in zip(sample, emphasis, strict=True):
        block *= factor.to(block)
    bases = _principal_directions(sample, rank, generator, workspace)
    del sample, block  # the last block is a view, which would keep all of it in memory
    metrics = _component_metrics(bases, source.layout, workspace)
    scaled = workspace.zeros(*bases.shape, dtype=workspace.fast_type)
    for index, stats in enumerate(anchors.values()):
        factor = emphasis[index] * _inverse_scale(source.layout, stats, workspace)
        scaled[index] = bases[index].to(workspace.device) * factor[:, None]
    del bases
    means = torch.stack([stats.mean for stats in anchors.values()])
    usual_norms = [stats.usual_norm for stats in anchors.values()]
    projection = Projection(list(anchors), means, scaled, torch.ones(scaled.shape[2]), usual_norms)
    projected = projection(source, workspace, footprint=footprint)
    whitening = _choose_whitening(projected, training)
    return Sketch(replace(projection, whitening=whitening), projected.mul_(whitening), metrics)


def _component_metrics(
    bases: Float[Tensor, "anchor width rank"], layout: Layout, workspace: Workspace
) -> Float[Tensor, "component rank rank"]:
    rank = bases.shape[2]
    metrics = workspace.zeros(len(layout.columns), rank, rank, dtype=workspace.fast_type)
    for index, columns in enumerate(layout.columns):
        part = rearrange(bases[:, columns], "anchor column rank -> (anchor column) rank")
        part = part.to(workspace.device, workspace.fast_type)
        metrics[index] = part.T @ part
    return metrics


def _choose_whitening(
    projected: Float[Tensor, "token rank"], training: Bool[Tensor, " token"]
) -> Float[Tensor, " rank"]:
    rows = training.nonzero()[:, 0]
    rows = rows[spread_evenly(len(rows), SAMPLE_PER_RANK * projected.shape[1])]
    variance = take_rows(projected, rows, projected.device).float().var(0)
    return (variance / variance.mean()).clamp(*_WHITENED_VARIANCES) ** (-_WHITENING / 2)


def _relative_residual(
    sample: Float[Tensor, "anchor token width"],
    layout: Layout,
    rank: int,
    generator: torch.Generator,
    workspace: Workspace,
) -> Float[Tensor, "anchor component"]:
    """Return what a sketch of half the rank leaves of each component, as a multiple of what it usually leaves.

    The residual's energy is averaged over tokens by root mean square. That stresses what is left on a few tokens,
    which sparse features can explain, above what is left on all.
    """
    device = workspace.device
    fast = workspace.fast_type
    bases = _principal_directions(sample, max(rank // 2, 1), generator, workspace)
    scores = torch.zeros(sample.shape[1], bases.shape[2], device=device)
    for block, basis in zip(sample, bases, strict=True):
        scores += block.to(device) @ basis.to(device, fast)
    residuals = []
    for block, basis in zip(sample, bases, strict=True):
        left = layout.energy((scores.to(fast) @ basis.to(device, fast).T).sub_(block.to(device)).float())
        residuals.append((left / layout.widths.to(device)).square_().mean(0).sqrt())
    residual = torch.stack(residuals)
    usual = torch.maximum(residual.median(), residual.median(1, keepdim=True).values).clamp_min(_LEAST_USUAL_RESIDUAL)
    return residual / usual


def _gains_for_residual(residual: Float[Tensor, "anchor component"]) -> Float[Tensor, "anchor component"]:
    """Return what to add to weights of 1, where the relative residual is unusual.

    The first of several anchors gains nothing: at the start of training, what is left is the noise of random weights,
    whose features would not recur.
    """
    gains = (residual / _UNUSUAL_RESIDUAL).clamp(1, _MOST_EMPHASIS).square() - 1
    gains[0] *= len(gains) == 1
    return gains * (_MOST_GAIN * len(gains) * reciprocal(gains.sum(0))).clamp_max(1)


def _gains_for_importance(
    importance: Float[Tensor, " component"],
    residual: Float[Tensor, " component"],
    gains: Float[Tensor, "anchor component"],
    layout: Layout,
) -> Float[Tensor, " component"]:
    """Return what to add to the last anchor's weights, beyond the `gains` that the components have already.

    A component whose relative `residual` is small is well captured as it is, and gains little.
    """
    least, full = _IMPORTANT
    wanted = ((importance / importance.max() - least) / (full - least)).clamp(0, 1) * _IMPORTANT_GAIN * len(gains)
    lacking = (wanted * residual.clamp_max(1) ** 4 - gains.sum(0)).clamp_min(0)
    affordable = _IMPORTANT_SHARE * len(gains) * layout.width
    return lacking * (affordable * reciprocal((lacking * layout.widths.to(lacking)).sum())).clamp_max(1)


def _inverse_scale(layout: Layout, stats: ActivationStats, workspace: Workspace) -> Float[Tensor, " width"]:
    return layout.spread(reciprocal(stats.scale)).to(workspace.device)


def _sample(
    source: Source,
    anchors: Mapping[int, ActivationStats],
    training: Bool[Tensor, " token"],
    footprint: Footprint,
    generator: torch.Generator,
    workspace: Workspace,
) -> Float[Tensor, "anchor row width"]:
    """Centre, limit and scale some random training tokens, from only as many spans as give a varied pool."""
    size = footprint.sampled_tokens
    spans = [span for span in source.spans if training[span].any()]
    wanted = math.ceil(len(spans) * _POOL_PER_SAMPLE * size / int(training.sum()))
    spans = [spans[index] for index in spread_evenly(len(spans), wanted)]
    pool = torch.cat([training[span].nonzero()[:, 0] + span.start for span in spans])
    chosen = torch.zeros_like(training)
    chosen[pool[torch.randperm(len(pool), generator=generator)[:size]]] = True
    rows = [chosen[span].nonzero()[:, 0].to(workspace.device) for span in spans]
    shape = len(anchors), int(chosen.sum()), source.layout.width
    sample = workspace.zeros(*shape, dtype=workspace.fast_type, beside=footprint.beside_sample)
    for index, checkpoint in enumerate(workspace.progress(list(anchors), "Sampling")):
        stats = anchors[checkpoint]
        factor = _inverse_scale(source.layout, stats, workspace)
        chunks = read_centred(source, checkpoint, spans, stats.mean.to(workspace.device))
        targets = sample[index].split([len(taken) for taken in rows])
        for taken, (values, origin), target in zip(rows, chunks, targets, strict=True):
            deviations = PackedActivations(values.index_select(0, taken), origin).restored()
            limit_deviations(deviations, source.layout, stats.usual_norm)
            target.copy_(deviations.mul_(factor))
    return sample


def _principal_directions(
    sample: Float[Tensor, "anchor token width"], rank: int, generator: torch.Generator, workspace: Workspace
) -> Float[Tensor, "anchor width rank"]:
    """Find at most `rank` orthonormal directions by randomised subspace iteration, an anchor at a time."""
    anchors, tokens, width = sample.shape
    device = workspace.device
    size = min(int(rank * _OVERSAMPLING), tokens, anchors * width)

    def to_directions(scores: Float[Tensor, "token rank"]) -> Iterator[Float[Tensor, "width rank"]]:
        scores = scores.to(workspace.fast_type)
        return (block.to(device).T @ scores for block in sample)

    scores = torch.randn(tokens, size, generator=generator).to(device)
    for _ in range(_POWER_ITERATIONS + 1):
        following = torch.zeros_like(scores)
        for block, directions in zip(sample, to_directions(scores), strict=True):
            following += block.to(device) @ directions
        scores = following @ _whitener(following.T @ following)
    directions = workspace.zeros(anchors, width, scores.shape[1])
    gram = torch.zeros(scores.shape[1], scores.shape[1], device=device)
    for index, block in enumerate(to_directions(scores)):
        directions[index] = block
        gram += block.float().T @ block.float()
    leading = _whitener(gram)[:, :rank]
    for block in directions:
        block[:, : leading.shape[1]] = block.to(device) @ leading
    return directions[..., : leading.shape[1]]


def _whitener(gram: Float[Tensor, "column column"]) -> Float[Tensor, "column rank"]:
    """Return W such that XW is orthonormal, given XᵀX. Strong directions come first, and null ones are dropped."""
    values, vectors = torch.linalg.eigh(gram.double())
    real = values > _NULL_EIGENVALUE * values[-1]
    return (vectors[:, real] / values[real].sqrt()).flip(1).float()
