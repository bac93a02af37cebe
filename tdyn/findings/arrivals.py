"""What follows when a domain joins or leaves the mix, and losses that fall as if one had."""

import numpy as np
import pandas as pd

from tdyn.findings.finding import Finding, counted
from tdyn.findings.presence import LEAST_FEATURES
from tdyn.inputs.exposure.table import mix_changes
from tdyn.inputs.probe.domains import domain_features
from tdyn.results.counts import edges_by_domain
from tdyn.results.run import Run

_CHECKPOINTS_AFTER, _LEADING = 3, 4
_SUDDEN_SHARE, _SUDDEN_FACTOR = 0.1, 3


def describe_arrivals(run: Run) -> list[Finding]:
    steps, found, explained = np.array(run.about["steps"]), [], set()
    for domain in run.domain_shares:
        for step, joins in mix_changes(run.exposure.get(domain.lower(), pd.Series())):
            if step >= steps[0]:
                before = int(np.searchsorted(steps, step, side="right")) - 1
                window = steps[before], steps[min(before + _CHECKPOINTS_AFTER, len(steps) - 1)]
                text = f"{domain} {'joins' if joins else 'leaves'} the training mix after step {step}."
                found.append((not joins, step, Finding.shown_in("timeline", text + _response(run, domain, *window))))
                explained.add(f"loss:{domain}")
    changes = [each for *_, each in sorted(found, key=lambda each: each[:2])]
    for task, before, after in sudden_falls(run.losses) if run.has("intervene") else ():
        if task not in explained:
            loss = run.losses.query("task == @task").set_index("step")["loss"]
            text = (
                f"{task} falls suddenly, from {loss[before]:.2f} at step {before} to {loss[after]:.2f} at step "
                f"{after}, as it would if its text had joined the mix or a mechanism had formed."
            )
            changes.append(Finding.shown_in("use", text, task=task))
    return [each.leads(place < _LEADING) for place, each in enumerate(changes)]


def sudden_falls(losses: pd.DataFrame) -> list[tuple[str, int, int]]:
    """Each task's largest clear fall that is far faster than its change just before, and than other tasks' falls."""
    if losses["accuracy"].notna().all():
        return []
    table = losses[losses["accuracy"].isna()].pivot(index="step", columns="task")
    loss, steps = table["loss"], table.index.to_series()
    fall = -loss.diff() / loss.shift().where(loss.shift() > 0)
    rate = fall.div(steps.diff(), axis=0)
    sudden = (
        (fall > _SUDDEN_SHARE) & (rate > _SUDDEN_FACTOR * rate.shift().abs()) & (table["high"] < table["low"].shift())
    )
    found = []
    for task in loss:
        own = fall[task][sudden[task] & ~(fall[task] < _SUDDEN_FACTOR * fall.drop(columns=task).median(axis=1))]
        if len(own):
            found.append((task, int(steps.shift()[own.idxmax()]), int(own.idxmax())))
    return found


def _response(run: Run, domain: str, before: int, after: int) -> str:
    parts, own = [], domain_features(run.domain_shares)[domain]
    if run.has("intervene") and len(rows := run.losses[run.losses["task"] == f"loss:{domain}"]):
        loss = rows.set_index("step")["loss"]
        parts.append(f"its loss goes from {loss[before]:.2f} to {loss[after]:.2f}")
    edges, total = edges_by_domain(run)[domain], run.mask.sum(("component", "feature")).to_series()
    if own.sum() >= LEAST_FEATURES and edges[before] and total[before] > edges[before]:
        mine, others = (each[after] / each[before] - 1 for each in (edges, total - edges))
        parts.append(f"the edges of its {own.sum()} features change by {mine:+.0%} (of all others, {others:+.0%})")
    if run.has("lineage"):
        births = run.events.query("kind == 'birth' and @before < step <= @after")
        if born := own[births["feature"]].sum():
            parts.append(f"its features have {counted(born, 'birth')}")
    return f" From step {before} to {after}, {'; '.join(parts)}." if parts else ""
