"""Lineage from end to end: merge duplicates, trace the features through the series, and name the events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from crosscoders.duplicates import SAME_CODE, SAME_DIRECTION, correlation_of, group_copies, merge_copies
from crosscoders.events import Event, name_events
from crosscoders.fitting import Code, Fit
from crosscoders.folds import FOLDS
from crosscoders.layout import InputError
from crosscoders.moments import FoldedCode
from crosscoders.source import Source, TensorSource
from crosscoders.survey import Survey, reciprocal, survey_source
from crosscoders.traces import Traces, measure_traces
from crosscoders.workspace import Workspace

_FAINT = 1 / 8
_ROUNDING = 1e-3
_TWIN_SPREAD = 1.5
STEPS_APART = 1


@dataclass(frozen=True)
class Lineage:
    traces: Traces
    code: Code
    """With duplicates merged."""
    merged_into: np.ndarray
    """[feature]: the one whose events stand for it, which is itself unless it is a duplicate."""
    threshold: float

    def events(self, factor: float = 1) -> list[Event]:
        """At the threshold times a factor of at least a half."""
        return name_events(self.traces, factor * self.threshold)

    def first_held(self, factor: float = 1) -> np.ndarray:
        """[feature]: the index of the checkpoint, or NaN."""
        held = (self.traces.strength.value >= factor * self.threshold).any(1).numpy()
        return np.where(held.any(0), held.argmax(0), np.nan)


def trace_source(
    source: Source, surveys: Sequence[Survey], code: Code, threshold: float, tokens: Tensor | None, workspace: Workspace
) -> Lineage:
    """`tokens` gives each token's type, where it is known."""

    def fold(code: Code) -> FoldedCode:
        return FoldedCode(code.values, code.folds, source, workspace.device)

    folded = fold(code)
    into, weights = _find_copies(folded, code)
    if (values := merge_copies(code.values, into, weights)) is not code.values:
        folded = fold(code := Code(values, code.folds))
    traces = measure_traces(folded, code, surveys, tokens, _FAINT * threshold, workspace)
    twins, weights = _find_twins(traces, code, threshold)
    if (values := merge_copies(code.values, twins, weights)) is not code.values:
        code = Code(values, code.folds)
        traces = measure_traces(fold(code), code, surveys, tokens, _FAINT * threshold, workspace)
    return Lineage(traces, code, twins[into], threshold)


def trace(
    checkpoints: Sequence[Mapping[str, Tensor]],
    fit: Fit,
    *,
    tokens: Tensor | None = None,
    workspace: Workspace | None = None,
) -> Lineage:
    """The lineage of a fit of plain tensors. `tokens` gives each token's id, where it is known."""
    source, folds = TensorSource(checkpoints), fit.code.folds
    if source.layout != fit.layout or source.spans[-1].stop != len(folds):
        raise InputError("the checkpoints must have the components and the tokens that were fitted")
    if tokens is not None and tokens.shape != folds.shape:
        raise InputError(f"tokens must give an id for each of the {len(folds)}; got shape {tuple(tokens.shape)}")
    surveys = survey_source(source, folds, len(checkpoints))
    return trace_source(source, surveys, fit.code, fit.settings.threshold, tokens, workspace or Workspace())


def _firings(code: Code) -> np.ndarray:
    return np.bincount(code.values.indices, minlength=code.values.shape[1])


def _find_copies(folded: FoldedCode, code: Code) -> tuple[np.ndarray, np.ndarray]:
    """Columns that rise and fall together. One that is constant, or codes a sparser one's absence, is dropped."""
    gram = folded.gram[:FOLDS].sum(0).cpu()
    varies = gram.diagonal() > _ROUNDING * folded.squares[:FOLDS].sum(0).cpu()
    correlation = correlation_of(gram * varies * varies[:, None])
    into = group_copies((correlation.abs() > SAME_CODE).numpy(), -_firings(code))
    spread = gram.diagonal().clamp_min(0).sqrt()
    return into, (spread[into] * reciprocal(spread) * (correlation[np.arange(len(into)), into] > 0)).numpy()


def _find_twins(traces: Traces, code: Code, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Features that every checkpoint writes alike: one feature, with its tokens dealt to two columns."""
    pairs, features = traces.parallel, len(traces.mean)
    held = (traces.strength.value >= threshold).any(1)[:, pairs.members].any(2)
    ratios = pairs.lengths[..., 0] * reciprocal(pairs.lengths[..., 1])
    steady = ratios.where(held, 0).amax(0) <= _TWIN_SPREAD * ratios.where(held, np.inf).amin(0)
    twins = ((pairs.cosine.mean(1) >= SAME_DIRECTION) | ~held).all(0) & held.any(0) & steady
    members = pairs.members[twins].numpy()
    same, norms = np.zeros((features, features), bool), np.ones(features)
    same[tuple(members.T)] = True
    norms[members] = (pairs.lengths[:, twins].sum(0) / traces.mean[members]).numpy()
    into = group_copies(same | same.T, _firings(code))
    return into, norms / norms[into]


def recurring(events: Sequence[Event], others: Sequence[Event], match: np.ndarray | None = None) -> list[bool]:
    """Whether `others` has each event's kind, for its feature or that feature's match, within one checkpoint."""
    known = {(each.feature, each.kind, each.step) for each in others}
    shifts = range(-STEPS_APART, STEPS_APART + 1)
    features = [each.feature if match is None else match[each.feature] for each in events]
    return [
        any((feature, each.kind, each.step + shift) in known for shift in shifts)
        for feature, each in zip(features, events, strict=True)
    ]
