"""The figures of summary.json."""

from typing import Any

from tdyn.files import json_records
from tdyn.findings import linked_findings
from tdyn.results.run import Run


def summarise(run: Run) -> dict[str, Any]:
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
    if run.has("lineage"):
        summary["events"] = run.events["kind"].value_counts().to_dict()
    if run.has("intervene"):
        exact = run.effects[run.effects["method"] == "exact"]
        summary["verdicts"] = exact["verdict"].value_counts().to_dict()
        summary["audit"] = run.audit.to_dict("records")
        final = run.losses.drop_duplicates("task", keep="last").dropna(subset="recovered")
        summary["loss_recovered"] = final.set_index("task")["recovered"].to_dict()
    if run.has("forecast"):
        summary |= {"forecast": run.forecast.attrs, "plans": json_records(run.plan_comparison)}
    if len(run.outcomes):
        summary["outcome_scores"] = json_records(run.outcome_scores)
    if run.has("backtest"):
        tables = "scores", "case_scores", "input_gains", "novelty_scores"
        summary |= {name: json_records(getattr(run, name)) for name in tables}
    findings = linked_findings(run)
    return summary | {
        "findings": [finding.text for finding in findings],
        "evidence": [finding.link for finding in findings],
        "leading_findings": sum(finding.leading for finding in findings),
        "seconds": run.seconds,
    }
