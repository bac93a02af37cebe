"""report.html: one file that works offline. Its data is compressed in parts, which the page opens as needed."""

from importlib.metadata import version
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from crosscoders.tensors import spread_evenly
from tdyn.files import json_records
from tdyn.report.components import component_parts, grid
from tdyn.report.features import SHARD, FeatureData
from tdyn.report.packing import pack_json
from tdyn.results.run import Run
from tdyn.run_folder.pieces.forecasts import PLAN_PREFIX

_MOST_BYTES = 24 * 10**6
"""The features' detail is chosen to fit in this, so that the file stays under 25 MB."""
_MOST_EDGE_STEPS, _LEAST_STEPS = 10**8, 8
"""Past this many checkpoints × components × features, fewer checkpoints are shown, but at least the second."""
_EDGES_SHOWN = 8


def render_report(run: Run, summary: dict[str, Any]) -> str:
    from plotly.offline import get_plotlyjs

    checkpoints, components, features = run.presence.shape
    shown = spread_evenly(checkpoints, max(_MOST_EDGE_STEPS // (components * features), _LEAST_STEPS))
    data = FeatureData(run, shown)
    figures = _figures(run)
    plotly = get_plotlyjs()
    steps = np.array(run.about["steps"])[shown].tolist()
    overview = {"steps": steps, "shard": SHARD, "grid": grid(run, shown), "features": data.index(), "tasks": data.tasks}
    parts = {"overview": pack_json(overview), **component_parts(run, shown)}
    parts |= {f"figure-{name}": pack_json(figure.to_plotly_json()) for name, figure in figures.items()}
    parts |= data.shards(_MOST_BYTES - len(plotly) - sum(map(len, parts.values())))
    templates = Environment(loader=PackageLoader("tdyn.report", ""), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("page.html.jinja").render(
        name=run.folder.name,
        version=version("tdyn"),
        summary=summary,
        findings=list(zip(summary["findings"], summary["evidence"], strict=True)),
        scripts=[plotly, (files("tdyn.report") / "page.js").read_text(encoding="utf-8")],
        parts=parts,
        figures=figures,
        steps=steps,
        tasks=data.tasks,
        last_ablated=run.losses["step"].max() if data.tasks else None,
        tables={task: _tables_of(run, task) for task in data.tasks},
        plan_models=[column for column in run.outcomes if column.startswith(PLAN_PREFIX)],
    )


def _figures(run: Run) -> dict[str, Any]:
    from tdyn import plots

    drawn = [plots.timeline, plots.fvu_by_step, plots.fvu_by_component, plots.firing_rates, plots.threshold_sensitivity]
    drawn += [plots.domain_edges] * (run.domain_shares.shape[1] > 1)
    drawn += [plots.event_counts] * run.has("lineage")
    drawn += [plots.task_losses, plots.loss_recovered] * run.has("intervene")
    backtested = run.has("backtest") and len(run.scores) > 0
    drawn += [plots.forecast_against_outcome, plots.calibration] * (backtested or len(run.outcomes) > 0)
    drawn += [plots.baselines] * backtested
    figures = {plot.__name__: plot(run) for plot in drawn}
    for number, task in enumerate(run.losses["task"].unique() if run.has("intervene") else ()):
        figures[f"task-{number}"] = plots.component_effects(run, task)
    # The page fills these two with the data of whichever feature is chosen.
    return figures | {plot.__name__: plot(run, 0) for plot in (plots.feature_strength, plots.feature_use)}


def _tables_of(run: Run, task: str) -> dict[str, list[dict[str, Any]]]:
    last = run.losses["step"].max()
    effects = run.effects
    exact = effects[(effects["task"] == task) & (effects["step"] == last) & (effects["method"] == "exact")]
    onsets = run.onsets[run.onsets["task"] == task]
    tables = {"edges": exact.nlargest(_EDGES_SHOWN, "effect"), "components": onsets.nlargest(_EDGES_SHOWN, "whole")}
    return {name: json_records(table) for name, table in tables.items()}
