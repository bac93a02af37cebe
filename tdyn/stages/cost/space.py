"""The memory and the disk that some work will take. The terms are those of the table in docs/performance.md."""

import math

from crosscoders.footprint import Footprint
from crosscoders.runtime import GB
from tdyn.look_ahead.size import BYTES_PER_PARAMETER
from tdyn.model.activations import ModelActivations
from tdyn.model.series import ModelSeries
from tdyn.stages.context import StageContext
from tdyn.stages.cost.work import Work

_LIBRARIES = 0.7 * GB
"""This allows for torch, transformers and the rest, once they are imported."""
_USUAL_DENSITY = 0.4
"""The reference runs have 0.36 and 0.38."""
_BYTES_PER_EFFECT, _BYTES_PER_PREDICTION = 15, 60
"""Parquet takes this much for an edge of one task at one checkpoint, and for an edge at one cutoff and horizon."""
_GRAPH_BYTES = 40
"""A double backward pass holds about this much of a token for each row of the layers' weights."""
_BATCH_ARRAYS = 16
"""A forward pass holds this many arrays the size of the stream at once, most of them in an MLP."""


class Space:
    """All its figures are in bytes."""

    def __init__(self, context: StageContext, work: Work) -> None:
        source, settings = context.source, context.settings
        self._context = context
        self._work = work
        self._count = work.wanted.count(source.steps)
        self._footprint = Footprint.of(source, settings, self._count, source.workspace, source.token_ids)
        self._models = source.models if isinstance(source, ModelActivations) else None
        self._tokens, self._width = len(source.table), source.layout.width
        self._edges = len(source.layout.names) * settings.features
        self._code = 8 * self._tokens * settings.active
        self._learns = work.code or work.traced_codes > 1 or work.forecast_code or bool(work.cutoffs)

    @property
    def on_device(self) -> float:
        """This is the model, and the peak of the working arrays."""
        footprint, work = self._footprint, self._work
        forecasts = work.forecast or bool(work.cutoffs)
        measures = work.solved or work.outcomes or forecasts
        working: float = max(
            footprint.reading,
            footprint.learning * self._learns,
            footprint.measuring * bool(measures),
            footprint.tracing(work.traced_codes) if work.traced_codes else 0,
        )
        if not self._models:
            return working
        training = BYTES_PER_PARAMETER * self._models.parameters
        if forecasts and self._context.config.look_ahead.passes and training <= footprint.workspace.budget:
            working = max(working, footprint.measuring + training)
        if work.ablated or work.linked or work.sampled:
            working = max(working, self._interventions(self._models))
        return working + 4 * (self._models.parameters + _BATCH_ARRAYS * footprint.span * self._models.d_model)

    def _interventions(self, models: ModelSeries) -> float:
        """This is a few arrays of decoders, with the readout's regression or a backward pass, which fits the budget."""
        footprint, source = self._footprint, self._context.source
        gram = 8 * self._width**2
        per_token = _GRAPH_BYTES * models.operations(source.context) / models.d_model + 16 * models.vocabulary
        backward = min(self._context.config.intervene.tokens * per_token, footprint.workspace.budget / 2)
        regression = footprint.reading + gram * footprint.workspace.has_room(gram)
        return 6 * 4 * footprint.features * self._width + max(backward, regression)

    @property
    def on_host(self) -> float:
        """This is beside `on_device`: codes with their copies by feature, arrays by edge, and the sums that wait."""
        footprint, work = self._footprint, self._work
        waiting = footprint.waiting_for_mask * footprint.workspace.has_room(footprint.waiting_for_mask)
        by_edge = 40 * self._count * self._edges
        fitting = (4 * self._code + by_edge + waiting) * bool(work.solved or self._learns)
        tracing = work.traced_codes * (4 * self._code + by_edge + 4 * footprint.features**2)
        return _LIBRARIES + max(fitting, tracing)

    @property
    def results(self) -> float:
        work, footprint, config = self._work, self._footprint, self._context.config
        bases = 4 * self._width * self._models.d_model if self._models else 0
        encoder = footprint.rank * (4 * footprint.anchors * self._width + 8 * footprint.features)
        predictions = _BYTES_PER_PREDICTION * self._edges
        return (
            work.extracted * (bases + self._tokens)
            + work.code * (self._code + encoder)
            + work.solved * (self._decoders + bases + 16 * self._edges)
            + work.labels * self._tokens * footprint.components  # where each head attends
            + (work.traced_codes > 1) * (self._code + 8 * self._count * self._edges)
            + work.ablated * len(work.wanted.tasks) * _BYTES_PER_EFFECT * self._edges
            + work.forecast * (self._code + predictions)
            + (work.outcomes + len(work.cutoffs) * (len(config.backtest.horizons) + 2)) * predictions
        )

    @property
    def _decoders(self) -> float:
        return 4 * (1 + _USUAL_DENSITY) * self._footprint.features * self._width

    @property
    def temporary(self) -> float:
        """This is the most on disk at once beyond the results. Waiting sums are freed as decoders are saved."""
        footprint, work = self._footprint, self._work
        waiting = footprint.waiting_for_mask * (not footprint.workspace.has_room(footprint.waiting_for_mask))
        return max(
            footprint.spilled_in_learning * self._learns,
            (waiting - (work.solved - 1) * self._decoders) * bool(work.solved),
            footprint.spilled_in_tracing(work.traced_codes) if work.traced_codes else 0,
        )

    @property
    def cached_checkpoints(self) -> int:
        affordable = int(self._context.config.budget.disk * GB // (2 * self._tokens * self._width))
        return min(self._count, affordable) if self._models else 0

    @property
    def cache(self) -> float:
        return min(self.cached_checkpoints, self._work.extracted) * 2 * self._tokens * self._width

    @property
    def downloads(self) -> float:
        checkpoints = self._context.source.checkpoints[: self._count]
        size = sum(checkpoint.size for checkpoint in checkpoints if checkpoint.on_hub) * bool(self._work.extracted)
        return min(size, (self._context.config.budget.downloads or math.inf) * GB)
