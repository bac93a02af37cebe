"""The fit from end to end: sketch, code, decoders, strength, presence, and decoders again on the mask."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.code import train_coder
from crosscoders.decoders import Regression, relative_change
from crosscoders.duplicates import find_duplicates, merge_copies
from crosscoders.encoding import calibrate, encode
from crosscoders.folds import EXCLUDED, FOLDS, HELD_OUT, assign_folds, is_training
from crosscoders.identifiability import Unidentified, find_unidentified, merged_groups
from crosscoders.layout import InputError, Layout
from crosscoders.moments import FoldedCode
from crosscoders.presence import Presence, infer_presence
from crosscoders.priors import Family
from crosscoders.settings import Settings
from crosscoders.shared_encoder import SharedEncoder
from crosscoders.sketch import choose_anchors, sketch
from crosscoders.source import Source, TensorSource
from crosscoders.strength import Strength, measure_strength
from crosscoders.survey import Survey, survey_source
from crosscoders.team import ALONE, Team
from crosscoders.workspace import Shelf, Workspace


@dataclass(frozen=True)
class Code:
    values: csr_array
    """[token, feature]. An excluded token's row is empty."""
    folds: Tensor
    """[token], with the attention sinks of every checkpoint excluded."""
    merged: tuple[Unidentified, ...] = ()


@dataclass(frozen=True)
class Solution:
    """A fit without its decoders, which may be too large to hold."""

    layout: Layout
    settings: Settings
    code: Code
    code_mean: Tensor
    strength: Strength
    turn: Tensor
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
        return self.presence.probability > 0.5

    @property
    def fvu(self) -> float:
        return float(self.error.sum() / self.variance.sum())

    @property
    def fvu_masked(self) -> float:
        return float(self.masked_error.sum() / self.variance.sum())


@dataclass(frozen=True)
class Fit(Solution):
    """r[step] ≈ mean[step] + (a − code_mean) @ masked_decoders[step], in each checkpoint's own units."""

    decoders: Tensor
    """[step, feature, width], with every edge allowed."""
    masked_decoders: Tensor
    """[step, feature, width], solved on the mask and zero off it."""


def learn_code(
    source: Source,
    surveys: Sequence[Survey],
    folds: Tensor,
    exposure: Tensor,
    settings: Settings,
    seed: int,
    workspace: Workspace,
    keep: Callable[[SharedEncoder, list[dict[str, float]]], None] | None = None,
) -> Code:
    """Learn from the first len(surveys) checkpoints. No later one is read.

    `keep` is given the encoder and its training curve.
    """
    generator = torch.Generator().manual_seed(seed)
    for each in surveys:
        folds = folds.masked_fill(each.sinks, EXCLUDED)
    if len(folds[folds != EXCLUDED].unique()) <= FOLDS:
        raise InputError("too few documents have usable tokens to fill every fold")
    varying = [index for index, each in enumerate(surveys) if each.scale.any()]
    if not varying:
        raise InputError("the activations are the same on every token, so there is nothing to fit")
    anchors = {varying[i]: surveys[varying[i]] for i in choose_anchors(exposure[varying], settings.anchors)}
    training = is_training(folds)
    projected = sketch(source, anchors, training, settings.rank, generator, workspace)
    coder, curve = train_coder(
        projected, training.nonzero()[:, 0], settings.features, settings.active, settings.steps, generator, workspace
    )
    encoder = calibrate(coder, projected.coordinates, folds, settings.active, generator, workspace)
    values = encode(encoder, projected.coordinates, folds, workspace)
    gram = FoldedCode(values, folds, source, workspace.device).gram[:FOLDS].sum(0)
    into = find_duplicates(gram, coder.decoder)
    if keep:
        keep(SharedEncoder(projected.projection, encoder, into), curve)
    return Code(merge_copies(values, into, np.ones(len(into))), folds, tuple(merged_groups(into)))


def fit_source(
    source: Source,
    surveys: Sequence[Survey],
    folds: Tensor,
    exposure: Tensor,
    settings: Settings,
    *,
    prior: Family | None = None,
    feature_exposure: Callable[[Code], Tensor] | None = None,
    seed: int = 0,
    workspace: Workspace,
) -> Fit:
    """Fit activations of any size. `exposure` is the training done by each checkpoint, in any unit.

    `feature_exposure` gives a code's `Setting.exposure`, which only the sticky prior uses.
    """
    if exposure.shape != (len(surveys),) or exposure[0] < 0 or not (exposure.diff() >= 0).all():
        raise InputError(f"exposure must give {len(surveys)} values that rise from 0 or more; got {exposure.tolist()}")
    code = learn_code(source, surveys, folds, exposure, settings, seed, workspace)
    decoders = workspace.zeros(2, len(surveys), settings.features, source.layout.width)

    def keep(step: int, unmasked: Tensor, masked: Tensor) -> None:
        decoders[0, step], decoders[1, step] = unmasked, masked

    by_feature = feature_exposure(code) if feature_exposure else None
    solution = solve(source, surveys, code, exposure, settings, prior or Family(), by_feature, seed, workspace, keep)
    assert solution is not None
    return Fit(**vars(solution), decoders=decoders[0].cpu(), masked_decoders=decoders[1].cpu())


def solve(
    source: Source,
    surveys: Sequence[Survey],
    code: Code,
    exposure: Tensor,
    settings: Settings,
    prior: Family,
    feature_exposure: Tensor | None,
    seed: int,
    workspace: Workspace,
    keep: Callable[[int, Tensor, Tensor], None],
    team: Team = ALONE,
) -> Solution | None:
    """All that follows from the code. `keep` is given each step's decoders, unmasked and masked.

    A team shares the passes over the checkpoints, and its leader does the rest and gets the solution.
    """
    layout, device, steps = source.layout, workspace.device, range(len(surveys))
    regression = Regression(FoldedCode(code.values, code.folds, source, device))

    def measure(step: int) -> tuple[Strength, list[Tensor], dict[str, Tensor]]:
        moments = regression.code.moments(step, surveys[step])
        strength, decoders = measure_strength(regression, moments)
        held_out, variance = moments.cross[HELD_OUT], moments.energy[HELD_OUT]
        summary = moments.mean, moments.scale, variance, regression.held_out_error(decoders, held_out, variance)
        # The held-out sums give one number for each component, in which their rounding averages out.
        sums = {"training": moments.cross[:FOLDS].sum(0).cpu(), "held_out": held_out.bfloat16().cpu()}
        return strength, [each.cpu() for each in summary], sums

    with closing(Shelf(workspace, len(steps))) as shelf:
        strengths, summaries = [], []
        for strength, summary, sums in team.gather(measure, workspace.progress(steps, "Solving decoders")):
            strengths.append(strength)
            summaries.append(summary)
            shelf.put(**sums)
        if not team.leads:
            return None
        mean, scale, variance, error = (torch.stack(each) for each in zip(*summaries, strict=True))
        strength, generator = Strength.stack(strengths), torch.Generator().manual_seed(seed)
        presence = infer_presence(
            strength, settings.threshold, layout, exposure, prior, generator, device, feature_exposure
        )
        masked_error, turn, before = torch.zeros_like(error), torch.zeros_like(strength.value), None
        for step in workspace.progress(steps, "Solving on the mask"):
            sums = {name: each.to(device).float() for name, each in shelf.take().items()}
            unmasked = regression.solve(sums["training"])
            masked = regression.solve_masked(sums["training"], presence.probability[step] > 0.5)
            turn[step], before = relative_change(layout, before, unmasked), unmasked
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
        turn=turn,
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
    surveys = survey_source(source, folds, len(checkpoints))
    clock = torch.tensor(range(len(checkpoints)) if exposure is None else exposure, dtype=torch.float64)
    return fit_source(source, surveys, folds, clock, settings, prior=prior, seed=seed, workspace=workspace)
