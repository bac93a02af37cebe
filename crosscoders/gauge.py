"""Measuring checkpoints with a fixed code and no prior, whether or not the code has seen them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from crosscoders.decoders import Regression, relative_change
from crosscoders.fitting import Code
from crosscoders.folds import EXCLUDED, HELD_OUT
from crosscoders.moments import FoldedCode
from crosscoders.source import Source
from crosscoders.strength import Strength, measure_strength
from crosscoders.survey import Survey, reciprocal
from crosscoders.workspace import Workspace


@dataclass(frozen=True)
class Readings:
    strength: Strength
    turn: Tensor
    """[step, component, feature]: see `relative_change`. It is 0 at the first step."""
    fvu: Tensor
    """[step, component], held out."""


class Gauge:
    def __init__(self, source: Source, code: Code, workspace: Workspace) -> None:
        self.code, self._source, self._workspace = code, source, workspace

    @cached_property
    def _regression(self) -> Regression:
        return Regression(FoldedCode(self.code.values, self.code.folds, self._source, self._workspace.device))

    def without_sinks(self, survey: Survey) -> "Gauge":
        """For a checkpoint that the code has not seen, which may have attention sinks of its own."""
        folds = self.code.folds.masked_fill(survey.sinks, EXCLUDED)
        if folds.equal(self.code.folds):
            return self
        return Gauge(self._source, Code(self.code.values, folds), self._workspace)

    def read(self, surveys: Mapping[int, Survey]) -> Readings:
        regression, strengths, turns, fvus, before = self._regression, [], [], [], None
        for checkpoint in self._workspace.progress(list(surveys), "Measuring strengths"):
            moments = regression.code.moments(checkpoint, surveys[checkpoint])
            (strength, decoders), variance = measure_strength(regression, moments), moments.energy[HELD_OUT]
            strengths.append(strength)
            error = regression.held_out_error(decoders, moments.cross[HELD_OUT], variance)
            fvus.append(error.cpu() * reciprocal(variance.cpu()))
            turns.append(relative_change(regression.layout, before, decoders))
            before = decoders
            del moments  # or two checkpoints' sums would be held at once
        return Readings(Strength.stack(strengths), torch.stack(turns), torch.stack(fvus))
