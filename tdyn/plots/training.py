"""Figures of the whole run along training."""

from html import escape
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from plotly.subplots import make_subplots

from tdyn.plots.style import (
    GREY,
    INK,
    KIND_COLOURS,
    by_component,
    by_step,
    colours_of,
    data_mix,
    lines,
    step_title,
    styled,
    text_colours,
)
from tdyn.results.derived.counts import edges_by_domain, events_by_step
from tdyn.results.derived.learned import what_was_learned
from tdyn.results.run import Run

_MOST_TICKS = 16
"""More labels than this would crowd an axis of steps."""
_TIMELINE_KINDS = "birth", "split", "merge", "death"
_ROW_HEIGHT, _PANEL_HEIGHT = 26, 100
_HOVER = "step %{customdata}: %{y:.3~g}"


def mechanisms(run: Run, count: int = 11) -> go.Figure:
    """Plot the leading `count` mechanisms and learned phrases along training, above the data mix where it is known.

    A bar runs from a tenth formed to nine tenths, with a diamond at the onset, and a line goes on while it lasts. One
    that is transient or does not recur is grey, and heads with a known job are in bold.
    """
    learned = what_was_learned(run)
    shown = learned[:count].assign(middle=learned["onset"].fillna(learned["end"])).sort_values("middle", kind="stable")
    colours = text_colours(run)
    traces = [each for place, row in enumerate(shown.itertuples()) for each in _bar(run, row, place, colours)]
    panels = {"": traces} | _mix_panel(run)
    heights = [_ROW_HEIGHT * max(len(shown), 2), _PANEL_HEIGHT]
    title = "What was learned, when and where" + (f": {count} of {len(learned)}" if len(learned) > count else "")
    figure = _along_training(run, panels, heights, title)
    axis = {"tickvals": list(range(len(shown))), "ticktext": list(map(_label, shown.itertuples())), "zeroline": False}
    figure.update_yaxes(axis, range=[len(shown) - 0.4, -0.6], automargin=True, showgrid=False, row=1)
    return figure.update_layout(meta=shown["key"].tolist())


def _label(row: Any) -> str:
    name = escape(row.name, quote=False)
    if not row.trusted:
        return f'<span style="color:#66727e">{name} (unconfirmed)</span>'
    return f"<b>{name}</b>" if row.attends else name


def _bar(run: Run, row: Any, place: int, colours: dict[str, str]) -> list[go.Scatter]:
    steps = run.about["steps"]
    colour = colours.get(row.domain, INK) if row.trusted else GREY
    gone = steps[-1] if pd.isna(row.faded) else row.faded
    start, middle, end, last = np.interp([row.start, row.middle, row.end, gone], steps, range(len(steps)))
    when = f"steps {row.start} to {row.end}"
    shared = {"showlegend": False, "hoverinfo": "text", "hovertext": when, "line_color": colour}
    # Only a point can be clicked, so the bar has several.
    traces = [go.Scatter(x=np.linspace(start, end, 9), y=[place] * 9, mode="lines", line_width=11, **shared)]
    if pd.notna(row.onset):  # nothing says how long a phrase lasts
        traces.append(go.Scatter(x=[end, max(last, end)], y=[place] * 2, mode="lines", line_width=1, **shared))
        marker = {"symbol": "diamond", "size": 11, "color": "white", "line": {"color": colour, "width": 2}}
        traces.append(go.Scatter(x=[middle], y=[place], mode="markers", marker=marker, **shared))
    # The line that goes on would strike the words through, so they go before the bar where there is room.
    x, side = (start, "middle left") if start > len(steps) / 7 else (end, "top right")
    words = f" {when} " if pd.isna(row.onset) else f" onset {row.onset} "
    text = {"text": [words], "textposition": side, "textfont_size": 11}
    return [*traces, go.Scatter(x=[x], y=[place], mode="text", **text, **shared)]


def timeline(run: Run) -> go.Figure:
    """Plot births, splits and deaths above the data mix and the learning rate, as far as each is known."""
    counts = events_by_step(run) if run.has("lineage") else pd.DataFrame()
    hover = {"customdata": run.about["steps"], "hovertemplate": _HOVER}
    kinds = [kind for kind in _TIMELINE_KINDS if kind in counts]
    bars = [go.Bar(y=counts[kind], name=kind, marker_color=KIND_COLOURS[kind], **hover) for kind in kinds]
    panels = {"features": bars} | _mix_panel(run) | _rate_panel(run)
    figure = _along_training(run, panels, [240, _PANEL_HEIGHT, _PANEL_HEIGHT], "Births, splits and deaths")
    return figure.update_yaxes(rangemode="tozero", exponentformat="e").update_layout(barmode="stack")


def _along_training(run: Run, panels: dict[str, list], heights: list[int], title: str) -> go.Figure:
    """Stack panels whose x is counted in checkpoints. Only the first may be empty."""
    steps, heights = run.about["steps"], heights[: len(panels)]
    figure = make_subplots(len(panels), shared_xaxes=True, vertical_spacing=0.04, row_heights=heights)
    for row, (name, traces) in enumerate(panels.items(), start=1):
        figure.add_traces(traces, row, 1).update_yaxes(title=name, row=row)
    ticks = list(range(0, len(steps), ceil(len(steps) / _MOST_TICKS)))
    figure.update_xaxes(tickvals=ticks, ticktext=[str(steps[tick]) for tick in ticks], range=[-0.5, len(steps) - 0.5])
    figure.update_xaxes(zeroline=False).update_xaxes(title=step_title(steps), row=len(panels))
    return styled(figure, title, 110 + sum(heights)).update_layout(legend_traceorder="normal")


def _exposure(run: Run) -> tuple[pd.DataFrame, np.ndarray]:
    """Give the exposure from the first checkpoint on, and each row's place counted in checkpoints."""
    steps = run.about["steps"]
    later = run.exposure.index[run.exposure.index > steps[0]]
    exposure = run.exposure.reindex(np.union1d(later, steps[:1])).bfill()
    return exposure, np.interp(exposure.index, steps, range(len(steps)))


def _mix_panel(run: Run) -> dict[str, list]:
    exposure, x = _exposure(run)
    colours = text_colours(run)
    area = {"x": x, "mode": "lines", "stackgroup": "mix", "line_shape": "vh", "line_width": 0}
    area |= {"customdata": exposure.index, "hovertemplate": _HOVER}
    traces = [
        go.Scatter(y=exposure[name], name=escape(name), line_color=colours[name], fillcolor=colours[name], **area)
        for name in data_mix(run)
    ]
    return {"data mix": traces} if traces else {}


def _rate_panel(run: Run) -> dict[str, list]:
    exposure, x = _exposure(run)
    if "learning_rate" not in exposure:
        return {}
    line = {"x": (x[1:] + x[:-1]) / 2, "customdata": exposure.index[1:], "line_color": INK, "hovertemplate": _HOVER}
    rate = exposure["learning_rate"].iloc[1:]
    return {"learning rate": [go.Scatter(y=rate, name="learning rate", mode="lines", showlegend=False, **line)]}


def roles(run: Run) -> go.Figure:
    """Plot each view's role in the component where it gains most, or is largest if there is only one step."""
    measured = run.roles.dropna("step")
    gains = measured.max("step") - (measured[0] if len(measured) > 1 else 0)
    leaders = gains.idxmax("component").to_series()
    table = pd.DataFrame(
        {f"{view} in {name}": run.roles.sel(view=view, component=name).to_series() for view, name in leaders.items()}
    )
    return lines(table, "Each view's role, where it grows most", "share of the write", colours_of(table))


def features_held(run: Run) -> go.Figure:
    """Plot how many features each component holds at each checkpoint."""
    return by_component(run.mask.sum("feature"), "Features held by each component")


def domain_edges(run: Run) -> go.Figure:
    """Plot how many edges each domain's features have at each checkpoint."""
    return lines(edges_by_domain(run), "Edges of each domain's features", "edges", text_colours(run))


def event_counts(run: Run) -> go.Figure:
    """Plot how many events of each kind there are at each checkpoint after the first."""
    counts = events_by_step(run)
    steps = counts.index.astype(str)
    bars = [go.Bar(x=steps, y=counts[kind], name=kind, marker_color=KIND_COLOURS[kind]) for kind in counts]
    return by_step(bars, counts.index, "All events", "features").update_layout(barmode="stack")


def births_by_component(run: Run) -> go.Figure:
    """Plot how many features are born in each component at each checkpoint. A birth counts in all of its own."""
    births = run.events[run.events["kind"] == "birth"].explode("components")
    counts = births.groupby(["step", "components"]).size().unstack(fill_value=0)
    counts = counts.reindex(index=run.about["steps"], columns=run.layout.names, fill_value=0)
    return by_component(xr.DataArray(counts.rename_axis(columns="component")), "Births in each component")
