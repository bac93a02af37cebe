"""A run's figures, for the report, for notebooks and for papers."""

from html import escape
from itertools import cycle
from math import ceil
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from plotly.subplots import make_subplots

from crosscoders import InputError
from tdyn.results.derived.counts import edges_by_domain, events_by_step
from tdyn.results.run import Run

_CALIBRATION_BINS = 10
"""The bins are of equal width. More would each hold fewer edges, and give a noisier curve."""
_MOST_TICKS = 24
"""More labels than this would crowd the timeline's axis."""
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777", "#b8a800"]
_TIMELINE_KINDS = {"birth": "#1b7837", "split": "#762a83", "merge": "#999999", "death": "#b2182b"}
_FORMATS = ".png", ".pdf", ".svg"
STRENGTH_OCTAVES = 4
"""The colours of a feature's strengths reach this far either side of the threshold."""


def save(figure: go.Figure, path: Path | str, width: int = 800, height: int | None = None) -> None:
    """Save a figure as PNG, PDF or SVG, by the path's ending. It needs Chrome or Chromium, and no network."""
    import kaleido

    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise InputError(f"{path} must end in {', '.join(_FORMATS)}")
    size = {"width": width, "height": height or figure.layout.height, "scale": 3 if suffix == ".png" else 1}
    Path(path).write_bytes(kaleido.calc_fig_sync(figure, opts=size | {"format": suffix[1:]}, kopts={"mathjax": False}))


def _styled(figure: go.Figure, title: str, height: int = 380) -> go.Figure:
    layout = {"template": "plotly_white", "colorway": _COLOURS, "height": height}
    return figure.update_layout(
        layout, title={"text": title, "font_size": 15}, margin={"l": 60, "r": 30, "t": 50, "b": 50}
    )


def _figure(traces: list, title: str, x: str, y: str) -> go.Figure:
    return _styled(go.Figure(traces, {"xaxis_title": x, "yaxis_title": y}), title)


def _by_step(traces: list, title: str, y: str) -> go.Figure:
    """Checkpoints are spaced evenly, which suits any series."""
    return _figure(traces, title, "checkpoint's step", y).update_xaxes(type="category")


def _lines(table: pd.DataFrame, title: str, y: str) -> go.Figure:
    steps = table.index.astype(str)
    traces = [go.Scatter(x=steps, y=table[name], name=escape(name), mode="lines+markers") for name in table]
    return _by_step(traces, title, y).update_layout(showlegend=True)


def _by_component(values: xr.DataArray, title: str) -> go.Figure:
    steps = [str(step) for step in values["step"].values]
    components = values["component"].values
    colours = {"colorscale": "Blues", "zmin": 0, "zmax": float(values.fillna(0).max()) or 1}
    heatmap = go.Heatmap(z=values.values.T.astype(np.float32), x=steps, y=components, **colours)
    return _by_step([heatmap], title, "").update_layout(height=min(max(380, 120 + 16 * len(components)), 1600))


def features_held(run: Run) -> go.Figure:
    """Plot how many features each component holds at each checkpoint."""
    return _by_component(run.mask.sum("feature"), "Features held by each component")


def domain_edges(run: Run) -> go.Figure:
    """Plot how many edges each domain's features have at each checkpoint."""
    return _lines(edges_by_domain(run), "Edges of each domain's features", "edges")


def timeline(run: Run) -> go.Figure:
    """Plot births, splits and deaths above the data mix and the learning rate, as far as each is known."""
    steps = run.about["steps"]
    rows = _timeline_rows(run)
    heights = [240, 110, 110][: len(rows)]
    figure = make_subplots(len(rows), shared_xaxes=True, vertical_spacing=0.04, row_heights=heights)
    for row, (name, traces) in enumerate(rows.items(), start=1):
        figure.add_traces(traces, row, 1).update_yaxes(title=name, rangemode="tozero", exponentformat="e", row=row)
    ticks = list(range(0, len(steps), ceil(len(steps) / _MOST_TICKS)))
    figure.update_xaxes(tickvals=ticks, ticktext=[str(steps[tick]) for tick in ticks], range=[-0.5, len(steps) - 0.5])
    figure.update_xaxes(title="checkpoint's step", row=len(rows))
    figure.update_layout(barmode="stack", legend_traceorder="normal")
    return _styled(figure, "Births, splits and deaths", 100 + sum(heights))


def _timeline_rows(run: Run) -> dict[str, list]:
    """Give each panel's traces by its title, with x counted in checkpoints. Only the first panel may be empty."""
    steps = run.about["steps"]
    later = run.exposure.index[run.exposure.index > steps[0]]
    exposure = run.exposure.reindex(np.union1d(later, steps[:1])).bfill()
    x = np.interp(exposure.index, steps, range(len(steps)))
    mix = exposure.drop(columns="learning_rate", errors="ignore")
    counts = events_by_step(run) if run.has("lineage") else pd.DataFrame()
    hover = {"hovertemplate": "step %{customdata}: %{y:.3~g}"}
    rows = {
        "features": [
            go.Bar(y=counts[kind], name=kind, marker_color=colour, customdata=steps, **hover)
            for kind, colour in _TIMELINE_KINDS.items()
            if kind in counts
        ]
    }
    if len(mix.columns):
        area = {"x": x, "customdata": exposure.index, "stackgroup": "mix", "line_shape": "vh", "line_width": 0, **hover}
        rows["data mix"] = [
            go.Scatter(y=mix[domain], name=escape(domain), mode="lines", line_color=colour, **area)
            for domain, colour in zip(mix, cycle(_COLOURS))
        ]
    if "learning_rate" in exposure:
        line = {"x": (x[1:] + x[:-1]) / 2, "customdata": exposure.index[1:], "line_color": "#333", **hover}
        rate = exposure["learning_rate"].iloc[1:]
        rows["learning rate"] = [go.Scatter(y=rate, name="learning rate", mode="lines", showlegend=False, **line)]
    return rows


def event_counts(run: Run) -> go.Figure:
    """Plot how many events of each kind there are at each checkpoint after the first."""
    counts = events_by_step(run)
    bars = [go.Bar(x=counts.index.astype(str), y=counts[kind], name=kind) for kind in counts]
    return _by_step(bars, "All events", "features").update_layout(barmode="stack")


def births_by_step_and_component(run: Run) -> pd.DataFrame:
    """Count births, with a row per step and a column per component. A birth counts in each of its components."""
    births = run.events[run.events["kind"] == "birth"].explode("components")
    counts = births.groupby(["step", "components"]).size().unstack(fill_value=0)
    return counts.reindex(index=run.about["steps"], columns=run.layout.names, fill_value=0)


def births_by_component(run: Run) -> go.Figure:
    """Plot how many features are born in each component at each checkpoint."""
    counts = births_by_step_and_component(run).rename_axis(columns="component")
    return _by_component(xr.DataArray(counts), "Births in each component")


def feature_strength(run: Run, feature: int) -> go.Figure:
    """Plot a feature's strength by component and step, with a dot on the edges that are present."""
    run.code.check_feature(feature)
    relative = run.strength.sel(feature=feature) / run.about["settings"]["threshold"]
    figure = _by_component(np.log2(relative.clip(2.0**-STRENGTH_OCTAVES)), "Strength, with dots where it is present")
    octaves = list(range(-STRENGTH_OCTAVES, STRENGTH_OCTAVES + 1, 2))
    bar = {
        "tickvals": octaves,
        "ticktext": [f"{2.0**octave:g}×" for octave in octaves],
        "title": "threshold",
        "thickness": 12,
    }
    dots = np.where(run.mask.sel(feature=feature).T, "•", "")
    hover = "%{y}, step %{x}: %{z:.1f} octaves from the threshold<extra></extra>"
    return figure.update_traces(
        zmin=octaves[0], zmax=octaves[-1], colorbar=bar, text=dots, texttemplate="%{text}", hovertemplate=hover
    )


def feature_use(run: Run, feature: int) -> go.Figure:
    """Plot a feature's presence beside the effect of its largest edge, which is mostly only screened."""
    run.code.check_feature(feature)
    held = run.presence.sel(feature=feature).sum("component").to_series()
    traces = [go.Bar(x=held.index.astype(str), y=held, name="present", marker_color="#cfdbe6")]
    if run.has("intervene"):
        largest = run.removals["largest_edge"].sel(feature=feature)
        line = {"x": traces[0].x, "yaxis": "y2", "mode": "lines+markers"}
        for task, colour in zip(run.losses["task"].unique(), cycle(_COLOURS)):
            effect = largest.sel(task=task).values.tolist()
            traces.append(go.Scatter(y=effect, name=escape(task), line_color=colour, **line))
    effect_axis = {
        "title": "effect of its largest edge",
        "overlaying": "y",
        "side": "right",
        "showgrid": False,
        "tickmode": "auto",
    }
    figure = _by_step(traces, "Presence beside effect", "components that hold it")
    return figure.update_layout(yaxis2=effect_axis, legend={"orientation": "h", "y": -0.3}, showlegend=True)


def fvu_by_step(run: Run) -> go.Figure:
    """Plot the held-out FVU at each checkpoint, with all edges and with only the present ones."""
    return _lines(run.fvu_by_step, "Held-out FVU", "FVU").update_yaxes(rangemode="tozero")


def fvu_by_component(run: Run) -> go.Figure:
    """Plot each component's held-out FVU at each checkpoint."""
    return _by_component(run.fvu_by_component, "Held-out FVU by component")


def firing_rates(run: Run) -> go.Figure:
    """Plot a histogram of the features' firing rates, with the count of dead ones in the title."""
    rates = run.firing_rate
    counts, edges = np.histogram(np.log10(rates[rates > 0]), 30)
    bars = go.Bar(x=(edges[1:] + edges[:-1]) / 2, y=counts)
    return _figure([bars], f"Firing rates; dead features: {(rates == 0).sum():,}", "log₁₀ share of tokens", "features")


def threshold_sensitivity(run: Run) -> go.Figure:
    """Plot the share of edges whose strength reaches the threshold, half of it, and double it."""
    relative = run.strength / run.about["settings"]["threshold"]
    factors = {"half": 0.5, "the threshold": 1, "double": 2}
    shares = {name: (relative >= factor).mean(("component", "feature")).to_series() for name, factor in factors.items()}
    figure = _lines(pd.DataFrame(shares), "Edges above other thresholds", "share of edges")
    return figure.update_yaxes(rangemode="tozero")


def task_losses(run: Run) -> go.Figure:
    """Plot each task's loss at each checkpoint."""
    return _lines(run.losses.pivot(index="step", columns="task", values="loss"), "Loss on each task", "loss")


def loss_recovered(run: Run) -> go.Figure:
    """Plot the share of each task's loss that the masked reconstruction recovers when it is spliced in."""
    recovered = run.losses.pivot(index="step", columns="task", values="recovered")
    return _lines(recovered, "Loss recovered by the masked reconstruction", "share")


def component_effects(run: Run, task: str, count: int = 6) -> go.Figure:
    """Plot the `count` components with the largest effects, among them the head that matters most at the end."""
    rows = run.coverage.query("task == @task")
    effects = rows.pivot(index="step", columns="component", values="effect")
    heads = rows[(rows["step"] == rows["step"].max()) & rows["component"].str.contains(".H", regex=False)]
    chosen = pd.Index(heads.nlargest(1, "whole")["component"]).append(effects.max().nlargest(count).index).unique()
    return _lines(effects[chosen[:count]], f"{escape(task)}: removing a component's present edges", "rise in loss")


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
    for was, name in (False, "switch on"), (True, "switch off"):
        edges = rows[rows["was"] == was]
        switches = (edges[["probability", "outcome"]].astype(float) - was).abs()
        keys = [edges[key] for key in ("forecast", "step", "component") if key in edges]
        sums = switches.groupby(keys, observed=True).sum()
        labels = [f"{component}, step {step}" for *_, step, component in sums.index]
        traces.append(
            go.Scatter(x=sums["probability"], y=sums["outcome"], text=labels, mode="markers", name=name, opacity=0.7)
        )
        end = np.max(sums.to_numpy(), initial=end)
    return _figure([*traces, _diagonal(end)], "Switches in a component", "forecast", "outcome")


def calibration(run: Run) -> go.Figure:
    """Plot how often edges were present against the probability that they were given, for two models."""
    rows = _judged_forecasts(run)
    traces = []
    for column, name in ("probability", "default"), ("last_strength", "last strength"):
        bins = (rows[column] * _CALIBRATION_BINS // 1).clip(upper=_CALIBRATION_BINS - 1)
        means = rows.groupby(bins)[[column, "outcome"]].mean()
        traces.append(go.Scatter(x=means[column], y=means["outcome"], mode="lines+markers", name=name))
    return _figure([*traces, _diagonal(1)], "Calibration", "forecast probability", "share present")


def baselines(run: Run) -> go.Figure:
    """Plot each model's Brier skill over last strength, one checkpoint ahead, with its 95% interval."""
    name = "skill_over_last_strength"
    scores = run.scores.query("horizon == 1 and model != 'base_rate'").sort_values(name)
    errors = {"array": scores[f"{name}_high"] - scores[name], "arrayminus": scores[name] - scores[f"{name}_low"]}
    bars = go.Bar(y=scores["model"], x=scores[name], orientation="h", error_x=errors | {"thickness": 1})
    return _figure([bars], "The forecast and its baselines", "Brier skill over last strength", "")
