"""Lineage from end to end: merge duplicates, trace the features through the series, and name the events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, Shaped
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
from crosscoders.runtime.arithmetic import torch_defaults
from crosscoders.runtime.workspace import Workspace
from crosscoders.strength.measure import StrengthMeter

_FAINT = 1 / 8
"""Of the threshold. A feature that is weaker in every component has too noisy a direction to compare with others."""
STEPS_APART = 1
"""Two analyses may date one slow crossing this many checkpoints apart."""


@dataclass(frozen=True)
class Lineage:
    traces: Traces
    code: Latents
    """The code, with duplicates merged."""
    merged_into: Int[np.ndarray, " feature"]
    """The feature whose events stand for it, which is itself unless it is a duplicate."""
    threshold: float

    def events(self, factor: float = 1) -> list[Event]:
        """Name the events at the threshold times a factor, which must be at least a half."""
        return name_events(self.traces, factor * self.threshold)

    def first_held(self, factor: float = 1) -> Float[np.ndarray, " feature"]:
        """Give the index of the first checkpoint at which any component holds the feature, or NaN."""
        held = (self.traces.strength.value >= factor * self.threshold).any(1).numpy()
        return np.where(held.any(0), held.argmax(0), np.nan)


@torch_defaults()
def trace_source(
    source: Source,
    series_stats: Sequence[ActivationStats],
    code: Latents,
    threshold: float,
    tokens: Shaped[Tensor, " token"] | None,
    workspace: Workspace,
) -> Lineage:
    """Do as `trace` does, for activations of any size. Copies of a feature are merged before and after the pass."""
    tokens = None if tokens is None else tokens.cpu()

    def merged(
        meter: StrengthMeter, into: Int[np.ndarray, " feature"], weights: Float[np.ndarray, " feature"]
    ) -> StrengthMeter:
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


@torch_defaults()
def trace(
    checkpoints: Sequence[Mapping[str, Tensor]],
    fit: Fit,
    *,
    tokens: Shaped[Tensor, "..."] | None = None,
    workspace: Workspace | None = None,
) -> Lineage:
    """Follow a fit's features through the checkpoints that it was fitted to, which may be on any device.

    `tokens` gives each token's id. Without it, what token identity alone gives can count as born.
    """
    source, folds = TensorSource(checkpoints), fit.code.folds
    if source.layout != fit.layout or source.spans[-1].stop != len(folds):
        raise InputError("the checkpoints must have the components and the tokens that were fitted")
    if tokens is not None and tokens.shape != folds.shape:
        raise InputError(f"tokens must give an id for each of the {len(folds)}; got shape {tuple(tokens.shape)}")
    series_stats = measure_series_stats(source, folds, len(checkpoints))
    return trace_source(source, series_stats, fit.code, fit.settings.threshold, tokens, workspace or Workspace())


def recurring(
    events: Sequence[Event], others: Sequence[Event], match: Int[np.ndarray, " feature"] | None = None
) -> list[bool]:
    """Say of each event whether `others` has its kind, for its feature or that one's match, within one checkpoint."""
    known = {(other.feature, other.kind, other.step) for other in others}
    shifts = range(-STEPS_APART, STEPS_APART + 1)
    features = [event.feature if match is None else match[event.feature] for event in events]
    return [
        any((feature, event.kind, event.step + shift) in known for shift in shifts)
        for feature, event in zip(features, events, strict=True)
    ]
