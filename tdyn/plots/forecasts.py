"""Figures of how forecasts turned out."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tdyn.plots.style import ACCENT, GREY, KIND_COLOURS, intervals, plain
from tdyn.results.run import Run

_CALIBRATION_BINS = 10
"""The bins are of equal width. More would each hold fewer edges, and give a noisier curve."""


def _judged_forecasts(run: Run) -> pd.DataFrame:
    return run.outcomes if len(run.outcomes) and not run.has("backtest") else run.predictions.query("horizon == 1")


def _diagonal(end: float) -> go.Scatter:
    return go.Scatter(x=[0, end], y=[0, end], mode="lines", line={"color": "#bbb", "dash": "dot"}, name="perfect")


def forecast_against_outcome(run: Run) -> go.Figure:
    """Plot the expected count of switches against the measured one, with a point for each cutoff and component.

    The forecasts are the backtest's, one checkpoint ahead, or the stored ones if there is no backtest.
    """
    rows = _judged_forecasts(run)
    traces = []
    end = 1.0
    for was, name, kind in (False, "switch on", "birth"), (True, "switch off", "death"):
        edges = rows[rows["was"] == was]
        switches = (edges[["probability", "outcome"]].astype(float) - was).abs()
        keys = [edges[key] for key in ("forecast", "step", "component") if key in edges]
        sums = switches.groupby(keys, observed=True).sum()
        labels = [f"{component}, step {step}" for *_, step, component in sums.index]
        style = {"mode": "markers", "marker_color": KIND_COLOURS[kind], "opacity": 0.7}
        traces.append(go.Scatter(x=sums["probability"], y=sums["outcome"], text=labels, name=name, **style))
        end = np.max(sums.to_numpy(), initial=end)
    return plain([*traces, _diagonal(end)], "Switches in a component", "forecast", "outcome")


def calibration(run: Run) -> go.Figure:
    """Plot how often edges were present against the probability that they were given, for two models."""
    rows = _judged_forecasts(run)
    traces = []
    for column, name, colour in ("probability", "the forecast", ACCENT), ("last_strength", "last strength", GREY):
        bins = (rows[column] * _CALIBRATION_BINS // 1).clip(upper=_CALIBRATION_BINS - 1)
        means = rows.groupby(bins)[[column, "outcome"]].mean()
        traces.append(
            go.Scatter(x=means[column], y=means["outcome"], mode="lines+markers", name=name, line_color=colour)
        )
    return plain([*traces, _diagonal(1)], "Calibration", "forecast probability", "share present")


def baselines(run: Run) -> go.Figure:
    """Plot each model's Brier skill over last strength, one checkpoint ahead, with its 95% interval."""
    name = "skill_over_last_strength"
    scores = run.scores.query("horizon == 1 and model != 'base_rate'").sort_values(name)
    is_forecast = scores["model"] == "default"
    bars = go.Bar(
        y=scores["model"].mask(is_forecast, "<b>the forecast</b>"),
        x=scores[name],
        orientation="h",
        marker_color=np.where(is_forecast, ACCENT, GREY),
        error_x=intervals(scores[name], scores[f"{name}_low"], scores[f"{name}_high"]),
    )
    return plain([bars], "The forecast and its baselines", "Brier skill over last strength", "")
