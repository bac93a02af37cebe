"""A run's figures, for the report, for notebooks and for papers."""

from html import escape
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from plotly.subplots import make_subplots

from crosscoders import InputError
from tdyn.results.counts import edges_by_domain, events_by_step
from tdyn.results.run import Run

_CALIBRATION_BINS, _MOST_TICKS = 10, 24
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777", "#b8a800"]
_TIMELINE_KINDS = {"birth": "#1b7837", "split": "#762a83", "merge": "#999999", "death": "#b2182b"}
_FORMATS = ".png", ".pdf", ".svg"
STRENGTH_OCTAVES = 4
"""The colours of a feature's strengths reach this far either side of the threshold."""


def save(figure: go.Figure, path: Path | str, width: int = 800, height: int | None = None) -> None:
    """As PNG, PDF or SVG, by the path's ending. It needs Chrome or Chromium, and no network."""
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
    steps, components = [str(step) for step in values["step"].values], values["component"].values
    colours = {"colorscale": "Blues", "zmin": 0, "zmax": float(values.fillna(0).max()) or 1}
    heatmap = go.Heatmap(z=values.values.T.astype(np.float32), x=steps, y=components, **colours)
    return _by_step([heatmap], title, "").update_layout(height=min(max(380, 120 + 16 * len(components)), 1600))


def features_held(run: Run) -> go.Figure:
    return _by_component(run.mask.sum("feature"), "Features held by each component")


def domain_edges(run: Run) -> go.Figure:
    return _lines(edges_by_domain(run), "Edges of each domain's features", "edges")


def timeline(run: Run) -> go.Figure:
    """Births, splits and deaths above the data mix and the learning rate, as far as each is known."""
    steps, course = run.about["steps"], run.exposure
    course = course.reindex(np.union1d(course.index[course.index > steps[0]].astype(int), steps[:1])).bfill()
    at, mix = np.interp(course.index, steps, range(len(steps))), course.drop(columns="learning_rate", errors="ignore")
    counts = events_by_step(run) if run.has("lineage") else pd.DataFrame()
    hover = {"hovertemplate": "step %{customdata}: %{y:.3~g}"}
    areas = {"x": at, "customdata": course.index, "stackgroup": "mix", "line_shape": "vh", "line_width": 0, **hover}
    line = {"x": (at[1:] + at[:-1]) / 2, "customdata": course.index[1:], "line_color": "#333", **hover}
    rows = {
        "features": [
            go.Bar(y=counts[kind], name=kind, marker_color=colour, customdata=steps, **hover)
            for kind, colour in _TIMELINE_KINDS.items()
            if kind in counts
        ],
        "data mix": [
            go.Scatter(y=mix[name], name=escape(name), mode="lines", line_color=colour, **areas)
            for name, colour in zip(mix, np.resize(_COLOURS, mix.shape[1]), strict=True)
        ],
        "learning rate": [
            go.Scatter(y=course[name].iloc[1:], name="learning rate", mode="lines", showlegend=False, **line)
            for name in course.columns.difference(mix.columns)
        ],
    }
    rows = {name: traces for name, traces in rows.items() if traces or name == "features"}
    heights = [240, 110, 110][: len(rows)]
    figure = make_subplots(len(rows), shared_xaxes=True, vertical_spacing=0.04, row_heights=heights)
    for row, (name, traces) in enumerate(rows.items(), start=1):
        figure.add_traces(traces, row, 1).update_yaxes(title=name, rangemode="tozero", exponentformat="e", row=row)
    ticks = list(range(0, len(steps), -(-len(steps) // _MOST_TICKS)))
    figure.update_xaxes(tickvals=ticks, ticktext=[str(steps[each]) for each in ticks], range=[-0.5, len(steps) - 0.5])
    figure.update_xaxes(title="checkpoint's step", row=len(rows)).update_layout(
        barmode="stack", legend_traceorder="normal"
    )
    return _styled(figure, "Births, splits and deaths", 100 + sum(heights))


def event_counts(run: Run) -> go.Figure:
    counts = events_by_step(run)
    bars = [go.Bar(x=counts.index.astype(str), y=counts[kind], name=kind) for kind in counts]
    return _by_step(bars, "All events", "features").update_layout(barmode="stack")


def births_by_step_and_component(run: Run) -> pd.DataFrame:
    births = run.events[run.events["kind"] == "birth"].explode("components")
    counts = births.groupby(["step", "components"]).size().unstack(fill_value=0)
    return counts.reindex(index=run.about["steps"], columns=run.layout.names, fill_value=0)


def births_by_component(run: Run) -> go.Figure:
    counts = births_by_step_and_component(run).rename_axis(columns="component")
    return _by_component(xr.DataArray(counts), "Births in each component")


def feature_strength(run: Run, feature: int) -> go.Figure:
    """By component and step, with a dot on the edges that are present."""
    run.code.check_feature(feature)
    relative = run.strength.sel(feature=feature) / run.about["settings"]["threshold"]
    figure = _by_component(np.log2(relative.clip(2.0**-STRENGTH_OCTAVES)), "Strength, with dots where it is present")
    octaves = list(range(-STRENGTH_OCTAVES, STRENGTH_OCTAVES + 1, 2))
    bar = {
        "tickvals": octaves,
        "ticktext": [f"{2.0**each:g}×" for each in octaves],
        "title": "threshold",
        "thickness": 12,
    }
    dots = np.where(run.mask.sel(feature=feature).T, "•", "")
    hover = "%{y}, step %{x}: %{z:.1f} octaves from the threshold<extra></extra>"
    return figure.update_traces(
        zmin=octaves[0], zmax=octaves[-1], colorbar=bar, text=dots, texttemplate="%{text}", hovertemplate=hover
    )


def feature_use(run: Run, feature: int) -> go.Figure:
    """Presence beside effect. The effect is the sum over its edges, most of which are screened and not ablated."""
    run.code.check_feature(feature)
    held = run.presence.sel(feature=feature).sum("component").to_series()
    traces = [go.Bar(x=held.index.astype(str), y=held, name="present", marker_color="#cfdbe6")]
    if run.has("intervene"):
        sums = run.effects[run.effects["feature"] == feature].groupby(["task", "step"])["effect"].sum()
        for task, colour in zip(run.losses["task"].unique(), np.resize(_COLOURS, len(run.losses)), strict=False):
            effect = [sums.get((task, step), 0) for step in held.index]
            traces.append(
                go.Scatter(
                    x=traces[0].x, y=effect, name=escape(task), yaxis="y2", line_color=colour, mode="lines+markers"
                )
            )
    effect_axis = {"title": "summed effect", "overlaying": "y", "side": "right", "showgrid": False, "tickmode": "auto"}
    figure = _by_step(traces, "Presence beside effect", "components that hold it")
    return figure.update_layout(yaxis2=effect_axis, legend={"orientation": "h", "y": -0.3}, showlegend=True)


def fvu_by_step(run: Run) -> go.Figure:
    return _lines(run.fvu_by_step, "Held-out FVU", "FVU").update_yaxes(rangemode="tozero")


def fvu_by_component(run: Run) -> go.Figure:
    return _by_component(run.fvu_by_component, "Held-out FVU by component")


def firing_rates(run: Run) -> go.Figure:
    rates = run.firing_rate
    counts, edges = np.histogram(np.log10(rates[rates > 0]), 30)
    bars = go.Bar(x=(edges[1:] + edges[:-1]) / 2, y=counts)
    return _figure([bars], f"Firing rates; dead features: {(rates == 0).sum():,}", "log₁₀ share of tokens", "features")


def threshold_sensitivity(run: Run) -> go.Figure:
    relative, factors = (
        run.strength / run.about["settings"]["threshold"],
        {"half": 0.5, "the threshold": 1, "double": 2},
    )
    shares = {name: (relative >= factor).mean(("component", "feature")).to_series() for name, factor in factors.items()}
    return _lines(pd.DataFrame(shares), "Edges above other thresholds", "share of edges").update_yaxes(
        rangemode="tozero"
    )


def task_losses(run: Run) -> go.Figure:
    return _lines(run.losses.pivot(index="step", columns="task", values="loss"), "Loss on each task", "loss")


def loss_recovered(run: Run) -> go.Figure:
    recovered = run.losses.pivot(index="step", columns="task", values="recovered")
    return _lines(recovered, "Loss recovered by the masked reconstruction", "share")


def component_effects(run: Run, task: str, count: int = 6) -> go.Figure:
    """The components with the largest effects, among them the head that matters most at the end."""
    rows = run.coverage.query("task == @task")
    effects = rows.pivot(index="step", columns="component", values="effect")
    heads = rows[(rows["step"] == rows["step"].max()) & rows["component"].str.contains(".H", regex=False)]
    chosen = pd.Index(heads.nlargest(1, "whole")["component"]).append(effects.max().nlargest(count).index).unique()
    return _lines(effects[chosen[:count]], f"{escape(task)}: removing a component's present edges", "rise in loss")


def _next_checkpoint(run: Run) -> pd.DataFrame:
    return run.outcomes if len(run.outcomes) and not run.has("backtest") else run.predictions.query("horizon == 1")


def _diagonal(end: float) -> go.Scatter:
    return go.Scatter(x=[0, end], y=[0, end], mode="lines", line={"color": "#bbb", "dash": "dot"}, name="perfect")


def forecast_against_outcome(run: Run) -> go.Figure:
    """A point for each cutoff and component. From the backtest or, if there is none, from the stored forecasts."""
    rows, traces, end = _next_checkpoint(run), [], 1.0
    for was, name in (False, "switch on"), (True, "switch off"):
        own = rows[rows["was"] == was]
        switches = (own[["probability", "outcome"]].astype(float) - was).abs()
        keys = [own[key] for key in ("forecast", "step", "component") if key in own]
        sums = switches.groupby(keys, observed=True).sum()
        labels = [f"{component}, step {step}" for *_, step, component in sums.index]
        traces.append(
            go.Scatter(x=sums["probability"], y=sums["outcome"], text=labels, mode="markers", name=name, opacity=0.7)
        )
        end = np.max(sums.to_numpy(), initial=end)
    return _figure([*traces, _diagonal(end)], "Switches in a component", "forecast", "outcome")


def calibration(run: Run) -> go.Figure:
    rows, traces = _next_checkpoint(run), []
    for column, name in ("probability", "default"), ("last_strength", "last strength"):
        bins = rows.groupby((rows[column] * _CALIBRATION_BINS // 1).clip(upper=_CALIBRATION_BINS - 1))[
            [column, "outcome"]
        ].mean()
        traces.append(go.Scatter(x=bins[column], y=bins["outcome"], mode="lines+markers", name=name))
    return _figure([*traces, _diagonal(1)], "Calibration", "forecast probability", "share present")


def baselines(run: Run) -> go.Figure:
    """Each model's Brier skill over last strength, one checkpoint ahead, with its 95% interval."""
    name = "skill_over_last_strength"
    scores = run.scores.query("horizon == 1 and model != 'base_rate'").sort_values(name)
    errors = {"array": scores[f"{name}_high"] - scores[name], "arrayminus": scores[name] - scores[f"{name}_low"]}
    bars = go.Bar(y=scores["model"], x=scores[name], orientation="h", error_x=errors | {"thickness": 1})
    return _figure([bars], "The forecast and its baselines", "Brier skill over last strength", "")
