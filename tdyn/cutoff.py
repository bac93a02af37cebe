"""The world as it was at a cutoff. No later checkpoint is read here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from crosscoders.fitting import learn_code
from crosscoders.gauge import Gauge
from crosscoders.survey import Survey
from tdyn.config import Config
from tdyn.digest import digest
from tdyn.exposure import Exposure
from tdyn.fit import choose_settings, fit_inputs, load_history, prior_family
from tdyn.forecast.history import History, Plan, window
from tdyn.forecast.models import Forecaster
from tdyn.histories import make_history, training_domains
from tdyn.pilots import Pilot, usable_pilots
from tdyn.results import Run
from tdyn.schedules import Schedule
from tdyn.shared_code import load_code
from tdyn.sources import Activations
from tdyn.store import Store


@dataclass(frozen=True)
class Study:
    """What the forecast and backtest stages work on."""

    source: Activations
    config: Config
    schedule: Schedule
    store: Store
    pilots: Sequence[Pilot]

    @property
    def inputs(self) -> dict[str, str]:
        """What a forecaster depends on, beside its history and plan."""
        pilots = digest([pilot.identity for pilot in self.pilots])
        return {"pilots": pilots, "prior": digest(self.config.prior.model_dump())}


@dataclass(frozen=True)
class Cutoff:
    gauge: Gauge
    forecaster: Forecaster
    threshold: float
    domains: list[str]
    pilots: list[Pilot]
    """Those that it may learn from."""
    half_gap: np.ndarray | None
    """Of the history's strengths, unless they came from the fit."""

    @property
    def history(self) -> History:
        return self.forecaster.history

    def plan(self, exposure: Exposure, step: int, horizon: int) -> Plan:
        return Plan(horizon, exposure.clock([step])[0], exposure.clock_by_domain([step], self.domains)[0])


def look_back(study: Study, surveys: Sequence[Survey], horizon: int) -> Cutoff:
    """Fit a code to the surveyed checkpoints, and measure enough of their history for the horizon."""
    source, config, count = study.source, study.config, len(surveys)
    settings, exposure = choose_settings(source, config), study.schedule.as_of(count)
    pilots = usable_pilots(study.pilots, source.checkpoints, count)
    own_fit = count == len(source.steps) and not config.features_of  # another run's code may have read the future
    if own_fit and study.store.reuse("fit", fit_inputs(source, config, study.schedule, study.store)):
        run = Run(study.store.folder)
        gauge, history, half_gap = Gauge(source, load_code(run.code), source.workspace), load_history(run), None
    else:
        clock = torch.from_numpy(exposure.clock(source.steps[:count]))
        code = learn_code(source, surveys, source.folds, clock, settings, config.seed, source.workspace)
        gauge, recent = Gauge(source, code, source.workspace), range(count)[-window(horizon) :]
        readings = gauge.read({index: surveys[index] for index in recent})
        clocks = exposure.clocks([source.steps[index] for index in recent], training_domains(source.table, exposure))
        history = make_history(source.layout, readings, settings.threshold, code, source.table, clocks)
        half_gap = readings.strength.half_gap.numpy() / settings.threshold
    forecaster = Forecaster(
        history.latest(window(horizon)),
        [pilot.history for pilot in pilots],
        prior_family(config),
        config.seed,
    )
    return Cutoff(gauge, forecaster, settings.threshold, training_domains(source.table, exposure), pilots, half_gap)
