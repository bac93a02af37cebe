"""Lineage from end to end: merge duplicates, trace the features through the series, and name the events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from crosscoders.data.source import Source, TensorSource
from crosscoders.data.statistics import ActivationStats, measure_series_stats
from crosscoders.dictionary.duplicates import merge_copies
from crosscoders.dictionary.latents import Latents
from crosscoders.errors import InputError
from crosscoders.fitting import Fit
from crosscoders.lineage.duplicates import find_copies, find_twins
from crosscoders.lineage.events import Event, name_events
from crosscoders.lineage.measure import Traces, measure_traces
from crosscoders.runtime.workspace import Workspace
from crosscoders.strength.measure import StrengthMeter

_FAINT = 1 / 8
STEPS_APART = 1


@dataclass(frozen=True)
class Lineage:
    traces: Traces
    code: Latents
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
    source: Source,
    series_stats: Sequence[ActivationStats],
    code: Latents,
    threshold: float,
    tokens: Tensor | None,
    workspace: Workspace,
) -> Lineage:
    """`tokens` gives each token's type, where it is known."""

    def merged(meter: StrengthMeter, into: np.ndarray, weights: np.ndarray) -> StrengthMeter:
        values = merge_copies(meter.code.values, into, weights)
        return meter if values is meter.code.values else StrengthMeter(source, Latents(values, code.folds), workspace)

    meter = StrengthMeter(source, code, workspace)
    into, weights = find_copies(meter.latent_moments, code)
    meter = merged(meter, into, weights)
    traces = measure_traces(meter, series_stats, tokens, _FAINT * threshold)
    twins, weights = find_twins(traces, meter.code, threshold)
    if (without_twins := merged(meter, twins, weights)) is not meter:
        meter = without_twins
        traces = measure_traces(meter, series_stats, tokens, _FAINT * threshold)
    return Lineage(traces, meter.code, twins[into], threshold)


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
    series_stats = measure_series_stats(source, folds, len(checkpoints))
    return trace_source(source, series_stats, fit.code, fit.settings.threshold, tokens, workspace or Workspace())


def recurring(events: Sequence[Event], others: Sequence[Event], match: np.ndarray | None = None) -> list[bool]:
    """Whether `others` has each event's kind, for its feature or that feature's match, within one checkpoint."""
    known = {(each.feature, each.kind, each.step) for each in others}
    shifts = range(-STEPS_APART, STEPS_APART + 1)
    features = [each.feature if match is None else match[each.feature] for each in events]
    return [
        any((feature, each.kind, each.step + shift) in known for shift in shifts)
        for feature, each in zip(features, events, strict=True)
    ]
