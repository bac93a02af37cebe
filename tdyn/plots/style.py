"""What all figures share: their colours, their axis of steps, and how they are saved."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from plotly.colors import qualitative

from crosscoders import InputError
from tdyn.results.run import Run

INK, GREY, ACCENT = "#1d2733", "#a9b3bd", "#d55e00"
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", ACCENT, "#777777", "#b8a800", *qualitative.Dark24]
"""Domains and tasks have these."""
_OTHER_COLOURS = ["#332288", "#aa4499", "#44aa99", "#999933", "#882255", "#6699cc", "#661100", "#888888", "#ee8866"]
"""Components and views have these, so that none is taken for a domain in the figure beside it."""
KIND_COLOURS = {
    "birth": "#1b7837",
    "split": "#762a83",
    "merge": "#c2a5cf",
    "death": "#b2182b",
    "spread": "#a6dba0",
    "retreat": "#f4a582",
    "migration": "#8c510a",
    "undecided": "#bababa",
}
_FORMATS = ".png", ".pdf", ".svg"


def save(figure: go.Figure, path: Path | str, width: int = 800, height: int | None = None) -> None:
    """Save a figure as PNG, PDF or SVG, by the path's ending. It needs Chrome or Chromium, and no network."""
    import kaleido

    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise InputError(f"{path} must end in {', '.join(_FORMATS)}")
    size = {"width": width, "height": height or figure.layout.height, "scale": 3 if suffix == ".png" else 1}
    Path(path).write_bytes(kaleido.calc_fig_sync(figure, opts=size | {"format": suffix[1:]}, kopts={"mathjax": False}))


def colours_of(names: Iterable[str], palette: Sequence[str] = _OTHER_COLOURS) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(palette)))


def data_mix(run: Run) -> pd.DataFrame:
    return run.exposure.drop(columns="learning_rate", errors="ignore")


def text_colours(run: Run) -> dict[str, str]:
    """Give each domain one colour for all of a run's figures. A task has its domain's, or else one of its own."""
    domains = [*run.domain_shares, *data_mix(run)]
    subjects = {domain: domain.lower() for domain in domains}  # the mix has its domains in lower case
    for task in run.losses["task"].unique() if run.has("intervene") else ():
        domain = task.partition(":")[2]
        subjects.setdefault(task, subjects.get(domain, task))
    colours = colours_of(subjects.values(), _COLOURS)
    return {name: colours[subject] for name, subject in subjects.items()}


def step_title(steps: Sequence[int]) -> str:
    """Checkpoints are spaced evenly, which suits any series. The title says so where their steps are not."""
    gaps = np.diff(steps)
    if len(set(gaps)) <= 1:
        return "step"
    return f"step (not to scale: checkpoints are {gaps.min():,} to {gaps.max():,} steps apart)"


def styled(figure: go.Figure, title: str, height: int = 380) -> go.Figure:
    layout = {"template": "plotly_white", "colorway": _COLOURS, "height": height}
    return figure.update_layout(
        layout, title={"text": title, "font_size": 15}, margin={"l": 60, "r": 30, "t": 50, "b": 50}
    )


def plain(traces: list, title: str, x: str, y: str) -> go.Figure:
    return styled(go.Figure(traces, {"xaxis_title": x, "yaxis_title": y}), title)


def step_axis(steps: Iterable[int]) -> dict[str, Any]:
    """Give the layout of an axis whose traces have steps as text. It has every step, whichever a trace has."""
    steps = list(steps)
    return {"type": "category", "categoryarray": list(map(str, steps)), "title": step_title(steps)}


def by_step(traces: list, steps: Iterable[int], title: str, y: str) -> go.Figure:
    return styled(go.Figure(traces, {"xaxis": step_axis(steps), "yaxis_title": y}), title)


def line(values: pd.Series, name: str, colour: str, **more: Any) -> go.Scatter:
    """`values` are indexed by step."""
    x = values.index.astype(str)
    return go.Scatter(x=x, y=values.tolist(), name=escape(name), mode="lines+markers", line_color=colour, **more)


def intervals(middle: pd.Series, low: pd.Series, high: pd.Series) -> dict[str, Any]:
    return {"array": (high - middle).tolist(), "arrayminus": (middle - low).tolist(), "thickness": 1, "width": 2}


def lines(table: pd.DataFrame, title: str, y: str, colours: Mapping[str, str] | None = None) -> go.Figure:
    """Without `colours` the columns are no domains or tasks, so they are told apart in other ways."""
    dashes = dict(zip(table, cycle(["solid"] if colours else ["solid", "dash", "dot"])))
    traces = [line(table[name], name, colours[name] if colours else INK, line_dash=dashes[name]) for name in table]
    return by_step(traces, table.index, title, y).update_layout(showlegend=True)


def by_component(values: xr.DataArray, title: str) -> go.Figure:
    steps, components = values["step"].values, values["component"].values
    colours = {"colorscale": "Blues", "zmin": 0, "zmax": float(values.fillna(0).max()) or 1}
    heatmap = go.Heatmap(z=values.values.T.astype(np.float32), x=list(map(str, steps)), y=components, **colours)
    return by_step([heatmap], steps, title, "").update_layout(height=min(max(380, 120 + 16 * len(components)), 1600))
