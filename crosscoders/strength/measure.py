"""Measuring checkpoints with a fixed code and no prior, whether or not the code has seen them.

The fit and the forecasts measure a checkpoint through `StrengthMeter.measure`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.data.folds import EXCLUDED, HELD_OUT
from crosscoders.data.source import Source
from crosscoders.data.statistics import ActivationStats
from crosscoders.dictionary.latents import Latents
from crosscoders.runtime.workspace import Workspace
from crosscoders.strength.decoders import DecoderRegression, relative_change
from crosscoders.strength.fvu import fvu_by_component
from crosscoders.strength.jackknife import Strength, measure_strength
from crosscoders.strength.moments import LatentMoments, Moments, SpanWatcher


@dataclass(frozen=True)
class CheckpointMeasurement:
    """This is all that one pass over a checkpoint gives. Its sums are large, so only one is held at a time."""

    moments: Moments
    strength: Strength
    decoders: Float[Tensor, "feature width"]
    """They are unmasked, and in the scaled space."""
    variance: Float[Tensor, " component"]
    """This and `error` are sums of squares over the held-out tokens."""
    error: Float[Tensor, " component"]


@dataclass(frozen=True)
class Measurements:
    """This is what is kept of several checkpoints."""

    strength: Strength
    direction_change: Float[Tensor, "step component feature"]
    """This is the `relative_change` of the decoders since the step before, and 0 at the first."""
    fvu: Float[Tensor, "step component"]
    """It is measured on the held-out tokens."""


class StrengthMeter:
    """A meter measures any checkpoint of a source with one code, whose own sums it computes once, on first use."""

    def __init__(self, source: Source, code: Latents, workspace: Workspace) -> None:
        self.source = source
        self.code = code
        self.workspace = workspace

    @cached_property
    def latent_moments(self) -> LatentMoments:
        return LatentMoments(self.code.values, self.code.folds, self.source, self.workspace.device)

    @cached_property
    def regression(self) -> DecoderRegression:
        return DecoderRegression(self.latent_moments)

    def without_sinks(self, stats: ActivationStats) -> "StrengthMeter":
        """Return a meter that also leaves out the sinks of a checkpoint that was stored without a limit."""
        folds = self.code.folds.masked_fill(stats.sinks, EXCLUDED)
        if folds.equal(self.code.folds):
            return self
        return StrengthMeter(self.source, Latents(self.code.values, folds), self.workspace)

    def measure(self, checkpoint: int, stats: ActivationStats, *watchers: SpanWatcher) -> CheckpointMeasurement:
        """Read a checkpoint once. `watchers` are shown each span's limited activations, less the mean in `stats`."""
        regression = self.regression  # inverted first, while no checkpoint's sums take up memory
        moments = self.latent_moments.moments(checkpoint, stats, *watchers)
        strength, decoders = measure_strength(regression, moments)
        variance = moments.energy[HELD_OUT]
        error = regression.held_out_error(decoders, moments.cross[HELD_OUT], variance)
        return CheckpointMeasurement(moments, strength, decoders, variance.cpu(), error.cpu())

    def measure_series(self, series_stats: Mapping[int, ActivationStats]) -> Measurements:
        """Measure the checkpoints whose indices are the keys, in that order."""
        strengths, direction_changes, fvus = [], [], []
        before = None
        for checkpoint in self.workspace.progress(list(series_stats), "Measuring strengths"):
            measured = self.measure(checkpoint, series_stats[checkpoint])
            strengths.append(measured.strength)
            fvus.append(fvu_by_component(measured.error, measured.variance))
            direction_changes.append(relative_change(self.source.layout, before, measured.decoders))
            before = measured.decoders
            del measured  # or two checkpoints' sums would be held at once
        return Measurements(Strength.stack(strengths), torch.stack(direction_changes), torch.stack(fvus))
