"""report.html: one file that works offline."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tdyn.results import Run
from tdyn.scoring import PLAN_PREFIX
from tdyn.store import write_text

_FEATURES_SHOWN, _CONTEXTS_SHOWN, _EDGES_SHOWN, _EVENTS_SHOWN = 12, 4, 5, 6


def write_report(run: Run, summary: dict[str, Any]) -> None:
    from plotly.offline import get_plotlyjs

    from tdyn import plots

    figures = {
        "presence": [plots.features_held(run)],
        "lineage": [plots.event_counts(run), plots.births_by_component(run)] if run.has("lineage") else [],
        "effects": [],
        "forecast": [plots.calibration(run)] if run.has("backtest") else [],
        "quality": [plots.fvu_by_step(run), plots.fvu_by_component(run)],
    }
    if run.domain_shares.shape[1] > 1:
        figures["presence"].append(plots.domain_edges(run))
    edges = []
    if run.has("intervene"):
        tasks = run.coverage["task"].unique()
        figures["effects"] = [plots.task_losses(run), *(plots.component_effects(run, task) for task in tasks)]
        figures["quality"].append(plots.loss_recovered(run))
        exact = run.effects[(run.effects["method"] == "exact") & (run.effects["step"] == run.about["steps"][-1])]
        ranked = exact.sort_values(["task", "effect"], ascending=[True, False])
        edges = ranked.groupby("task").head(_EDGES_SHOWN).to_dict("records")
    templates = Environment(loader=PackageLoader("tdyn", ""), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("report.html.jinja").render(
        name=run.folder.name,
        summary=summary,
        plotly=get_plotlyjs(),
        figures={
            section: [figure.to_html(full_html=False, include_plotlyjs=False) for figure in each]
            for section, each in figures.items()
        },
        edges=[edge | {"contexts": _contexts(run, edge["feature"], 1)} for edge in edges],
        events=_latest_events(run) if run.has("lineage") else [],
        plan_models=[column for column in run.outcomes if column.startswith(PLAN_PREFIX)],
        features=_most_changed(run),
    )
    write_text(run.folder / "report.html", page)


def _contexts(run: Run, feature: int, count: int) -> list[dict[str, Any]]:
    return run.contexts(feature, count, window=8).to_dict("records") if "token" in run.tokens else []


def _latest_events(run: Run) -> list[dict[str, Any]]:
    """Of each kind that concerns a whole feature. Those that recur under the second seed come first."""
    events = run.events[run.events["kind"].isin(["birth", "split", "merge", "death"])]
    latest = events.sort_values(["recurs_seed", "step"], ascending=False).groupby("kind").head(_EVENTS_SHOWN)
    rows = latest.sort_values(["kind", "step"]).astype({"recurs_seed": object}).fillna({"recurs_seed": False})
    return [row | {"contexts": _contexts(run, row["feature"], 2)} for row in rows.to_dict("records")]


def _most_changed(run: Run) -> list[dict[str, Any]]:
    """The features whose number of edges differs most between the middle checkpoint and the last."""
    steps, held = run.about["steps"], run.mask.sum("component").values
    middle = (len(steps) - 1) // 2
    change = np.abs(held[-1] - held[middle])
    return [
        {
            "feature": feature,
            "held": {steps[index]: held[index, feature] for index in (middle, -1)},
            "contexts": _contexts(run, feature, _CONTEXTS_SHOWN),
        }
        for feature in np.argsort(-change, kind="stable")[:_FEATURES_SHOWN].tolist()
        if change[feature]
    ]
