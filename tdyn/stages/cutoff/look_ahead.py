"""Look-aheads from a cutoff and the checkpoints just before it, measured with the cutoff's code.

They are measured on the documents of the first half of the folds, and train on none of those.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from crosscoders import InputError
from crosscoders.data import EXCLUDED, FOLDS, ActivationStats, assign_folds
from crosscoders.dictionary import Latents
from crosscoders.strength import StrengthMeter
from tdyn.forecast.history import level_of
from tdyn.forecast.look_ahead import STEADY_LOOK_AHEADS, LookAhead
from tdyn.forecast.volatility import CONSTANTS
from tdyn.look_ahead.held_weights import HeldWeights
from tdyn.look_ahead.optimizer_state import optimizer_file, read_adam_state
from tdyn.look_ahead.size import LookAheadSize, ModelCost
from tdyn.look_ahead.text import TrainingText, interleave
from tdyn.look_ahead.training import SavedOptimizer, rate_from_movement, train_ahead
from tdyn.model.activations import ModelActivations
from tdyn.model.hooked import HookedCheckpoint
from tdyn.progress import logger
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.request import TrainingPlan

_MOST_TIMES_ESTIMATE = 3
"""The exposure's rate may be that of an adapter, of another optimiser, or a mere multiplier. So it is held to this
many times what the weights' own movement shows."""


def look_ahead_size(context: StageContext, count: int, before: int | None = None) -> LookAheadSize:
    """Size the look-aheads of the cutoff after `count` checkpoints. InputError says why there can be none.

    `before` is the step before the cutoff, by default the series' own.
    """
    source, passes = context.source, context.config.look_ahead.passes
    if not isinstance(source, ModelActivations):
        raise InputError("there are no weights")
    if not passes:
        raise InputError("look_ahead.passes is 0")
    if len(np.unique(source.table["document"][_is_measured(source.folds).numpy()])) <= FOLDS:
        raise InputError("the probe has too few documents to measure on some and train on others")
    cutoff, exposure, models = source.steps[count - 1], context.schedule.as_of(count), source.models
    before = [0, *source.steps][count - 1] if before is None else before
    if not cutoff or ("learning_rate" not in exposure.table and count < 2):
        raise InputError("the learning rate is not known")
    cost = ModelCost(models.parameters, models.operations(source.context), models.vocabulary * models.d_model)
    batch = exposure.tokens_per_step(before, cutoff)
    return LookAheadSize.within(
        passes, len(source.table), source.context, cost, source.workspace.budget, cutoff - before, batch
    )


def _is_measured(folds: Tensor) -> Bool[Tensor, " token"]:
    return (folds != EXCLUDED) & (folds < FOLDS // 2)


class _MeasuredHalf:
    """The spans of the probe that hold the measured documents. While there is a `trained` model, that is read."""

    def __init__(self, source: ModelActivations) -> None:
        self._source = source
        self.layout = source.layout
        last = int(_is_measured(source.folds).nonzero().max())
        self.spans = [span for span in source.spans if span.start <= last]
        self.trained: HookedCheckpoint | None = None

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Float[Tensor, "token width"]]:
        ids, context, trained = self._source.ids, self._source.context, self.trained
        if trained is None:
            return self._source.read(checkpoint, spans)
        return (trained.read(ids[span.start // context : span.stop // context]) for span in spans)


class LookAheads:
    """`steps` are those of the cutoff's history, and `series_stats` those of the series' checkpoints up to it."""

    def __init__(
        self, context: StageContext, steps: Sequence[int], series_stats: Sequence[ActivationStats], code: Latents
    ) -> None:
        self.size = look_ahead_size(context, len(series_stats), [0, *steps][-2])
        assert isinstance(context.source, ModelActivations)
        self._context = context
        self._source = context.source
        self._stats = series_stats
        self._code = code
        self._exposure = context.schedule.as_of(len(series_stats))
        self._before = dict(zip(steps, [0, *steps], strict=False))
        self._origins: list[int] = []
        for step in reversed(steps[-STEADY_LOOK_AHEADS:]):
            if not step or step not in self._source.steps:
                break
            self._origins.insert(0, self._source.steps.index(step))
        self._start_levels: dict[int, Float[np.ndarray, "component feature"]] = {}
        self._planned: dict[Any, Float[np.ndarray, "component feature"]] = {}
        self._resumed = False

    @property
    def about(self) -> dict[str, Any] | None:
        """Say what the look-aheads from the cutoff did, if any was made."""
        size, text = self.size, "look_ahead.text" if self._context.config.look_ahead.text else "probe"
        tokens = size.steps * size.rows * self._source.context
        made = {"steps": size.steps, "tokens": tokens, "coverage": size.coverage, "text": text}
        return made | {"optimizer_state": self._resumed} if self._start_levels else None

    def of(self, plan: TrainingPlan, step: int) -> LookAhead:
        """Give the look-aheads for a plan up to a step. The cutoff is trained anew only if the plan changes course."""
        steady, cutoff = self._steady, self._origins[-1]
        mix, usual = plan.exposure.mix_between(self._source.steps[cutoff], step), self._mix_before(cutoff)
        moved = sum(abs(mix.get(name, 0) - usual.get(name, 0)) for name in sorted(mix | usual)) / 2
        planned = None
        same_text = moved < CONSTANTS.least_mix_change and not plan.added
        if plan.intervenes or not same_text:
            mix = usual if same_text else {name: round(share, 3) for name, share in mix.items()}
            if (key := (tuple(mix.items()), plan.frozen, plan.ablated, plan.added)) not in self._planned:
                self._planned[key] = self._change(cutoff, mix, plan)
            planned = self._planned[key]
        ablated = np.isin(self._source.layout.names, plan.ablated)
        return LookAhead(steady, planned, self.size.coverage, ablated, plan.intervenes, same_text and not plan.ablated)

    @cached_property
    def _steady(self) -> Float[np.ndarray, "origin component feature"]:
        as_before, origins = (
            TrainingPlan(self._exposure),
            self._source.workspace.progress(self._origins, "Looking ahead"),
        )
        return np.stack([self._change(index, self._mix_before(index), as_before) for index in origins])

    def _mix_before(self, index: int) -> dict[str, float]:
        step = self._source.steps[index]
        return self._exposure.mix_between(self._before[step], step)

    def _rate(self, index: int) -> float:
        """Give the real training's mean learning rate up to a checkpoint, since the one before."""
        step = self._source.steps[index]
        if "learning_rate" not in self._exposure.table:
            return self._estimated_rate
        given = float(np.diff(self._exposure.clock([self._before[step], step]))[0]) / (step - self._before[step])
        return min(given, _MOST_TIMES_ESTIMATE * self._estimated_rate)

    @cached_property
    def _estimated_rate(self) -> float:
        source, cutoff = self._source, self._origins[-1]
        if not cutoff:
            return np.inf
        with source.hooked(cutoff - 1) as before, source.hooked(cutoff) as after:
            return rate_from_movement(before.model, after.model, source.steps[cutoff] - source.steps[cutoff - 1])

    def _text_of(self, documents: Sequence[Any]) -> TrainingText:
        source, count = self._source, self.size.steps * self.size.rows
        return TrainingText(documents, source.tokenizer, source.context, count, self._context.config.seed)

    @cached_property
    def _text(self) -> TrainingText:
        source = self._source
        measured = {
            source.documents[index].content
            for index in source.table["document"][_is_measured(source.folds).numpy()].unique()
        }
        spare = [document for document in self._context.training_documents if document.content not in measured]
        if not spare:
            raise InputError("look_ahead.text has only documents that the probe measures: give other text")
        return self._text_of(spare)

    def _change(
        self, index: int, mix: Mapping[str, float], plan: TrainingPlan
    ) -> Float[np.ndarray, "component feature"]:
        """Train a copy of a checkpoint on a mix, with the plan's interventions, and give each change of level."""
        source, size, rate = self._source, self.size, self._rate(index)
        ids = self._text.draw(mix)
        if added := plan.added:
            parts = (ids, 1 - added.share), (self._text_of(added.documents).draw({}), added.share)
            ids = interleave([part for part in parts if part[1]], len(ids))
        source.check_ids(ids)
        with source.hooked(index) as hooked:
            model, held = deepcopy(hooked.model), HeldWeights(hooked, plan.frozen, plan.ablated)
        saved = self._saved_optimizer(index, model, rate)
        self._resumed = saved is not None
        train_ahead(model, ids.unflatten(0, (size.steps, size.rows)), rate * size.rate_share, held, saved)
        if index not in self._start_levels:
            self._start_levels[index] = self._levels(index, None)
        change = self._levels(index, HookedCheckpoint(model, source.models.components)) - self._start_levels[index]
        if not np.isfinite(change).all():
            raise InputError(
                f"the look-ahead from step {source.steps[index]} diverged at a learning rate of {rate:.2g}: correct "
                "the exposure, or set `look_ahead.passes: 0`"
            )
        return change

    def _saved_optimizer(self, index: int, model: Any, rate: float) -> SavedOptimizer | None:
        if not (path := optimizer_file(self._source.checkpoints[index])):
            return None
        try:
            return SavedOptimizer(read_adam_state(path, model), rate, self.size.batch_ratio)
        except ValueError as error:
            logger.warning("The look-ahead starts a fresh Adam, and does not use %s: %s.", path, error)
            return None

    @cached_property
    def _half(self) -> tuple[_MeasuredHalf, StrengthMeter]:
        half = _MeasuredHalf(self._source)
        tokens = half.spans[-1].stop
        measured, folds = _is_measured(self._code.folds[:tokens]), torch.full((tokens,), EXCLUDED)
        documents = torch.tensor(self._source.table["document"].to_numpy()[:tokens])[measured]
        folds[measured] = assign_folds(documents, self._context.config.seed)
        return half, StrengthMeter(half, Latents(self._code.values[:tokens], folds), self._source.workspace)

    def _levels(self, index: int, trained: HookedCheckpoint | None) -> Float[np.ndarray, "component feature"]:
        half, meter = self._half
        half.trained = trained
        strength = meter.measure(index, self._stats[index]).strength.value.numpy()
        half.trained = None
        return level_of(strength / self._context.settings.threshold)
