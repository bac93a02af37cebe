"""A run's figures, for the report and for notebooks."""

from html import escape

import pandas as pd
import plotly.graph_objects as go
import xarray as xr

from tdyn.findings import edges_by_domain, events_by_step
from tdyn.results import Run

_CALIBRATION_BINS = 10


def _figure(traces: list, title: str, x: str, y: str) -> go.Figure:
    layout = {"title": title, "xaxis_title": x, "yaxis_title": y, "template": "plotly_white", "height": 400}
    return go.Figure(traces, layout | {"margin": {"l": 60, "r": 20, "t": 50, "b": 50}, "modebar_orientation": "v"})


def _lines(table: pd.DataFrame, title: str, y: str) -> go.Figure:
    traces = [go.Scatter(x=table.index, y=table[name], name=escape(name), mode="lines+markers") for name in table]
    return _figure(traces, title, "step", y).update_layout(showlegend=True)


def _by_component(values: xr.DataArray, title: str) -> go.Figure:
    steps, components = [str(step) for step in values["step"].values], values["component"].values
    heatmap = go.Heatmap(z=values.values.T, x=steps, y=components, colorscale="Blues", zmin=0)
    figure = _figure([heatmap], title, "step", "").update_xaxes(type="category")
    return figure.update_layout(height=min(max(400, 120 + 16 * len(components)), 1600))


def features_held(run: Run) -> go.Figure:
    return _by_component(run.mask.sum("feature"), "Features held by each component")


def domain_edges(run: Run) -> go.Figure:
    return _lines(edges_by_domain(run), "Edges of each domain's features", "edges")


def event_counts(run: Run) -> go.Figure:
    counts = events_by_step(run)
    bars = [go.Bar(x=counts.index.astype(str), y=counts[kind], name=kind) for kind in counts]
    return _figure(bars, "Events", "step", "features").update_layout(barmode="stack", xaxis_type="category")


def births_by_component(run: Run) -> go.Figure:
    births = run.events[run.events["kind"] == "birth"].explode("components")
    counts = births.groupby(["step", "components"]).size().unstack(fill_value=0)
    counts = counts.reindex(index=run.about["steps"], columns=run.layout.names, fill_value=0)
    return _by_component(xr.DataArray(counts.rename_axis(columns="component")), "Births in each component")


def fvu_by_step(run: Run) -> go.Figure:
    return _lines(run.fvu_by_step, "Held-out FVU", "FVU").update_yaxes(rangemode="tozero")


def fvu_by_component(run: Run) -> go.Figure:
    sums = run.held_out
    return _by_component(sums["error"] / sums["variance"].where(sums["variance"] > 0), "Held-out FVU by component")


def task_losses(run: Run) -> go.Figure:
    return _lines(run.losses.pivot(index="step", columns="task", values="loss"), "Loss on each task", "loss")


def loss_recovered(run: Run) -> go.Figure:
    recovered = run.losses.pivot(index="step", columns="task", values="recovered")
    return _lines(recovered, "Loss recovered by the masked reconstruction", "share")


def component_effects(run: Run, task: str, count: int = 6) -> go.Figure:
    effects = run.coverage.query("task == @task").pivot(index="step", columns="component", values="effect")
    leading = effects[effects.max().nlargest(count).index]
    return _lines(leading, f"{escape(task)}: removing a component's present edges", "rise in loss")


def calibration(run: Run) -> go.Figure:
    predictions = run.predictions.query("horizon == 1")
    traces = [go.Scatter(x=[0, 1], y=[0, 1], mode="lines", line={"color": "#bbb", "dash": "dot"}, name="perfect")]
    for column, name in ("probability", "default"), ("last_strength", "last strength"):
        bins = predictions.groupby(predictions[column] * _CALIBRATION_BINS // 1)[[column, "outcome"]].mean()
        traces.append(go.Scatter(x=bins[column], y=bins["outcome"], mode="lines+markers", name=name))
    return _figure(traces, "Calibration, one checkpoint ahead", "forecast probability", "share present")
