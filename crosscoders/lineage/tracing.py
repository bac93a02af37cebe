"""Lineage from end to end: merge duplicates, trace the features through the series, and name the events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from crosscoders.data.source import Source, TensorSource
from crosscoders.data.statistics import ActivationStats, measure_series_stats
from crosscoders.dictionary.duplicates import merge_copies
from crosscoders.dictionary.latents import Latents
from crosscoders.errors import InputError
from crosscoders.fitting import Fit
from crosscoders.footprint import Footprint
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
    device: torch.device

    def events(self, factor: float = 1) -> list[Event]:
        """Name the events at the threshold times a factor, which must be at least a half."""
        return name_events(self.traces, factor * self.threshold, self.device)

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
    """Do as `trace` does, for activations of any size."""
    return trace_codes(source, series_stats, [code], threshold, tokens, workspace)[0]


@torch_defaults()
def trace_codes(
    source: Source,
    series_stats: Sequence[ActivationStats],
    codes: Sequence[Latents],
    threshold: float,
    tokens: Shaped[Tensor, " token"] | None,
    workspace: Workspace,
) -> list[Lineage]:
    """Trace several codes of one text. They share each pass over the activations if the memory budget allows.

    Copies of a feature are merged before the pass. Twins are found by it, and a code that has any takes a second.
    """
    tokens = None if tokens is None else tokens.cpu()
    footprint = Footprint.of_codes(source, [code.values for code in codes], len(series_stats), tokens, workspace)
    same_folds = all(code.folds.equal(codes[0].folds) for code in codes)
    if len(codes) > 1 and not (same_folds and footprint.traces_together(len(codes))):
        return [trace_source(source, series_stats, code, threshold, tokens, workspace) for code in codes]

    def measure(meters: list[StrengthMeter]) -> list[Traces]:
        return measure_traces(meters, series_stats, tokens, _FAINT * threshold, footprint.beside_cosines(len(meters)))

    meters, copies = zip(*(_without_copies(StrengthMeter(source, code, workspace)) for code in codes), strict=True)
    lineages = [
        Lineage(traces, meter.code, into, threshold, workspace.device)
        for meter, into, traces in zip(meters, copies, measure(list(meters)), strict=True)
    ]
    del meters  # a second pass needs the room
    again = {}
    for at, lineage in enumerate(lineages):
        twins, weights = find_twins(lineage.traces, lineage.code, threshold)
        lineages[at] = replace(lineage, merged_into=twins[lineage.merged_into])
        if (code := _merged(lineage.code, twins, weights)) is not lineage.code:
            again[at] = StrengthMeter(source, code, workspace)
    for (at, meter), traces in zip(again.items(), measure(list(again.values())) if again else (), strict=True):
        lineages[at] = replace(lineages[at], traces=traces, code=meter.code)
    return lineages


def _merged(code: Latents, into: Int[np.ndarray, " feature"], weights: Float[np.ndarray, " feature"]) -> Latents:
    values = merge_copies(code.values, into, weights)
    return code if values is code.values else Latents(values, code.folds)


def _without_copies(meter: StrengthMeter) -> tuple[StrengthMeter, Int[np.ndarray, " feature"]]:
    """Give a meter of the code with its copies merged, and the feature that each one went into."""
    into, weights = find_copies(meter.latent_moments, meter.code)
    code = _merged(meter.code, into, weights)
    return meter if code is meter.code else StrengthMeter(meter.source, code, meter.workspace), into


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
