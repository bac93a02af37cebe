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
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.domains import probe_domains
from tdyn.model.activations import Activations, ModelActivations
from tdyn.progress import logger
from tdyn.run_folder.pieces.forecasts import OWN_PLAN


@dataclass(frozen=True)
class AddedText:
    documents: tuple[Document, ...]
    share: float

    @property
    def domain_shares(self) -> dict[str, float]:
        """Give each named domain's share of the text, by length."""
        lengths = pd.Series([len(document.content) for document in self.documents])
        domains = pd.Series([document.domain and document.domain.lower() for document in self.documents])
        return (lengths.groupby(domains).sum() / lengths.sum()).to_dict()


@dataclass(frozen=True)
class TrainingPlan:
    """A course that training may take after the cutoff."""

    exposure: Exposure
    frozen: tuple[str, ...] = ()
    ablated: tuple[str, ...] = ()
    added: AddedText | None = None

    @property
    def intervenes(self) -> bool:
        return bool(self.frozen or self.ablated or self.added)


@dataclass(frozen=True)
class ForecastRequest:
    count: int
    """How many checkpoints may be read."""
    horizons: dict[int, int]
    """How many checkpoints ahead each step to forecast lies."""
    exposure: Exposure
    plans: dict[str, TrainingPlan]

    @property
    def all_plans(self) -> dict[str, TrainingPlan]:
        return {OWN_PLAN: TrainingPlan(self.exposure)} | self.plans


def make_request(
    source: Activations,
    wanted: ForecastConfig,
    schedule: Schedule,
    asked_before: Sequence[int] = (),
    history: Sequence[int] = (),
) -> ForecastRequest:
    """Steps that were asked before and have since been passed are dropped.

    `history` has the steps that the forecaster will see, where those are not the series' own.
    """
    steps, domains = source.steps, probe_domains(source.table)
    if wanted.steps and wanted.until is None:
        still_open = [step for step in wanted.steps if step > steps[-1] or step not in asked_before]
        wanted = wanted.model_copy(update={"steps": still_open})
    count, horizons = choose_targets(steps, wanted, history)
    cutoff = steps[count - 1]
    exposure, plans = schedule.as_of(count), {}
    for name, plan in wanted.plans.items():
        try:
            change = _change(plan, cutoff, max(horizons))
            plans[name] = _with_interventions(
                exposure.changed(cutoff, change, domains) if change else exposure, plan, source
            )
        except InputError as error:
            raise InputError(f"forecast.plans.{name}: {error}") from error
    return ForecastRequest(count, horizons, exposure, plans)


def _with_interventions(exposure: Exposure, plan: PlanConfig, source: Activations) -> TrainingPlan:
    if not (plan.freeze or plan.ablate or plan.add):
        return TrainingPlan(exposure)
    if not isinstance(source, ModelActivations):
        raise InputError("a plan that intervenes needs the models: give `series`, not `activations`")
    whole = [each.name for each in source.layout.components if each.kind == "head" or each.name.endswith(".MLP")]
    for name in [*plan.freeze, *plan.ablate]:
        if name not in whole:
            raise InputError(f"{name!r} is no head or whole MLP of this run, which has {', '.join(whole) or 'none'}")
    added = AddedText(tuple(read_documents(plan.add.text, source.tokenizer)), plan.add.share) if plan.add else None
    return TrainingPlan(exposure, tuple(sorted(set(plan.freeze))), tuple(sorted(set(plan.ablate))), added)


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


def _change(plan: PlanConfig, cutoff: int, target: int) -> Exposure | None:
    if plan.path:
        return _read_plan(plan.path, cutoff, target)
    if plan.mix is None and plan.learning_rate is None:
        return None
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
