"""The figures of summary.json."""

from typing import Any

import pandas as pd

from tdyn.files import json_records
from tdyn.findings import Finding
from tdyn.results.run import Run
from tdyn.run_folder import names

_GOOD_LABEL = 0.3
"""A label with this held-out R² tells much of when its feature fires."""
_CHANGES, _ROLES = 10, 3
"""The summary has this many changed features, and this many components for each view."""


def summarise(run: Run, findings: list[Finding]) -> dict[str, Any]:
    """Gather the main figures of each finished stage, and the findings."""
    summary: dict[str, Any] = {}
    if run.has("fit"):
        tokens, features = run.codes.shape
        summary |= {
            "fvu": run.fvu,
            "fvu_masked": run.fvu_masked,
            "density": float(run.mask.mean()),
            "active": run.codes.nnz / tokens,
            "features": features,
            "dead_features": int((run.firing_rate == 0).sum()),
            "tokens": tokens,
            **run.about,
        }
    if run.has(names.LABELS):
        summary |= _summarise_labels(run)
    if run.has("lineage"):
        summary["events"] = run.events["kind"].value_counts().to_dict()
        summary["recurrence"] = _summarise_recurrence(run)
    if run.has(names.MECHANISMS):
        summary["mechanisms"] = json_records(run.mechanisms)
    if run.has("intervene"):
        exact = run.effects[run.effects["method"] == "exact"]
        summary["verdicts"] = exact["verdict"].value_counts().to_dict()
        summary["audit"] = run.audit.to_dict("records")
        final = run.losses.drop_duplicates("task", keep="last").dropna(subset="recovered")
        summary["loss_recovered"] = final.set_index("task")["recovered"].to_dict()
        summary["handovers"] = json_records(run.handovers)
    if run.has(names.LINKS):
        summary["links"] = json_records(run.link_onsets)
    if run.has(names.LEARNING_COEFFICIENTS):
        summary["learning_coefficients"] = json_records(run.learning_coefficients)
    if run.has("forecast"):
        summary |= {"forecast": run.forecast.attrs, "plans": json_records(run.plan_comparison)}
        summary["onset_forecast"] = json_records(run.onset_forecast)
    if len(run.outcomes):
        summary["outcome_scores"] = json_records(run.outcome_scores)
    if run.has("backtest"):
        tables = "scores", "case_scores", "input_gains", "novelty_scores"
        summary |= {name: json_records(getattr(run, name)) for name in tables}
    return summary | {
        "findings": [finding.text for finding in findings],
        "evidence": [finding.link for finding in findings],
        "leading_findings": sum(finding.leading for finding in findings),
        "seconds": run.seconds,
    }


def _summarise_labels(run: Run) -> dict[str, Any]:
    live = run.labels.dropna(subset="score")
    final_roles = pd.DataFrame(run.roles.dropna("step")[-1].to_pandas())
    return {
        "labels": {
            "described": float((live["score"] >= _GOOD_LABEL).mean()),
            "described_by_token": float((live["token_score"] >= _GOOD_LABEL).mean()),
            "views": live["view"].value_counts().to_dict(),
        },
        "roles": {view: roles.nlargest(_ROLES).to_dict() for view, roles in final_roles.items()},
        "changes": json_records(run.changes()[:_CHANGES]) if run.about["steps"][1:] else [],
        "phrases": json_records(run.phrases[run.phrases["learned"]]),
    }


def _summarise_recurrence(run: Run) -> dict[str, float]:
    """Give the shares that recur under another seed, of the features ever held and of the events after the start."""
    held, events = run.features[run.features["held"]], run.events[run.events["kind"] != "innate"]
    recurs = {
        "features": held["recurs_seed"],
        "features_one_to_one": held.get("recurs_one_to_one", pd.Series()),
        "events": events["recurs_seed"],
        "mechanisms": run.mechanisms["recurs"] if run.has(names.MECHANISMS) else pd.Series(),
    }
    return {name: float(flags.mean()) for name, flags in recurs.items() if flags.notna().any()}
