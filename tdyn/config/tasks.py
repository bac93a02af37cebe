"""An entry of `tasks`, and its short forms."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    NonNegativeFloat,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from crosscoders import InputError
from tdyn.config.yaml_file import ConfigPath, Section, beside_config, describe_errors

Baseline = Literal["mean", "probe_mean", "zero", "counterfactual"]
FUNCTION = re.compile(r"(.+\.py):(\w+)")
_BUILT_IN = ("loss", "logit", "margin")


def function_name(given: Any) -> str:
    """A function that was passed in Python is written down by its name."""
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


class TaskConfig(Section):
    """A task is a metric on some text, whose change measures the effect of an ablation."""

    metric: str | Callable[..., Any] = "loss"
    """Give `loss`, `logit`, `margin`, `FILE.py:NAME`, or a function from (logits, ids) to each sequence's loss."""
    path: ConfigPath | None = None
    """For `margin` this holds minimal pairs. For the other metrics it holds text to use in place of the probe."""
    domain: str | None = None
    name: str | None = None
    to: Baseline = "mean"
    """An ablation sets its target to this. `mean` is over the task's own text."""
    floor: NonNegativeFloat | None = None
    """The least effect that matters is by default `intervene.floor`, and 0.02 nats a pair for `margin`."""
    as_written: bool = False
    """Join each answer to its prompt as it is, even where it continues a word or doubles a space."""

    @classmethod
    def _written_out(cls, given: Any) -> Any:
        """Expand `loss`, `loss:DOMAIN`, `PAIRS.jsonl`, `FILE.py:FUNCTION` or a function."""
        if isinstance(given, dict):
            return {"metric": "margin"} | given if "path" in given else given
        if callable(given) or (isinstance(given, str) and FUNCTION.fullmatch(given)):
            return {"metric": given}
        if not isinstance(given, str | Path):
            return given
        metric, colon, domain = str(given).partition(":")
        if metric in ("loss", "logit"):
            return {"metric": metric, "domain": domain.strip() if colon else None}
        if not Path(given).suffix:
            raise ValueError(f"there is no task {given!r}: write loss, loss:DOMAIN, PAIRS.jsonl or FILE.py:FUNCTION")
        return {"metric": "margin", "path": given}

    @field_validator("metric")
    @classmethod
    def _known_metric(cls, metric: Any, info: ValidationInfo) -> Any:
        if callable(metric) or metric in _BUILT_IN:
            return metric
        if not (match := FUNCTION.fullmatch(metric)):
            raise ValueError(f"{metric!r} is not {', '.join(_BUILT_IN)} or FILE.py:FUNCTION")
        return f"{beside_config(match[1], info)}:{match[2]}"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.metric == "margin" and (self.path is None or self.domain is not None):
            raise ValueError("`margin` takes a `path` of minimal pairs, and no `domain`")
        if self.to == "counterfactual" and self.metric != "margin":
            raise ValueError("only a file of clean and corrupt prompts has counterfactuals")
        if self.as_written and self.metric != "margin":
            raise ValueError("`as_written` belongs to a file of prompts and answers")
        return self

    @field_serializer("metric")
    def _metric_name(self, metric: Any) -> str:
        return function_name(metric)

    @property
    def label(self) -> str:
        metric = None if self.metric == "margin" else function_name(self.metric).rpartition(":")[2]
        return self.name or ":".join(filter(None, [metric, self.path.stem if self.path else None, self.domain]))


def parse_task(given: Any, to: Baseline | None) -> TaskConfig:
    """Read a task in any form that `tasks` takes. `to`, if it is given, replaces the task's baseline."""
    try:
        task = TaskConfig.model_validate(given)
        return TaskConfig.model_validate(vars(task) | {"to": to or task.to})
    except ValidationError as error:
        raise InputError(f"the task {given!r}: {describe_errors(error)}") from error
