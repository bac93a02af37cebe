"""The world as it was at a cutoff. No later checkpoint is read here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from crosscoders.data import ActivationStats
from crosscoders.strength import StrengthMeter
from tdyn.forecast.forecaster import Forecaster
from tdyn.forecast.history import History, Plan, window
from tdyn.inputs.exposure.table import Exposure
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.history import history_of_fit, make_history, training_domains
from tdyn.stages.cutoff.pilots import Pilot, usable_pilots
from tdyn.stages.fitting.learning import learn_series_code


@dataclass(frozen=True)
class Cutoff:
    meter: StrengthMeter
    forecaster: Forecaster
    threshold: float
    domains: list[str]
    pilots: list[Pilot]
    """The pilots that it may learn from."""
    split_half_deviation: Float[np.ndarray, "step component feature"] | None
    """That of the history's strengths. It is None if they came from the stored fit, which does not keep it."""

    @property
    def history(self) -> History:
        return self.forecaster.history

    def plan(self, exposure: Exposure, step: int, horizon: int) -> Plan:
        return Plan(horizon, exposure.clock([step])[0], exposure.clock_by_domain([step], self.domains)[0])


def look_back(
    context: StageContext, pilots: Sequence[Pilot], series_stats: Sequence[ActivationStats], horizon: int
) -> Cutoff:
    """Fit a code to the checkpoints that have statistics, and measure enough of their history for the horizon."""
    source, config, settings, count = context.source, context.config, context.settings, len(series_stats)
    exposure, usable = context.schedule.as_of(count), usable_pilots(pilots, source.checkpoints, count)
    domains = training_domains(source.table, exposure)
    if fingerprints.is_history_of(context, count):
        fit = StoredFit(context.store)
        meter, history = StrengthMeter(source, fit.code.latents, source.workspace), history_of_fit(fit)
        split_half_deviation = None
    else:
        code = learn_series_code(context, series_stats, config.seed)
        meter, recent = StrengthMeter(source, code, source.workspace), range(count)[-window(horizon) :]
        measurements = meter.measure_series({index: series_stats[index] for index in recent})
        clocks = exposure.clocks([source.steps[index] for index in recent], domains)
        history = make_history(source.layout, measurements, settings.threshold, code, source.table, clocks)
        split_half_deviation = measurements.strength.split_half_deviation.numpy() / settings.threshold
    pilot_histories = [pilot.history for pilot in usable]
    forecaster = Forecaster(history.latest(window(horizon)), pilot_histories, config.prior.family, config.seed)
    return Cutoff(meter, forecaster, settings.threshold, domains, usable, split_half_deviation)
