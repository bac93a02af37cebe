"""The fit from end to end: sketch, code, decoders, strength, presence, and decoders again on the mask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.code import train_coder
from crosscoders.decoders import Regression, relative_change
from crosscoders.duplicates import find_duplicates, merge_copies
from crosscoders.encoding import encode
from crosscoders.folds import EXCLUDED, FOLDS, HELD_OUT, assign_folds, is_training
from crosscoders.identifiability import Unidentified, find_unidentified, merged_groups
from crosscoders.layout import InputError, Layout
from crosscoders.moments import FoldedCode
from crosscoders.presence import Presence, infer_presence
from crosscoders.priors import Family
from crosscoders.settings import Settings
from crosscoders.sketch import choose_anchors, sketch
from crosscoders.source import Source, TensorSource
from crosscoders.strength import Strength, measure_strength
from crosscoders.survey import Survey, survey_source
from crosscoders.workspace import Workspace


@dataclass(frozen=True)
class Code:
    values: csr_array
    """[token, feature]. An excluded token's row is empty."""
    folds: Tensor
    """[token], with the attention sinks of every checkpoint excluded."""
    merged: tuple[Unidentified, ...] = ()


@dataclass(frozen=True)
class Fit:
    """r[step] ≈ mean[step] + (a − code_mean) @ masked_decoders[step], in each checkpoint's own units."""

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
    decoders: Tensor
    """[step, feature, width], with every edge allowed."""
    masked_decoders: Tensor
    """[step, feature, width], solved on the mask and zero off it."""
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


def learn_code(
    source: Source,
    surveys: Sequence[Survey],
    folds: Tensor,
    exposure: Tensor,
    settings: Settings,
    seed: int,
    workspace: Workspace,
) -> Code:
    """Learn from the first len(surveys) checkpoints. No later one is read."""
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
    coder = train_coder(
        projected, training.nonzero()[:, 0], settings.features, settings.active, settings.steps, generator, workspace
    )
    values = encode(coder, projected.coordinates, folds, settings.active, generator, workspace)
    gram = FoldedCode(values, folds, source, workspace.device).gram[:FOLDS].sum(0)
    into = find_duplicates(gram, coder.decoder)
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
    layout, device, steps = source.layout, workspace.device, range(len(surveys))
    code = learn_code(source, surveys, folds, exposure, settings, seed, workspace)
    regression = Regression(FoldedCode(code.values, code.folds, source, device))

    # Each checkpoint's two sums wait here for the mask, and are then overwritten by its two decoders.
    shelf = workspace.zeros(2, len(steps), settings.features, layout.width)
    strengths, summaries = [], []
    for step in workspace.progress(steps, "Solving decoders"):
        moments = regression.code.moments(step, surveys[step])
        strengths.append(measure_strength(regression, moments))
        shelf[0, step], shelf[1, step] = moments.cross[:FOLDS].sum(0), moments.cross[HELD_OUT]
        summaries.append((moments.mean, moments.scale, moments.energy[HELD_OUT]))
        del moments  # or two checkpoints' sums would be held at once
    mean, scale, variance = (torch.stack(each) for each in zip(*summaries, strict=True))

    strength, generator = Strength.stack(strengths), torch.Generator().manual_seed(seed)
    by_feature = feature_exposure(code) if feature_exposure else None
    presence = infer_presence(
        strength, settings.threshold, layout, exposure, prior or Family(), generator, device, by_feature
    )
    gram, squares = regression.code.gram[:FOLDS].sum(0), regression.code.squares[:FOLDS].sum(0)

    errors, turn, before = torch.zeros(2, *variance.shape), torch.zeros_like(strength.value), None
    for step in workspace.progress(steps, "Solving on the mask"):
        cross, held_out_cross = shelf[:, step].to(device, copy=True)
        solutions = regression.solve(cross), regression.solve_masked(cross, presence.probability[step] > 0.5)
        turn[step], before = relative_change(layout, before, solutions[0]), solutions[0]
        for index, decoders in enumerate(solutions):
            errors[index, step] = regression.held_out_error(decoders, held_out_cross, variance[step])
            shelf[index, step] = decoders * layout.spread(scale[step])
    shelf = shelf.cpu()
    return Fit(
        layout=layout,
        settings=settings,
        code=code,
        code_mean=regression.code.mean.cpu(),
        strength=strength,
        turn=turn,
        presence=presence,
        unidentified=[*find_unidentified(gram, squares), *code.merged],
        mean=mean.cpu(),
        scale=scale.cpu(),
        decoders=shelf[0],
        masked_decoders=shelf[1],
        variance=variance.cpu(),
        error=errors[0],
        masked_error=errors[1],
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
