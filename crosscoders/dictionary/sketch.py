"""The leading principal directions of the anchor checkpoints' stacked activations.

Plain variance would favour what every checkpoint writes, and miss a mechanism that one head has in a few. So such
heads are given more weight, and so are the weaker directions, which tell nearly parallel features apart.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from crosscoders.data.layout import Layout
from crosscoders.data.source import PackedActivations, Source, read_centred
from crosscoders.data.statistics import ActivationStats
from crosscoders.runtime.workspace import Workspace, take_rows
from crosscoders.tensors import reciprocal, spread_evenly

_SAMPLE_PER_RANK = 32
_POOL_PER_SAMPLE = 8
_OVERSAMPLING = 1.25
_POWER_ITERATIONS = 1
_UNUSUAL_RESIDUAL, _LEAST_USUAL_RESIDUAL, _MOST_EMPHASIS = 1.35, 0.05, 2.0
_WHITENING, _WHITENED_VARIANCES = 0.5, (0.1, 1.5)


@dataclass(frozen=True)
class Projection:
    """From the anchor checkpoints' activations to the sketch."""

    anchors: list[int]
    means: Tensor
    """[anchor, width]"""
    bases: Tensor
    """[anchor, width, rank]"""
    whitening: Tensor
    """[rank]"""

    def __call__(
        self, source: Source, workspace: Workspace, watch: Callable[[slice, PackedActivations], None] | None = None
    ) -> Tensor:
        """[token, rank]. One checkpoint is read at a time, and `watch` is shown its activations."""
        projected = workspace.zeros(source.spans[-1].stop, len(self.whitening))
        for index, checkpoint in enumerate(workspace.progress(self.anchors, "Sketching")):
            basis, mean = (
                self.bases[index].to(workspace.device, workspace.fast_type),
                self.means[index].to(workspace.device),
            )
            exact, chunks = basis.float(), read_centred(source, checkpoint, source.spans, mean)
            for span, (values, origin) in zip(source.spans, chunks, strict=True):
                product = torch.addmm((origin @ exact).to(basis), values.to(basis), basis)
                projected[span] += product.to(projected.device)
                if watch:
                    watch(span, PackedActivations(values, origin + mean))
        return projected.mul_(self.whitening.to(projected.device))


@dataclass(frozen=True)
class Sketch:
    projection: Projection
    coordinates: Tensor
    """[token, rank]"""
    metrics: Tensor
    """[component, rank, rank]: dᵀMd is the part of a direction's square norm that lies in the component."""


def choose_anchors(exposure: Tensor, wanted: int) -> list[int]:
    """Spread half by count and half by exposure, so that a crowd of early checkpoints does not own the code."""
    count = len(exposure)
    places = torch.linspace(0, 1, count) + (exposure - exposure[0]) / (exposure[-1] - exposure[0]).clamp_min(1e-300)
    anchors: list[int] = []
    for target in torch.linspace(float(places[-1]), 0, min(count, wanted)):
        anchors.append(next(i for i in (places - target).abs().argsort(stable=True).tolist() if i not in anchors))
    return sorted(anchors)


def sketch(
    source: Source,
    anchors: Mapping[int, ActivationStats],
    training: Tensor,
    rank: int,
    generator: torch.Generator,
    workspace: Workspace,
) -> Sketch:
    sample = _sample(source, anchors, training, _SAMPLE_PER_RANK * rank, generator, workspace)
    emphasis = source.layout.spread(_choose_emphasis(sample, source.layout, rank, generator, workspace))
    for block, factor in zip(sample, emphasis, strict=True):
        block *= factor.to(block)
    bases = _principal_directions(sample, rank, generator, workspace)
    del sample
    device, fast, rank = workspace.device, workspace.fast_type, bases.shape[2]
    metrics = workspace.zeros(len(source.layout.columns), rank, rank, dtype=fast)
    for index, columns in enumerate(source.layout.columns):
        part = bases[:, columns].flatten(0, 1).to(device, fast)
        metrics[index] = part.T @ part
    scaled = workspace.zeros(*bases.shape, dtype=fast)
    for index, stats in enumerate(anchors.values()):
        factor = emphasis[index] * _standardiser(source.layout, stats, workspace)[1]
        scaled[index] = bases[index].to(device) * factor[:, None]
    del bases
    projection = Projection(
        list(anchors), torch.stack([each.mean for each in anchors.values()]), scaled, torch.ones(rank)
    )
    projected, rows = projection(source, workspace), training.nonzero()[:, 0]
    variance = take_rows(projected, rows[spread_evenly(len(rows), _SAMPLE_PER_RANK * rank)], projected.device).var(0)
    whitening = (variance / variance.mean()).clamp(*_WHITENED_VARIANCES) ** (-_WHITENING / 2)
    return Sketch(replace(projection, whitening=whitening), projected.mul_(whitening), metrics)


def _choose_emphasis(
    sample: Tensor, layout: Layout, rank: int, generator: torch.Generator, workspace: Workspace
) -> Tensor:
    """[anchor, component] factors, above 1 where a smaller sketch leaves an unusual residual.

    The residual's energy is averaged over tokens by root mean square. That stresses what is left on a few tokens,
    which sparse features can explain, above what is left on all.
    """
    device, fast = workspace.device, workspace.fast_type
    bases = _principal_directions(sample, max(rank // 2, 1), generator, workspace)
    scores, residuals = torch.zeros(sample.shape[1], bases.shape[2], device=device), []
    for block, basis in zip(sample, bases, strict=True):
        scores += block.to(device) @ basis.to(device, fast)
    for block, basis in zip(sample, bases, strict=True):
        left = (block.to(device) - scores.to(fast) @ basis.to(device, fast).T).float()
        residuals.append((layout.energy(left) / layout.widths.to(device)).square_().mean(0).sqrt())
    residual = torch.stack(residuals)
    usual = torch.maximum(residual.median(), residual.median(1, keepdim=True).values).clamp_min(_LEAST_USUAL_RESIDUAL)
    return (residual / usual / _UNUSUAL_RESIDUAL).clamp(1, _MOST_EMPHASIS)


def _standardiser(layout: Layout, stats: ActivationStats, workspace: Workspace) -> tuple[Tensor, Tensor]:
    """The [width] mean, and the factor that gives each component unit variance."""
    return stats.mean.to(workspace.device), layout.spread(reciprocal(stats.scale)).to(workspace.device)


def _sample(
    source: Source,
    anchors: Mapping[int, ActivationStats],
    training: Tensor,
    size: int,
    generator: torch.Generator,
    workspace: Workspace,
) -> Tensor:
    """[anchor, token, width] on random training tokens, from only as many spans as give a varied pool."""
    spans = [span for span in source.spans if training[span].any()]
    wanted = math.ceil(len(spans) * _POOL_PER_SAMPLE * size / int(training.sum()))
    spans = [spans[index] for index in spread_evenly(len(spans), wanted)]
    pool = torch.cat([training[span].nonzero()[:, 0] + span.start for span in spans])
    chosen = torch.zeros_like(training)
    chosen[pool[torch.randperm(len(pool), generator=generator)[:size]]] = True
    rows = [chosen[span].nonzero()[:, 0].to(workspace.device) for span in spans]
    sample = workspace.zeros(len(anchors), int(chosen.sum()), source.layout.width, dtype=workspace.fast_type)
    for index, checkpoint in enumerate(workspace.progress(list(anchors), "Sampling")):
        mean, factor = _standardiser(source.layout, anchors[checkpoint], workspace)
        parts = zip(
            rows, read_centred(source, checkpoint, spans, mean), sample[index].split(list(map(len, rows))), strict=True
        )
        for taken, (values, origin), into in parts:
            into.copy_(PackedActivations(values.index_select(0, taken), origin).restored().mul_(factor))
    return sample


def _principal_directions(sample: Tensor, rank: int, generator: torch.Generator, workspace: Workspace) -> Tensor:
    """Randomised subspace iteration, an anchor at a time. Gives [anchor, width, rank]."""
    anchors, tokens, width = sample.shape
    device, fast = workspace.device, workspace.fast_type
    size = min(int(rank * _OVERSAMPLING), tokens, anchors * width)

    def to_features(scores: Tensor) -> Iterator[Tensor]:
        scores = scores.to(fast)
        return (block.to(device).T @ scores for block in sample)

    scores = torch.randn(tokens, size, generator=generator).to(device)
    for _ in range(_POWER_ITERATIONS + 1):
        following = torch.zeros_like(scores)
        for block, directions in zip(sample, to_features(scores), strict=True):
            following += block.to(device) @ directions
        scores = following @ _whitener(following.T @ following)
    directions = workspace.zeros(anchors, width, scores.shape[1])
    gram = torch.zeros(scores.shape[1], scores.shape[1], device=device)
    for index, block in enumerate(to_features(scores)):
        directions[index] = block
        gram += block.float().T @ block.float()
    leading = _whitener(gram)[:, :rank]
    for block in directions:
        block[:, : leading.shape[1]] = block.to(device) @ leading
    return directions[..., : leading.shape[1]]


def _whitener(gram: Tensor) -> Tensor:
    """What makes orthonormal the columns that have this Gram matrix: strongest first, null ones dropped."""
    values, vectors = torch.linalg.eigh(gram.double())
    real = values > 1e-7 * values[-1]
    return (vectors[:, real] / values[real].sqrt()).flip(1).float()
