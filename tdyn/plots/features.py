"""Figures of one feature."""

import numpy as np
import plotly.graph_objects as go

from tdyn.plots.style import by_component, by_step, line, text_colours
from tdyn.results.run import Run

STRENGTH_OCTAVES = 4
"""The colours of a feature's strengths reach this far either side of the threshold."""


def feature_strength(run: Run, feature: int) -> go.Figure:
    """Plot a feature's strength by component and step, with a dot on the edges that are present."""
    run.code.check_feature(feature)
    relative = run.strength.sel(feature=feature) / run.about["settings"]["threshold"]
    figure = by_component(np.log2(relative.clip(2.0**-STRENGTH_OCTAVES)), "Strength, with dots where it is present")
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
        colours = text_colours(run)
        for task in run.losses["task"].unique():
            traces.append(line(largest.sel(task=task).to_series(), task, colours[task], yaxis="y2"))
    effect_axis = {
        "title": "largest effect in one component",
        "overlaying": "y",
        "side": "right",
        "showgrid": False,
        "tickmode": "auto",
    }
    figure = by_step(traces, held.index, "Presence beside effect", "components that hold it")
    return figure.update_layout(yaxis2=effect_axis, legend={"orientation": "h", "y": -0.3}, showlegend=True)
