"""The time that some work will take: its arithmetic at this device's speed, and what the host adds.

The constants come from profiles on one CPU core. A pass over an array counts as the operations of a dense product that
take as long, so it scales with the device as products do.
"""

import math
import time
from functools import cache

import torch

from crosscoders import InputError
from crosscoders.footprint import SAMPLE_PER_RANK, WIDEST_BLOCK
from tdyn.forecast.history import window
from tdyn.forecast.look_ahead import STEADY_LOOK_AHEADS
from tdyn.forecast.onsets.roles import ROLE_MEMORY
from tdyn.model.activations import ModelActivations
from tdyn.stages.context import StageContext
from tdyn.stages.cost.work import Work
from tdyn.stages.cutoff.look_ahead import look_ahead_size

_SPARSE_SLOWDOWN = 5
"""A sparse product's arithmetic takes about this many times as long as a dense one's."""
_NARROW_MODEL = 160
"""In a model of this width, norms, softmax and copies take as long as the products. Their share falls as 1 / width."""
_PER_EXTRACTED, _PER_READ, _PER_ROLE, _PER_SCORE, _PER_LOGIT = 700, 270, 1500, 200, 250
"""These operations are counted for each number that is rounded and stored, read back, regressed on views, ranked in a
batch of the code's training, or put through a softmax."""
_ROLE_TOKENS = 49_152
"""Roles and readouts take about this many tokens of a checkpoint."""
_PASSES_PER_TASK, _PASSES_FOR_LINKS = 60, 20
"""A task's screen and ablations cost this many forward passes over its text, at one checkpoint. So do its links."""
_WHOLE_HEAD_SHARE = 0.4
"""A CPU takes a large LM head whole in this share of those passes, mostly the screen's, and shortlists the others."""
_PASSES_PER_STEP = 3
"""A step of a look-ahead, or of sampling weights, costs this many forward passes."""

_OPENING, _STEP, _PRIOR = 0.15, 0.0015, 3.0
"""The host takes these seconds to open a checkpoint, to run a step of the code's training, and to learn a prior."""
_PER_LABELLED_ENTRY, _PER_EDGE = 1.3e-6, 5e-6
"""It takes these to label an entry of a code, and to judge an edge at a checkpoint."""


class Timing:
    """`cached` is the number of checkpoints whose activations need not be made again."""

    def __init__(self, context: StageContext, work: Work, cached: int) -> None:
        self._context = context
        self._source = source = context.source
        self._config, self._settings = context.config, context.settings
        self._work = work
        self._processes = context.group.size
        self._count = work.wanted.count(source.steps)
        self._models = source.models if isinstance(source, ModelActivations) else None
        self._tokens, self._width = len(source.table), source.layout.width
        self._edges = len(source.layout.names) * self._settings.features
        self._dense = _seconds_per_operation(source.workspace.device, torch.float32)
        self._fast = _seconds_per_operation(source.workspace.device, source.workspace.fast_type)
        # Whether a faster type agrees is known only once a checkpoint is run, so this is between the two.
        rate = self._dense if self._config.precision == "fp32" else math.sqrt(self._dense * self._fast)
        self._forward = _OPENING + self._tokens * self._per_token(rate)
        rerun = self._forward * (1 - cached / self._count)
        self._reading = rerun + self._dense * _PER_READ * self._tokens * self._width

    def by_stage(self) -> dict[str, float]:
        """Give the seconds of each stage that has work to do."""
        work = self._work
        seconds = {
            "extract": self._shared(work.extracted) * self._extraction(),
            "fit": self._fit(),
            "lineage": self._lineage(),
            "intervene": self._interventions(),
            "forecast": self._forecast(),
            "backtest": sum(map(self._cutoff, work.cutoffs)) / min(self._processes, len(work.cutoffs) or 1),
        }
        return {stage: total for stage, total in seconds.items() if total}

    def _shared(self, checkpoints: int) -> int:
        return math.ceil(checkpoints / self._processes)

    def _per_token(self, rate: float) -> float:
        """This is a forward pass without the LM head, whose products take `rate` seconds an operation."""
        if not self._models:
            return 0
        others = self._dense * _NARROW_MODEL / self._models.d_model
        return 2 * self._models.operations(self._source.context) * (rate + others)

    def _per_scored_token(self, head_share: float = 1) -> float:
        head = self._models.vocabulary * (2 * self._models.d_model + _PER_LOGIT) if self._models else 0
        return self._per_token(self._dense) + self._dense * head * head_share

    def _extraction(self) -> float:
        return self._forward + self._dense * _PER_EXTRACTED * self._tokens * self._width

    def _sparse(self, rows: int, width: int) -> float:
        """This is one product of so many tokens' code with a dense matrix."""
        return self._dense * _SPARSE_SLOWDOWN * 2 * rows * self._settings.active * width

    def _code(self, count: int) -> float:
        """Learn a code from this many checkpoints: the heads' importance, the sketch, the training and the encoding."""
        settings, tokens = self._settings, self._tokens
        features, rank, batch = settings.features, settings.rank, settings.batch
        sampled = min(SAMPLE_PER_RANK * rank, tokens)
        anchor = 1.5 * self._reading + self._fast * 2 * self._width * rank * (tokens + 10 * sampled)
        locality = 2 * self._edges * rank**2 / 25
        step = self._fast * (2 * batch * features * rank + locality) + self._dense * _PER_SCORE * batch * features
        step += 5 * self._sparse(batch, rank)
        encoding = self._fast * 2 * tokens * features * rank + 32 * self._sparse(tokens, rank)
        importance = tokens * self._per_scored_token() / 2
        return importance + min(settings.anchors, count) * anchor + settings.steps * (_STEP + step) + encoding

    def _measuring(self, checkpoints: int) -> float:
        """Invert a code's Gram matrices, and solve its decoders at some checkpoints, apart from reading those."""
        features = self._settings.features
        each = self._sparse(self._tokens, self._width) + self._dense * 24 * features**2 * self._width
        return 2 * self._sparse(self._tokens, features) + self._dense * 40 * features**3 + checkpoints * each

    def _labelling(self) -> float:
        return _PER_LABELLED_ENTRY * self._tokens * self._settings.active

    def _roles(self) -> float:
        tokens = min(_ROLE_TOKENS, self._tokens)
        return self._dense * _PER_ROLE * tokens * self._width + self._reading * tokens / self._tokens

    def _fit(self) -> float:
        work, solved = self._work, self._shared(self._work.solved)
        seconds = work.code * self._code(self._count) + work.labels * (self._forward + self._labelling())
        if solved:
            seconds += solved * self._reading + self._measuring(solved) + _PRIOR + _PER_EDGE * work.solved * self._edges
        promoted = self._settings.features * self._per_scored_token()
        return seconds + self._shared(work.described) * (_OPENING + self._roles() + promoted)

    def _lineage(self) -> float:
        codes, count = self._work.traced_codes, self._count
        seconds = self._work.mechanisms * self._labelling()
        if not codes:
            return seconds
        readability = self._fast * 1.2 * self._tokens * self._width * min(self._width, WIDEST_BLOCK)
        each = 1.5 * self._measuring(count) + _PER_EDGE * count * self._edges
        return seconds + (codes - 1) * self._code(count) + count * (self._reading + readability) + codes * each

    def _interventions(self) -> float:
        work, sampler = self._work, self._config.learning_coefficients
        ablated, linked, sampled = map(self._shared, (work.ablated, work.linked, work.sampled))
        readout = self._dense * _ROLE_TOKENS * self._width * (self._width + 4 * self._settings.features)
        passes = len(work.wanted.tasks) * (ablated * _PASSES_PER_TASK + linked * _PASSES_FOR_LINKS)
        draws = sampled * len(work.wanted.sampled) * len(sampler.heads) * sampler.chains
        draws *= sampler.draws + sampler.burn_in
        sampling = draws * _PASSES_PER_STEP * sampler.batch * self._source.context * self._per_scored_token()
        head_share = _WHOLE_HEAD_SHARE if self._source.workspace.device.type == "cpu" else 1
        ablating = passes * self._config.intervene.tokens * self._per_scored_token(head_share)
        return max(ablated, linked, sampled) * (_OPENING + readout) + ablating + sampling

    def _history(self, count: int, horizon: int) -> float:
        """Learn a code from this many checkpoints, and measure those that a forecast takes."""
        recent = min(window(horizon), count)
        return (
            self._code(count)
            + recent * self._reading
            + self._measuring(recent)
            + min(ROLE_MEMORY, count) * self._roles()
        )

    def _looking_ahead(self, count: int, plans: int) -> float:
        """Each look-ahead trains, and measures half of the probe before and after."""
        try:
            size = look_ahead_size(self._context, count)
        except InputError:
            return 0
        training = _PASSES_PER_STEP * size.steps * size.rows * self._source.context * self._per_scored_token()
        each = training + (self._forward + self._reading) / 2 + self._measuring(1)
        return (min(STEADY_LOOK_AHEADS, count - 1) + plans) * each

    def _forecasting(self) -> float:
        """Fit the forecasters to one history."""
        return _PRIOR + _PER_EDGE * min(window(1), self._count) * self._edges

    def _forecast(self) -> float:
        work, request = self._work, self._work.wanted.request
        seconds = work.outcomes * (self._reading + self._measuring(1))
        if request and work.forecast:
            seconds += self._forecasting() + self._looking_ahead(request.count, len(request.plans))
        if request and work.forecast_code:
            seconds += self._history(request.count, max(request.horizons.values()))
        return seconds

    def _cutoff(self, index: int) -> float:
        """The controls fit forecasters to half of the documents, and to a random walk."""
        horizons = {1, *(ahead for ahead in self._config.backtest.horizons if index + ahead < self._count)}
        outcomes = len(horizons) * self._reading + self._measuring(len(horizons))
        forecasts = (len(horizons) + 2) * self._forecasting() + self._looking_ahead(index + 1, plans=0)
        return self._history(index + 1, max(horizons)) + forecasts + outcomes


@cache
def _seconds_per_operation(device: torch.device, dtype: torch.dtype) -> float:
    rows = 2**14 if device.type == "cuda" else 512
    left, right = (torch.ones(height, 1024, dtype=dtype, device=device) for height in (rows, 1024))

    def once() -> float:
        started = time.perf_counter()
        float((left @ right)[0, 0])
        return time.perf_counter() - started

    return min(once() for _ in range(3)) / (2 * rows * right.numel())
