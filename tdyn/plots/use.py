"""Figures of what the model uses."""

from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from tdyn.plots.style import INK, colours_of, intervals, line, lines, step_axis, styled, text_colours
from tdyn.results.base import check_known
from tdyn.results.run import Run
from tdyn.run_folder import names


def task_losses(run: Run) -> go.Figure:
    """Plot each task's loss at each checkpoint."""
    losses = run.losses.pivot(index="step", columns="task", values="loss")
    return lines(losses, "Loss on each task", "loss", text_colours(run))


def loss_recovered(run: Run) -> go.Figure:
    """Plot the share of each task's loss that the masked reconstruction recovers when it is spliced in."""
    recovered = run.losses.pivot(index="step", columns="task", values="recovered")
    return lines(recovered, "Loss recovered by the masked reconstruction", "share", text_colours(run))


def component_effects(run: Run, task: str, count: int = 4) -> go.Figure:
    """Plot the effect of removing each component's features, with its 95% interval, for the `count` largest.

    Heads have a panel of their own, because an MLP's effect would flatten theirs. It always has the head that matters
    most at the end.
    """
    check_known("task", [task], run.losses["task"].unique().tolist())
    rows = run.coverage[run.coverage["task"] == task]
    is_head = rows["component"].str.contains(".H", regex=False)
    panels = {name: own for name, own in (("heads", rows[is_head]), ("MLPs and others", rows[~is_head])) if len(own)}
    chosen = {name: _largest(own, count) for name, own in panels.items()}
    colours = colours_of(component for components in chosen.values() for component in components)
    traces = {
        name: [_effects(run, rows[rows["component"] == each], each, colours[each]) for each in components]
        for name, components in chosen.items()
    }
    return _panels(run, traces or {"": []}, f"{escape(task)}: rise in loss without a component's features")


def _largest(coverage: pd.DataFrame, count: int) -> list[str]:
    final = coverage[coverage["step"] == coverage["step"].max()].nlargest(1, "whole")["component"]
    return list(dict.fromkeys([*final, *coverage.groupby("component")["effect"].max().nlargest(count).index]))[:count]


def mechanism_course(run: Run, mechanism: int) -> go.Figure:
    """Plot a mechanism's size above the exact effect of removing it on each task, with its 95% interval."""
    check_known("mechanism", [mechanism], run.mechanism_sizes.columns.tolist())
    panels = {"size": [line(run.mechanism_sizes[mechanism], "size", INK, showlegend=False)]}
    if run.has(names.MECHANISM_EFFECTS):
        colours = text_colours(run)
        by_task = run.mechanism_effects[run.mechanism_effects["mechanism"] == mechanism].groupby("task")
        panels["rise in loss without it"] = [_effects(run, own, task, colours[task]) for task, own in by_task]
    return _panels(run, panels, "How it grows, and what its removal costs")


def _effects(run: Run, rows: pd.DataFrame, name: str, colour: str) -> go.Scatter:
    """A step that was not measured is a gap in the line."""
    own = rows.set_index("step").reindex(run.about["steps"])
    return line(own["effect"], name, colour, error_y=intervals(own["effect"], own["low"], own["high"]))


def _panels(run: Run, panels: dict[str, list[Any]], title: str) -> go.Figure:
    figure = make_subplots(len(panels), shared_xaxes=True, vertical_spacing=0.06)
    axis = step_axis(run.about["steps"])
    for row, (name, traces) in enumerate(panels.items(), start=1):
        figure.add_traces(traces, row, 1).update_yaxes(title=name, rangemode="tozero", row=row)
        figure.update_xaxes(axis if row == len(panels) else axis | {"title": None}, row=row)
    return styled(figure, title, 440).update_layout(showlegend=True)
