"""A run's figures, for the report, for notebooks and for papers."""

from tdyn.plots.features import feature_strength, feature_use
from tdyn.plots.forecasts import baselines, calibration, forecast_against_outcome
from tdyn.plots.quality import firing_rates, fvu_by_component, fvu_by_step, threshold_sensitivity
from tdyn.plots.style import save
from tdyn.plots.training import (
    births_by_component,
    domain_edges,
    event_counts,
    features_held,
    mechanisms,
    roles,
    timeline,
)
from tdyn.plots.use import component_effects, loss_recovered, mechanism_course, task_losses

__all__ = [
    "baselines",
    "births_by_component",
    "calibration",
    "component_effects",
    "domain_edges",
    "event_counts",
    "feature_strength",
    "feature_use",
    "features_held",
    "firing_rates",
    "forecast_against_outcome",
    "fvu_by_component",
    "fvu_by_step",
    "loss_recovered",
    "mechanism_course",
    "mechanisms",
    "roles",
    "save",
    "task_losses",
    "threshold_sensitivity",
    "timeline",
]
