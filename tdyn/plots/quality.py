"""Figures of how good the fit is."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tdyn.plots.style import GREY, by_component, lines, plain
from tdyn.results.run import Run


def fvu_by_step(run: Run) -> go.Figure:
    """Plot the held-out FVU at each checkpoint, with all edges and with only the present ones."""
    table = run.fvu_by_step.rename(columns={"fvu": "all features", "fvu_masked": "only those held"})
    return lines(table, "Held-out FVU", "FVU").update_yaxes(rangemode="tozero")


def fvu_by_component(run: Run) -> go.Figure:
    """Plot each component's held-out FVU at each checkpoint."""
    return by_component(run.fvu_by_component, "Held-out FVU by component")


def firing_rates(run: Run) -> go.Figure:
    """Plot a histogram of the features' firing rates, with the count of dead ones in the title."""
    rates = run.firing_rate
    counts, edges = np.histogram(np.log10(rates[rates > 0]), 30)
    bars = go.Bar(x=(edges[1:] + edges[:-1]) / 2, y=counts, marker_color=GREY)
    return plain([bars], f"Firing rates; dead features: {(rates == 0).sum():,}", "log₁₀ share of tokens", "features")


def threshold_sensitivity(run: Run) -> go.Figure:
    """Plot the share of edges whose strength reaches the threshold, half of it, and double it."""
    relative = run.strength / run.about["settings"]["threshold"]
    factors = {"half": 0.5, "the threshold": 1, "double": 2}
    shares = {name: (relative >= factor).mean(("component", "feature")).to_series() for name, factor in factors.items()}
    figure = lines(pd.DataFrame(shares), "Edges above other thresholds", "share of edges")
    return figure.update_yaxes(rangemode="tozero")
