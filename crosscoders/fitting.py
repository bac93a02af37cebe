"""The fit from end to end: sketch, code, decoders, strength, presence, and decoders again on the mask."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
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
from crosscoders.presence.inference import Presence, infer_presence
from crosscoders.presence.mask import to_mask
from crosscoders.priors import Family
from crosscoders.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from crosscoders.runtime.workspace import SpillQueue, Workspace
from crosscoders.settings import Settings
from crosscoders.strength.decoders import relative_change
from crosscoders.strength.fvu import total_fvu
from crosscoders.strength.jackknife import Strength
from crosscoders.strength.measure import StrengthMeter
from crosscoders.strength.moments import LatentMoments


@dataclass(frozen=True)
class Solution:
    """A fit without its decoders, which may be too large to hold."""

    layout: Layout
    settings: Settings
    code: Latents
    code_mean: Tensor
    strength: Strength
    direction_change: Tensor
    """[step, component, feature]: how much v has changed since the checkpoint before."""
    presence: Presence
    unidentified: list[Unidentified]
    mean: Tensor
    """[step, width]"""
    scale: Tensor
    """[step, component]: the standard deviation per dimension."""
    variance: Tensor
    """[step, component], like the next two: held-out sums of squares in the scaled space."""
    error: Tensor
    masked_error: Tensor

    @property
    def mask(self) -> Tensor:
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

    decoders: Tensor
    """[step, feature, width], with every edge allowed."""
    masked_decoders: Tensor
    """[step, feature, width], solved on the mask and zero off it."""


def learn_code(
    source: Source,
    series_stats: Sequence[ActivationStats],
    folds: Tensor,
    exposure: Tensor,
    settings: Settings,
    seed: int,
    workspace: Workspace,
    keep: Callable[[SharedEncoder, list[dict[str, float]]], None] | None = None,
) -> Latents:
    """Learn from the first len(series_stats) checkpoints. No later one is read.

    `keep` is given the encoder and its training curve.
    """
    generator = torch.Generator().manual_seed(seed)
    for each in series_stats:
        folds = folds.masked_fill(each.sinks, EXCLUDED)
    if len(folds[folds != EXCLUDED].unique()) <= FOLDS:
        raise InputError("too few documents have usable tokens to fill every fold")
    varying = [index for index, each in enumerate(series_stats) if each.scale.any()]
    if not varying:
        raise InputError("the activations are the same on every token, so there is nothing to fit")
    anchors = {varying[i]: series_stats[varying[i]] for i in choose_anchors(exposure[varying], settings.anchors)}
    training = is_training(folds)
    projected = sketch(source, anchors, training, settings.rank, generator, workspace)
    autoencoder, curve = train_autoencoder(projected, training.nonzero()[:, 0], settings, generator, workspace)
    encoder = calibrate(autoencoder, projected.coordinates, folds, settings.active, generator, workspace)
    values = encode(encoder, projected.coordinates, folds, workspace)
    gram = LatentMoments(values, folds, source, workspace.device).gram[:FOLDS].sum(0)
    into = find_duplicates(gram, autoencoder.decoder)
    if keep:
        keep(SharedEncoder(projected.projection, encoder, into), curve)
    return Latents(merge_copies(values, into, np.ones(len(into))), folds, tuple(merged_groups(into)))


def fit_source(
    source: Source,
    series_stats: Sequence[ActivationStats],
    folds: Tensor,
    exposure: Tensor,
    settings: Settings,
    *,
    prior: Family | None = None,
    feature_exposure: Callable[[Latents], Tensor] | None = None,
    seed: int = 0,
    workspace: Workspace,
) -> Fit:
    """Fit activations of any size. `exposure` is the training done by each checkpoint, in any unit.

    `feature_exposure` gives a code's `Setting.exposure`, which only the sticky prior uses.
    """
    if exposure.shape != (len(series_stats),) or exposure[0] < 0 or not (exposure.diff() >= 0).all():
        raise InputError(
            f"exposure must give {len(series_stats)} values that rise from 0 or more; got {exposure.tolist()}"
        )
    code = learn_code(source, series_stats, folds, exposure, settings, seed, workspace)
    decoders = workspace.zeros(2, len(series_stats), settings.features, source.layout.width)

    def keep(step: int, unmasked: Tensor, masked: Tensor) -> None:
        decoders[0, step], decoders[1, step] = unmasked, masked

    by_feature = feature_exposure(code) if feature_exposure else None
    solution = solve(
        source, series_stats, code, exposure, settings, prior or Family(), by_feature, seed, workspace, keep
    )
    assert solution is not None
    return Fit(**vars(solution), decoders=decoders[0].cpu(), masked_decoders=decoders[1].cpu())


def solve(
    source: Source,
    series_stats: Sequence[ActivationStats],
    code: Latents,
    exposure: Tensor,
    settings: Settings,
    prior: Family,
    feature_exposure: Tensor | None,
    seed: int,
    workspace: Workspace,
    keep: Callable[[int, Tensor, Tensor], None],
    group: ProcessGroup = SINGLE_PROCESS,
) -> Solution | None:
    """All that follows from the code. `keep` is given each step's decoders, unmasked and masked.

    A group of processes shares the passes over the checkpoints, and its leader does the rest and gets the solution.
    """
    layout, device, steps = source.layout, workspace.device, range(len(series_stats))
    meter = StrengthMeter(source, code, workspace)
    regression = meter.regression

    def measure(step: int) -> tuple[Strength, list[Tensor], dict[str, Tensor]]:
        measured = meter.measure(step, series_stats[step])
        moments = measured.moments
        summary = moments.mean, moments.scale, measured.variance, measured.error
        # The held-out sums give one number for each component, in which their rounding averages out.
        sums = {"training": moments.cross[:FOLDS].sum(0).cpu(), "held_out": moments.cross[HELD_OUT].bfloat16().cpu()}
        return measured.strength, [each.cpu() for each in summary], sums

    with closing(SpillQueue(workspace, len(steps))) as queue:
        strengths, summaries = [], []
        for strength, summary, sums in group.gather(measure, workspace.progress(steps, "Solving decoders")):
            strengths.append(strength)
            summaries.append(summary)
            queue.put(**sums)
        if not group.is_leader:
            return None
        mean, scale, variance, error = (torch.stack(each) for each in zip(*summaries, strict=True))
        strength, generator = Strength.stack(strengths), torch.Generator().manual_seed(seed)
        presence = infer_presence(
            strength, settings.threshold, layout, exposure, prior, generator, device, feature_exposure
        )
        masked_error, direction_change, before = torch.zeros_like(error), torch.zeros_like(strength.value), None
        for step in workspace.progress(steps, "Solving on the mask"):
            sums = {name: each.to(device).float() for name, each in queue.take().items()}
            unmasked = regression.solve(sums["training"])
            masked = regression.solve_masked(sums["training"], to_mask(presence.probability[step]))
            direction_change[step], before = relative_change(layout, before, unmasked), unmasked
            masked_error[step] = regression.held_out_error(masked, sums["held_out"], variance[step].to(device))
            units = layout.spread(scale[step]).to(device)
            keep(step, unmasked * units, masked.mul_(units))
    gram, squares = regression.code.gram[:FOLDS].sum(0), regression.code.squares[:FOLDS].sum(0)
    return Solution(
        layout=layout,
        settings=settings,
        code=code,
        code_mean=regression.code.mean.cpu(),
        strength=strength,
        direction_change=direction_change,
        presence=presence,
        unidentified=[*find_unidentified(gram, squares), *code.merged],
        mean=mean,
        scale=scale,
        variance=variance,
        error=error,
        masked_error=masked_error,
    )


def fit(
    checkpoints: Sequence[Mapping[str, Tensor]],
    *,
    features: int | None = None,
    active: int | None = None,
    documents: Tensor | None = None,
    exposure: Sequence[float] | None = None,
    prior: Family | None = None,
    seed: int = 0,
    workspace: Workspace | None = None,
    **sizes: Any,
) -> Fit:
    """Fit plain tensors: for each checkpoint, a [token, width] tensor per component (`L0.H1`, `L0.MLP`, …).

    `documents` labels each token; by default each run of 128 is one. Checkpoints are evenly spaced
    unless `exposure` says otherwise. `sizes` are the other fields of `Settings`.
    """
    source, workspace = TensorSource(checkpoints), workspace or Workspace()
    tokens = source.spans[-1].stop if source.spans else 0
    settings = Settings.suited_to(tokens, source.layout.width, features=features, active=active, **sizes)
    if documents is None:
        documents = torch.arange(tokens) // 128
    if documents.shape != (tokens,):
        raise InputError(f"documents must label each of the {tokens} tokens; got shape {tuple(documents.shape)}")
    folds = assign_folds(documents, seed)
    series_stats = measure_series_stats(source, folds, len(checkpoints))
    clock = torch.tensor(range(len(checkpoints)) if exposure is None else exposure, dtype=torch.float64)
    return fit_source(source, series_stats, folds, clock, settings, prior=prior, seed=seed, workspace=workspace)
