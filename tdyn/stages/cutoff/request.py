"""What a forecast is asked: its cutoff, the steps to come, and the plans to compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.config.schema import ForecastConfig, PlanConfig
from tdyn.inputs.exposure.csv_file import read_exposure
from tdyn.inputs.exposure.sources import Schedule
from tdyn.inputs.exposure.table import Exposure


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
) -> ForecastRequest:
    """`domains` are the probe's. Steps that were asked before and have since been passed are dropped."""
    if wanted.steps and wanted.until is None:
        still_open = [step for step in wanted.steps if step > steps[-1] or step not in asked_before]
        wanted = wanted.model_copy(update={"steps": still_open})
    count, horizons = choose_targets(steps, wanted)
    exposure, plans = schedule.as_of(count), {}
    for name, plan in wanted.plans.items():
        try:
            plans[name] = exposure.changed(steps[count - 1], _change(plan), domains)
        except InputError as error:
            raise InputError(f"forecast.plans.{name}: {error}") from error
    return ForecastRequest(count, horizons, exposure, plans)


def _change(plan: PlanConfig) -> Exposure:
    if plan.path:
        return read_exposure(plan.path)
    mix = plan.mix or {}
    row = {"step": 1.0} | {domain.lower(): weight / sum(mix.values()) for domain, weight in mix.items()}
    return Exposure(pd.DataFrame([row if plan.learning_rate is None else row | {"learning_rate": plan.learning_rate}]))


def choose_targets(steps: list[int], wanted: ForecastConfig) -> tuple[int, dict[int, int]]:
    """Count the checkpoints that the forecast may read, and give the horizon of each step to forecast."""
    past = [step for step in steps if wanted.until is None or step <= wanted.until]
    if not past:
        raise InputError(f"forecast.until is {wanted.until}, before the first checkpoint ({steps[0]})")
    spacing = past if len(past) > 1 else [0, *past]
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
