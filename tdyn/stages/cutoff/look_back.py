"""The world as it was at a cutoff. No later checkpoint is read here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr
from jaxtyping import Float

from crosscoders import InputError
from crosscoders.data import ActivationStats
from crosscoders.dictionary import Latents
from crosscoders.strength import StrengthMeter
from tdyn.forecast.forecaster import Forecaster
from tdyn.forecast.history import History, Plan, window
from tdyn.forecast.look_ahead import LookAhead
from tdyn.forecast.onsets.forecaster import Teachers
from tdyn.forecast.onsets.roles import ROLE_MEMORY
from tdyn.inputs.exposure.table import Exposure
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.labels import StoredLabels
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.history import history_of_fit, make_history, training_domains
from tdyn.stages.cutoff.look_ahead import LookAheads
from tdyn.stages.cutoff.onsets import OnsetTables, role_history
from tdyn.stages.cutoff.pilots import Pilot, usable_pilots
from tdyn.stages.cutoff.request import TrainingPlan
from tdyn.stages.fitting.learning import learn_series_code
from tdyn.stages.interpretation.roles import RoleReader


@dataclass(frozen=True)
class Cutoff:
    code: Latents
    forecaster: Forecaster
    onsets: OnsetTables
    look_aheads: LookAheads | None
    no_look_ahead: str | None
    """This says why there is none."""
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

    def look_ahead(self, training: TrainingPlan, step: int, horizon: int) -> LookAhead | None:
        """None is made for a forecast that would not use it."""
        used = training.intervenes or self.forecaster.learned(self.plan(training.exposure, step, horizon))
        return self.look_aheads.of(training, step) if self.look_aheads and used else None


def look_back(
    context: StageContext, pilots: Sequence[Pilot], series_stats: Sequence[ActivationStats], horizon: int
) -> Cutoff:
    """Fit a code to the checkpoints that have statistics, and measure enough of their history for the horizon."""
    source, config, settings, count = context.source, context.config, context.settings, len(series_stats)
    exposure, usable = context.schedule.as_of(count), usable_pilots(pilots, source.checkpoints, count)
    domains = training_domains(source.table, exposure)
    fit = StoredFit(context.store) if fingerprints.is_history_of(context, count) else None
    if fit:
        code, history, steps, split_half_deviation = fit.code.latents, history_of_fit(fit), fit.steps, None
    else:
        code, steps = learn_series_code(context, series_stats, config.seed), source.steps[:count]
        recent = {index: series_stats[index] for index in range(count)[-window(horizon) :]}
        measurements = StrengthMeter(source, code, source.workspace).measure_series(recent)
        clocks = exposure.clocks(steps[-len(recent) :], domains)
        history = make_history(source.layout, measurements, settings.threshold, code, source.table, clocks)
        split_half_deviation = measurements.strength.split_half_deviation.numpy() / settings.threshold
    pilot_histories = [pilot.history for pilot in usable]
    forecaster = Forecaster(history.latest(window(horizon)), pilot_histories, config.prior.family, config.seed)
    roles = role_history(_latest_roles(context, fit, series_stats), source.layout)
    onsets = OnsetTables(roles, Teachers([pilot.roles for pilot in usable if pilot.roles]))
    look_aheads, reason = None, None
    try:
        look_aheads = LookAheads(context, steps, series_stats, code)
    except InputError as error:
        reason = str(error)
    return Cutoff(
        code, forecaster, onsets, look_aheads, reason, settings.threshold, domains, usable, split_half_deviation
    )


def _latest_roles(
    context: StageContext, fit: StoredFit | None, series_stats: Sequence[ActivationStats]
) -> xr.DataArray:
    """A fit that ends at the cutoff has them already, even for checkpoints that are gone."""
    source, store = context.source, context.store
    if (
        fit
        and store.holds(fingerprints.labels(context)[1][fit.steps[-1]])
        and (labels := store.published(names.LABELS))
    ):
        return StoredLabels(fit, labels).roles_by_text[-ROLE_MEMORY:]
    reader = RoleReader(source, context.views, source.folds.numpy())
    return reader.measure_series(range(len(series_stats))[-ROLE_MEMORY:], series_stats[-ROLE_MEMORY:])
