"""Putting the page together from its templates, scripts and packed data."""

import base64
from importlib.metadata import version
from importlib.resources import files
from math import isqrt
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from crosscoders.tensors import spread_evenly
from tdyn.files import json_records
from tdyn.findings import Finding
from tdyn.findings.use import coverage_table
from tdyn.report.page.components import component_parts, grid, located_events
from tdyn.report.page.features import SHARD, FeatureData
from tdyn.report.page.mechanisms import mechanism_parts
from tdyn.report.page.packing import legible, pack_json
from tdyn.report.page.tables import as_table
from tdyn.report.page.terms import Terms
from tdyn.results.derived.description import describe_model, series_name
from tdyn.results.derived.learned import what_was_learned
from tdyn.results.run import Run
from tdyn.run_folder import names
from tdyn.run_folder.pieces.forecasts import PLAN_PREFIX

_MOST_BYTES = 24 * 10**6
"""The features' detail is chosen to fit in this, so that the file stays under 25 MB."""
_MOST_EDGE_STEPS, _LEAST_STEPS = 10**8, 8
"""Past this many checkpoints × components × features, fewer checkpoints are shown, but at least the second."""
_MOST_EDGE_PAIRS, _MOST_COMPARED = 10**7, 24
"""Changes are ranked for about this many pairs of checkpoints × components × features, which takes a few seconds."""
_ROWS_SHOWN, _CHANGES_SHOWN = 8, 12


def render_report(run: Run, summary: dict[str, Any], findings: list[Finding]) -> str:
    from plotly.offline import get_plotlyjs

    checkpoints, components, features = run.presence.shape
    shown = spread_evenly(checkpoints, max(_MOST_EDGE_STEPS // (components * features), _LEAST_STEPS))
    steps = np.array(run.about["steps"])[shown].tolist()
    data, learned, compared = FeatureData(run, shown), what_was_learned(run), _compared_steps(run)
    events = located_events(run, steps)
    figures = _figures(run, steps, learned)
    overview = {"steps": steps, "allSteps": run.about["steps"], "shard": SHARD, "tasks": data.tasks}
    overview |= {"grid": grid(run, shown, events), "features": data.index(), "series": series_name(run)}
    parts = {"overview": pack_json(overview), "events": pack_json(events.to_dict("list"))}
    parts |= component_parts(run, shown) | mechanism_parts(run, learned, steps) | _change_parts(run, compared)
    parts |= {f"figure-{name}": pack_json(figure.to_plotly_json()) for name, figure in figures.items()}
    plotly = get_plotlyjs()
    parts |= data.shards(_MOST_BYTES - len(plotly) - sum(map(len, parts.values())))
    return _TEMPLATES.get_template("page.html.jinja").render(
        series=series_name(run),
        model=describe_model(run),
        version=version("tdyn"),
        summary=summary,
        findings=findings,
        explained=Terms().explain,
        plotly=plotly,
        modules=_modules(),
        parts=parts,
        figures=figures,
        steps=steps,
        compared=compared,
        learned=learned,
        tasks=data.tasks,
        run=run,
        last_ablated=run.losses["step"].max() if data.tasks else None,
        tables={task: _tables_of(run, task) for task in data.tasks},
        onset_forecast=_onset_table(run) if run.has("forecast") else None,
        plan_models=[column for column in run.outcomes if column.startswith(PLAN_PREFIX)],
    )


def _shown_text(value: Any) -> Any:
    return legible(value) if type(value) is str else value  # markup is a subclass, and is made of text shown already


_TEMPLATES = Environment(
    loader=PackageLoader("tdyn.report.page"), autoescape=True, undefined=StrictUndefined, finalize=_shown_text
)
_TEMPLATES.filters["as_table"] = as_table


def _modules() -> dict[str, str]:
    """Give each script an address that holds it, so that the scripts can import each other within one file."""
    scripts = sorted((files("tdyn.report.page") / "scripts").iterdir(), key=lambda script: script.name)
    return {
        script.name.removesuffix(".js"): f"data:text/javascript;base64,{base64.b64encode(script.read_bytes()).decode()}"
        for script in scripts
    }


def _compared_steps(run: Run) -> list[int]:
    """Choose the checkpoints between which the page can show changes."""
    steps, (_, components, features) = run.about["steps"], run.presence.shape
    if not run.has(names.LABELS) or len(steps) < 2:
        return []
    affordable = isqrt(2 * _MOST_EDGE_PAIRS // (components * features))
    return [steps[index] for index in spread_evenly(len(steps), min(max(affordable, 2), _MOST_COMPARED))]


def _change_parts(run: Run, steps: list[int]) -> dict[str, str]:
    if not steps:
        return {}
    ranked = run.changes_among(steps, _CHANGES_SHOWN)
    rows = {f"{before}-{after}": json_records(table[table["change"] > 0]) for (before, after), table in ranked.items()}
    return {"changes": pack_json(rows)}


def _figures(run: Run, steps: list[int], learned: pd.DataFrame) -> dict[str, Any]:
    from tdyn import plots
    from tdyn.plots.style import step_axis

    drawn: list[Any] = [plots.timeline, plots.fvu_by_step, plots.fvu_by_component, plots.firing_rates]
    drawn += [plots.threshold_sensitivity]
    drawn += [plots.mechanisms] * (len(learned) > 0)
    drawn += [plots.roles] * run.has(names.LABELS)
    drawn += [plots.domain_edges] * (run.domain_shares.shape[1] > 1)
    drawn += [plots.event_counts] * run.has("lineage")
    drawn += [plots.task_losses, plots.loss_recovered] * run.has("intervene")
    backtested = run.has("backtest") and len(run.scores) > 0
    drawn += [plots.forecast_against_outcome, plots.calibration] * (backtested or len(run.outcomes) > 0)
    drawn += [plots.baselines] * backtested
    figures = {plot.__name__: plot(run) for plot in drawn}
    for number, task in enumerate(run.losses["task"].unique() if run.has("intervene") else ()):
        figures[f"task-{number}"] = plots.component_effects(run, task)
    for mechanism in run.mechanisms["mechanism"] if run.has(names.MECHANISMS) else ():
        figures[f"mechanism-{mechanism}"] = plots.mechanism_course(run, mechanism)
    # The page fills these two with the data of whichever feature is chosen.
    of_feature = plots.feature_strength, plots.feature_use
    return figures | {plot.__name__: plot(run, 0).update_xaxes(step_axis(steps)) for plot in of_feature}


def _onset_table(run: Run) -> pd.DataFrame:
    """Each plan's likeliest roles come first, and steps are whole."""
    onsets = run.onset_forecast
    onsets = onsets.assign(
        rank=pd.factorize(onsets["plan"])[0], **onsets[["step", "low", "high"]].astype(float).round()
    )
    onsets = onsets.sort_values(["rank", "probability"], ascending=[True, False])
    table = onsets[["plan", "view", "by", "probability", "step", "low", "high", "components", "domains", "basis"]]
    return table.rename(columns={"view": "role", "by": "by step", "step": "onset", "domains": "driven by"})


def _tables_of(run: Run, task: str) -> dict[str, pd.DataFrame]:
    effects = run.effects
    at_end = effects[(effects["task"] == task) & (effects["step"] == run.losses["step"].max())]
    edges = at_end[at_end["method"] == "exact"].nlargest(_ROWS_SHOWN, "effect")
    components = run.onsets[run.onsets["task"] == task].nlargest(_ROWS_SHOWN, "whole")
    return {
        "edges": edges[["component", "feature", "effect", "low", "high", "verdict"]],
        "components": coverage_table(components.drop(columns="task")),
    }
