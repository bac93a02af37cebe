"""What a forecast is asked: its cutoff, the steps to come, and the plans to compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.config.schema import ForecastConfig, PlanConfig
from tdyn.inputs.exposure.sources import Schedule, read_given_exposure
from tdyn.inputs.exposure.table import Exposure
from tdyn.progress import logger


@dataclass(frozen=True)
class ForecastRequest:
    count: int
    """How many checkpoints may be read."""
    horizons: dict[int, int]
    """How many checkpoints ahead each step to forecast lies."""
    exposure: Exposure
    plans: dict[str, Exposure]


def make_request(
    steps: list[int],
    wanted: ForecastConfig,
    schedule: Schedule,
    domains: Sequence[str],
    asked_before: Sequence[int] = (),
    history: Sequence[int] = (),
) -> ForecastRequest:
    """`domains` are the probe's. Steps that were asked before and have since been passed are dropped.

    `history` has the steps that the forecaster will see, where those are not the series' own.
    """
    if wanted.steps and wanted.until is None:
        still_open = [step for step in wanted.steps if step > steps[-1] or step not in asked_before]
        wanted = wanted.model_copy(update={"steps": still_open})
    count, horizons = choose_targets(steps, wanted, history)
    cutoff = steps[count - 1]
    exposure, plans = schedule.as_of(count), {}
    for name, plan in wanted.plans.items():
        try:
            plans[name] = exposure.changed(cutoff, _change(plan, cutoff, max(horizons)), domains)
        except InputError as error:
            raise InputError(f"forecast.plans.{name}: {error}") from error
    return ForecastRequest(count, horizons, exposure, plans)


def _read_plan(path: Path, cutoff: int, target: int) -> Exposure:
    plan = read_given_exposure(path, cutoff)
    if plan.reach <= cutoff:
        raise InputError(
            f"{path} ends at step {plan.reach}, so it says nothing of the training after the cutoff {cutoff}. Its "
            f"steps count from the start of training, and a row describes those up to its own: go on to {target}"
        )
    if plan.reach < target:
        logger.warning("The plan %s ends at step %d, and is taken to go on so until %d.", path, plan.reach, target)
    return plan


def _change(plan: PlanConfig, cutoff: int, target: int) -> Exposure:
    if plan.path:
        return _read_plan(plan.path, cutoff, target)
    mix = plan.mix or {}
    row = {"step": 1.0} | {domain.lower(): weight / sum(mix.values()) for domain, weight in mix.items()}
    return Exposure(pd.DataFrame([row if plan.learning_rate is None else row | {"learning_rate": plan.learning_rate}]))


def choose_targets(steps: list[int], wanted: ForecastConfig, history: Sequence[int] = ()) -> tuple[int, dict[int, int]]:
    """Count the checkpoints that the forecast may read, and give the horizon of each step to forecast."""
    past = [step for step in steps if wanted.until is None or step <= wanted.until]
    if not past:
        raise InputError(f"forecast.until is {wanted.until}, before the first checkpoint ({steps[0]})")
    seen = list(history or past)
    spacing = seen if len(seen) > 1 else [0, *seen]
    if not past[-1] and not wanted.steps:
        raise InputError("the only checkpoint up to the cutoff is at step 0: give the steps to come in forecast.steps")
    horizons = {}
    for target in sorted(set(wanted.steps or [2 * spacing[-1] - spacing[-2]])):
        if target <= past[-1]:
            raise InputError(f"forecast.steps has {target}, not after the cutoff {past[-1]}: set forecast.until")
        horizons[target] = _horizon(spacing, target) if past[-1] else 1
    return len(past), horizons


def _horizon(past: list[int], target: int) -> int:
    """Count the checkpoints from the cutoff to the target, were they to go on evenly or geometrically spaced."""
    gaps = np.diff(past[-4:])
    if len(gaps) == 3 and (gaps[1:] > 1.1 * gaps[:-1]).all():
        return max(round(math.log(target / past[-1], past[-1] / past[-2])), 1)
    return max(round((target - past[-1]) / gaps[-1]), 1)
