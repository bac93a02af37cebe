"""The fit from end to end: sketch, code, decoders, strength, presence, and decoders again on the mask."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Unpack

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Real, Shaped
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, FOLDS, HELD_OUT, assign_folds, is_training
from crosscoders.data.layout import Layout
from crosscoders.data.source import Source, TensorSource
from crosscoders.data.statistics import ActivationStats, measure_series_stats
from crosscoders.dictionary.duplicates import find_duplicates, merge_copies
from crosscoders.dictionary.encoder import calibrate, encode
from crosscoders.dictionary.identifiability import Unidentified, find_unidentified, merged_groups
from crosscoders.dictionary.latents import Latents
from crosscoders.dictionary.shared_encoder import SharedEncoder
from crosscoders.dictionary.sketch import choose_anchors, sketch
from crosscoders.dictionary.training import train_autoencoder
from crosscoders.errors import InputError
from crosscoders.footprint import Footprint
from crosscoders.presence.inference import Presence, infer_presence
from crosscoders.presence.mask import to_mask
from crosscoders.priors import Family
from crosscoders.runtime.arithmetic import torch_defaults
from crosscoders.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from crosscoders.runtime.workspace import SpillQueue, Workspace
from crosscoders.settings import Settings, Sizes
from crosscoders.strength.decoders import relative_change
from crosscoders.strength.fvu import total_fvu
from crosscoders.strength.jackknife import Strength
from crosscoders.strength.measure import StrengthMeter
from crosscoders.strength.moments import LatentMoments

_USUAL_DOCUMENT = 128
"""Tokens that are taken for one document where none are named. It is tdyn's default context."""

KeepDecoders = Callable[[int, Float[Tensor, "feature width"], Float[Tensor, "feature width"]], None]
"""It is given a checkpoint's index and its decoders, unmasked and masked, in the checkpoint's own units."""


@dataclass(frozen=True)
class Solution:
    """A fit without its decoders, which may be too large to hold."""

    layout: Layout
    settings: Settings
    code: Latents
    code_mean: Float[Tensor, " feature"]
    strength: Strength
    direction_change: Float[Tensor, "step component feature"]
    """How much v has changed since the checkpoint before."""
    presence: Presence
    unidentified: list[Unidentified]
    mean: Float[Tensor, "step width"]
    scale: Float[Tensor, "step component"]
    """The standard deviation per dimension."""
    variance: Float[Tensor, "step component"]
    """This and the next two are held-out sums of squares in the scaled space."""
    error: Float[Tensor, "step component"]
    masked_error: Float[Tensor, "step component"]
    limited: Int[Tensor, "step component"]
    """The number of usable tokens on which the component's write was outlying, and was scaled down."""
    limited_tokens: Int[Tensor, " step"]
    """The number on which any component's was."""

    @property
    def mask(self) -> Bool[Tensor, "step component feature"]:
        return to_mask(self.presence.probability)

    @property
    def fvu(self) -> float:
        return total_fvu(self.error, self.variance)

    @property
    def fvu_masked(self) -> float:
        return total_fvu(self.masked_error, self.variance)


@dataclass(frozen=True)
class Fit(Solution):
    """r[step] ≈ mean[step] + (a − code_mean) @ masked_decoders[step], in each checkpoint's own units."""

    decoders: Float[Tensor, "step feature width"]
    """Solved with every edge allowed."""
    masked_decoders: Float[Tensor, "step feature width"]
    """Solved on the mask, and zero off it."""


@torch_defaults()
def fit(
    checkpoints: Sequence[Mapping[str, Tensor]],
    *,
    features: int | None = None,
    active: int | None = None,
    documents: Shaped[Tensor, "..."] | None = None,
    exposure: Sequence[float] | Tensor | None = None,
    prior: Family | None = None,
    seed: int = 0,
    workspace: Workspace | None = None,
    **sizes: Unpack[Sizes],
) -> Fit:
    """Fit the masked dictionary r_sc ≈ mean_sc + Σ_k B_sck (a_k − ā_k) v_sck to plain tensors, on any device.

    Each checkpoint s maps the name of a component c (`L0.H1`, `L0.MLP`, …) to its [token, width] activations. The code
    a has `features` columns, of which `active` fire on a token; `Settings.suited_to` has the defaults. `documents`
    labels each token, and by default each run of 128 is one. `exposure` is the training done by each checkpoint, in any
    unit, and by default they are evenly spaced. The results are on the CPU.
    """
    source = TensorSource(checkpoints)
    tokens = source.spans[-1].stop if source.spans else 0
    settings = Settings.suited_to(tokens, source.layout.width, features=features, active=active, **sizes)
    if documents is None:
        documents = torch.arange(tokens) // _USUAL_DOCUMENT
    if documents.shape != (tokens,):
        raise InputError(f"documents must label each of the {tokens} tokens; got shape {tuple(documents.shape)}")
    folds = assign_folds(documents, seed)
    series_stats = measure_series_stats(source, folds, len(checkpoints))
    clock = torch.as_tensor(range(len(checkpoints)) if exposure is None else exposure, dtype=torch.float64)
    return fit_source(
        source, series_stats, folds, clock, settings, prior=prior, seed=seed, workspace=workspace or Workspace()
    )


@torch_defaults()
def fit_source(
    source: Source,
    series_stats: Sequence[ActivationStats],
    folds: Int[Tensor, " token"],
    exposure: Real[Tensor, "..."],
    settings: Settings,
    *,
    prior: Family | None = None,
    feature_exposure: Callable[[Latents], Float[Tensor, "interval feature"]] | None = None,
    seed: int = 0,
    workspace: Workspace,
) -> Fit:
    """Do as `fit` does, for activations of any size.

    `folds` come from `assign_folds`, and `series_stats` from `measure_series_stats`. `feature_exposure` gives a code's
    `Setting.exposure`, which only the sticky prior uses.
    """
    steps = len(series_stats)
    folds, exposure = folds.cpu(), exposure.cpu()
    if exposure.shape != (steps,) or exposure[0] < 0 or not (exposure.diff() >= 0).all():
        raise InputError(f"exposure must give {steps} values that rise from 0 or more; got {exposure.tolist()}")
    code = learn_code(source, series_stats, folds, exposure, settings, seed, workspace)
    decoders = workspace.zeros(2, steps, settings.features, source.layout.width)

    def keep(step: int, unmasked: Float[Tensor, "feature width"], masked: Float[Tensor, "feature width"]) -> None:
        decoders[0, step], decoders[1, step] = unmasked, masked

    by_feature = feature_exposure(code).cpu() if feature_exposure else None
    solution = solve(
        source, series_stats, code, exposure, settings, prior or Family(), by_feature, seed, workspace, keep
    )
    assert solution is not None
    return Fit(**vars(solution), decoders=decoders[0].cpu(), masked_decoders=decoders[1].cpu())


def learn_code(
    source: Source,
    series_stats: Sequence[ActivationStats],
    folds: Int[Tensor, " token"],
    exposure: Real[Tensor, " step"],
    settings: Settings,
    seed: int,
    workspace: Workspace,
    keep: Callable[[SharedEncoder, list[dict[str, float]]], None] | None = None,
    importance: Float[Tensor, " component"] | None = None,
) -> Latents:
    """Learn the code a from the checkpoints that have statistics. No later one is read.

    A few anchors among them are projected to a sketch, and a sparse autoencoder is trained on that. `keep` is given the
    encoder and its training curve. Components of high `importance`, in any unit, get more of the features.
    """
    generator = torch.Generator().manual_seed(seed)
    for stats in series_stats:
        folds = folds.masked_fill(stats.sinks, EXCLUDED)
    if len(folds[folds != EXCLUDED].unique()) <= FOLDS:
        raise InputError("too few documents have usable tokens to fill every fold")
    varying = [step for step, stats in enumerate(series_stats) if stats.scale.any()]
    if not varying:
        raise InputError("the activations are the same on every token, so there is nothing to fit")
    anchors = {varying[at]: series_stats[varying[at]] for at in choose_anchors(exposure[varying], settings.anchors)}
    training = is_training(folds)
    footprint = Footprint.of(source, settings, len(series_stats), workspace)
    projected = sketch(source, anchors, training, footprint, generator, workspace, importance)
    autoencoder, curve = train_autoencoder(projected, training.nonzero()[:, 0], settings, generator, workspace)
    encoder = calibrate(autoencoder, projected.coordinates, folds, settings.active, generator, workspace)
    values = encode(encoder, projected.coordinates, folds, workspace)
    projection = projected.projection
    del projected  # the Gram matrices need the room
    into = find_duplicates(LatentMoments(values, folds, source, workspace.device).gram, autoencoder.decoder)
    if keep:
        keep(SharedEncoder(projection, encoder, into), curve)
    return Latents(merge_copies(values, into, np.ones(len(into))), folds, tuple(merged_groups(into)))


def solve(
    source: Source,
    series_stats: Sequence[ActivationStats],
    code: Latents,
    exposure: Real[Tensor, " step"],
    settings: Settings,
    prior: Family,
    feature_exposure: Float[Tensor, "interval feature"] | None,
    seed: int,
    workspace: Workspace,
    keep: KeepDecoders,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Solution | None:
    """Find all that follows from the code.

    The decoders V_s = (AᵀA + ridge)⁻¹ AᵀR_s give strengths, and those give presence. Then V_s is solved again, with
    each component using only the features that it holds. A checkpoint is read once, and its AᵀR waits for the mask. A
    group of processes shares the reading; its leader does the rest and gets the solution.
    """
    steps = range(len(series_stats))
    meter = StrengthMeter(source, code, workspace)
    with closing(SpillQueue(workspace, len(steps))) as queue:
        summaries = []
        for summary, cross in group.gather(
            lambda step: _summarise(meter, step, series_stats[step]), workspace.progress(steps, "Solving decoders")
        ):
            summaries.append(summary)
            queue.put(**cross)
        if not group.is_leader:
            return None
        strength = Strength.stack([summary.strength for summary in summaries])
        generator = torch.Generator().manual_seed(seed)
        presence = infer_presence(
            strength, settings.threshold, source.layout, exposure, prior, generator, workspace.device, feature_exposure
        )
        masked_error, direction_change = _solve_on_mask(meter, queue, summaries, presence, keep)
    moments = meter.latent_moments
    unidentified = find_unidentified(moments.gram, moments.squares[:FOLDS].sum(0))
    return Solution(
        layout=source.layout,
        settings=settings,
        code=code,
        code_mean=moments.mean.cpu(),
        strength=strength,
        direction_change=direction_change,
        presence=presence,
        unidentified=[*unidentified, *code.merged],
        mean=torch.stack([summary.mean for summary in summaries]),
        scale=torch.stack([summary.scale for summary in summaries]),
        variance=torch.stack([summary.variance for summary in summaries]),
        error=torch.stack([summary.error for summary in summaries]),
        masked_error=masked_error,
        limited=torch.stack([summary.limited for summary in summaries]),
        limited_tokens=torch.tensor([summary.limited_tokens for summary in summaries]),
    )


class _Summary(NamedTuple):
    """One checkpoint's share of a `Solution`."""

    strength: Strength
    mean: Float[Tensor, " width"]
    scale: Float[Tensor, " component"]
    variance: Float[Tensor, " component"]
    error: Float[Tensor, " component"]
    limited: Int[Tensor, " component"]
    limited_tokens: int


def _summarise(meter: StrengthMeter, step: int, stats: ActivationStats) -> tuple[_Summary, dict[str, Tensor]]:
    """Measure a checkpoint, and keep on the CPU its summary and its AᵀR on the training and the held-out tokens."""
    measured = meter.measure(step, stats)
    moments = measured.moments
    # The held-out sums give one number for each component, in which their rounding averages out.
    cross = {"training": moments.cross[:FOLDS].sum(0).cpu(), "held_out": moments.cross[HELD_OUT].bfloat16().cpu()}
    summary = _Summary(
        strength=measured.strength,
        mean=moments.mean.cpu(),
        scale=moments.scale.cpu(),
        variance=measured.variance,
        error=measured.error,
        limited=moments.limited,
        limited_tokens=moments.limited_tokens,
    )
    return summary, cross


def _solve_on_mask(
    meter: StrengthMeter, queue: SpillQueue, summaries: list[_Summary], presence: Presence, keep: KeepDecoders
) -> tuple[Float[Tensor, "step component"], Float[Tensor, "step component feature"]]:
    """Give the masked decoders' held-out error, and the unmasked ones' change of direction."""
    layout, device, regression = meter.source.layout, meter.workspace.device, meter.regression
    masked_error = torch.zeros(presence.probability.shape[:2])
    direction_change = torch.zeros_like(presence.probability)
    before = None
    for step in meter.workspace.progress(range(len(summaries)), "Solving on the mask"):
        cross = {name: sums.to(device).float() for name, sums in queue.take().items()}
        unmasked = regression.solve(cross["training"])
        masked = regression.solve_masked(cross["training"], to_mask(presence.probability[step]))
        direction_change[step] = relative_change(layout, before, unmasked)
        masked_error[step] = regression.held_out_error(masked, cross["held_out"], summaries[step].variance.to(device))
        units = layout.spread(summaries[step].scale).to(device)
        keep(step, unmasked * units, masked.mul_(units))
        before = unmasked
    return masked_error, direction_change
