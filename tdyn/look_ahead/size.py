"""How much training a look-ahead may do. It is counted in operations, so that every machine does the same."""

from dataclasses import dataclass

from crosscoders import InputError
from crosscoders.runtime import GB

_BATCH_TOKENS = 1024
"""Many small steps foresee more than few large ones. Below this, a step is mostly overhead."""
_LEAST_STEPS, _MOST_STEPS = 8, 256
"""Fewer steps would show only Adam's start. Past the most, the batches grow instead."""
_TRAINING_COST = 3
"""A training step costs as much as this many forward passes, each with the LM head."""
BYTES_PER_PARAMETER = 20
"""The weights, their gradient, Adam's two moments and the running average are all in fp32."""
_RATE_GAIN = 1.5
"""Adam's noise stays the same if the rate follows the root of the batch size. Averaging allows this much more."""
_USUAL_RATE_SHARE = 0.3
"""This share of the real rate is taken where the real batch's size is not known."""


@dataclass(frozen=True)
class ModelCost:
    parameters: int
    body_operations: int
    """These are the multiplications for each token, without the LM head."""
    head_operations: int


@dataclass(frozen=True)
class LookAheadSize:
    steps: int
    rows: int
    """A batch has this many sequences."""
    batch_ratio: float
    """The real batches are this many times as large."""
    coverage: float
    """It sees this share of the tokens of a real interval between checkpoints."""

    @property
    def rate_share(self) -> float:
        return min(_RATE_GAIN / self.batch_ratio**0.5, 1)

    @classmethod
    def within(
        cls,
        passes: float,
        probe_tokens: int,
        context: int,
        model: ModelCost,
        memory: int,
        real_steps: int,
        real_batch: float | None,
    ) -> "LookAheadSize":
        """Spend as much as so many forward `passes` of the probe, and no more tokens than the `real_steps` had.

        It raises InputError, with the reason, if that or the memory is too little.
        """
        if (needed := BYTES_PER_PARAMETER * model.parameters) > memory:
            raise InputError(f"training needs {needed / GB:.3g} GB, and budget.memory is {memory / GB:.3g}")
        per_token = _TRAINING_COST * (model.body_operations + model.head_operations)
        tokens = passes * probe_tokens * model.body_operations / per_token
        rows = max(int(min(max(_BATCH_TOKENS, tokens / _MOST_STEPS), real_batch or float("inf")) // context), 1)
        # A small budget is better spent on smaller batches than on too few steps.
        rows = max(min(rows, int(tokens / context / (4 * _LEAST_STEPS))), 1)
        steps = int(tokens / (rows * context))
        if steps < _LEAST_STEPS:
            enough = passes * _LEAST_STEPS * context / tokens
            raise InputError(f"look_ahead.passes pays for under {_LEAST_STEPS} steps, which need {enough:.2g}")
        ratio = max(real_batch / (rows * context), 1) if real_batch else (_RATE_GAIN / _USUAL_RATE_SHARE) ** 2
        steps = max(min(steps, int(real_steps * ratio)), 1)
        return cls(steps, rows, ratio, steps / (real_steps * ratio))
