"""What follows when a domain joins or leaves the mix, and losses that fall as if one had."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdyn.findings.finding import Finding, counted, percent
from tdyn.findings.presence import LEAST_FEATURES
from tdyn.findings.use import loss_course
from tdyn.inputs.exposure.table import mix_changes
from tdyn.inputs.probe.domains import domain_features
from tdyn.results.derived.counts import edges_by_domain
from tdyn.results.run import Run

_CHECKPOINTS_AFTER = 3
"""A response is read this many checkpoints on. More would catch a slow one, and more that is not its doing."""
_LEADING = 4
_SUDDEN_SHARE, _SUDDEN_FACTOR = 0.1, 3
"""A sudden fall takes this share off a loss, and is this many times the falls around it. Less would tell of noise."""


class Fall(NamedTuple):
    """A task's loss falls between these two steps."""

    task: str
    before: int
    after: int


def describe_arrivals(run: Run) -> list[Finding]:
    """Domains that join come first, then those that leave, and then the sudden falls that neither explains."""
    steps = np.array(run.about["steps"])
    changes = []
    explained = set()
    for domain in run.domain_shares:
        for step, joins in mix_changes(run.exposure.get(domain.lower(), pd.Series())):
            if step >= steps[0]:
                before = int(np.searchsorted(steps, step, side="right")) - 1
                window = steps[before], steps[min(before + _CHECKPOINTS_AFTER, len(steps) - 1)]
                order = not joins, step
                changes.append((order, _describe_change(run, domain, step, joins, *window)))
                explained.add(f"loss:{domain}")
    findings = [finding for _, finding in sorted(changes, key=itemgetter(0))]
    if run.has("intervene"):
        findings += [_describe_fall(run, fall) for fall in sudden_falls(run.losses) if fall.task not in explained]
    return [finding.leads(rank < _LEADING) for rank, finding in enumerate(findings)]


def _describe_fall(run: Run, fall: Fall) -> Finding:
    task, before, after = fall
    loss = run.losses.query("task == @task").set_index("step")["loss"]
    text = (
        f"{task} falls suddenly, from {loss[before]:.2f} at step {before} to {loss[after]:.2f} at step "
        f"{after}, as it would if its text had joined the mix or a mechanism had formed."
    )
    return Finding.shown_in("use", text, task=task).resting_on(loss_course(run, task))


def sudden_falls(losses: pd.DataFrame) -> list[Fall]:
    """Find each task's largest clear fall that is far faster than its change just before, and than other tasks'."""
    if losses["accuracy"].notna().all():
        return []
    table = losses[losses["accuracy"].isna()].pivot(index="step", columns="task")
    loss = table["loss"]
    steps = table.index.to_series()
    fall = -loss.diff() / loss.shift().where(loss.shift() > 0)
    rate = fall.div(steps.diff(), axis=0)
    clear = table["high"] < table["low"].shift()
    sudden = (fall > _SUDDEN_SHARE) & (rate > _SUDDEN_FACTOR * rate.shift().abs()) & clear
    falls = []
    for task in loss:
        shared = fall[task] < _SUDDEN_FACTOR * fall.drop(columns=task).median(axis=1)
        candidates = fall[task][sudden[task] & ~shared]
        if len(candidates):
            after = candidates.idxmax()
            falls.append(Fall(task, int(steps.shift()[after]), int(after)))
    return falls


def _describe_change(run: Run, domain: str, step: int, joins: bool, before: int, after: int) -> Finding:
    """Say what became of the domain's loss, edges and births between two steps, as far as each is known."""
    in_domain = domain_features(run.domain_shares)[domain]
    edges = edges_by_domain(run)[domain].loc[before:after]
    others = run.mask.sum(("component", "feature")).to_series().loc[before:after] - edges
    course = pd.DataFrame({"its_edges": edges, "other_edges": others})
    totals = {"domain": domain, f"{'joins' if joins else 'leaves'} after step": step, "its_features": in_domain.sum()}
    parts = []
    if run.has("intervene") and len(rows := run.losses[run.losses["task"] == f"loss:{domain}"]):
        course["its_loss"] = loss = rows.set_index("step")["loss"]
        if before in loss and after in loss:
            parts.append(f"its loss goes from {loss[before]:.2f} to {loss[after]:.2f}")
    if in_domain.sum() >= LEAST_FEATURES and edges[before] and others[before]:
        growth, others_growth = (count[after] / count[before] - 1 for count in (edges, others))
        totals |= {"change in its edges": percent(growth), "change in other edges": percent(others_growth)}
        parts.append(
            f"the mean number of components that hold one of its {in_domain.sum()} features changes by {growth:+.0%} "
            f"(for all others, {others_growth:+.0%})"
        )
    if run.has("lineage"):
        births = run.events.query("kind == 'birth' and @before < step <= @after")
        totals["births"] = born = in_domain[births["feature"]].sum()
        if born:
            parts.append(f"its features have {counted(born, 'birth')}")
    text = f"{domain} {'joins' if joins else 'leaves'} the training mix after step {step}."
    text += f" From step {before} to {after}, {'; '.join(parts)}." if parts else ""
    return Finding.shown_in("timeline", text, since=before, until=after).resting_on(totals, course.reset_index())
