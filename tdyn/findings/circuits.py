"""What heads read and since when, which of them hand a job on, and where learning coefficients say otherwise."""

from typing import Any

import pandas as pd

from tdyn.causal.circuits.circuit import INPUT_WORDS
from tdyn.causal.circuits.links import between_heads
from tdyn.causal.circuits.paths import LINK
from tdyn.findings.finding import Finding, counted
from tdyn.interpret.mechanisms import HEAD_NAMES
from tdyn.interpret.views import listed
from tdyn.results.circuits import UNFORMED
from tdyn.results.run import Run
from tdyn.run_folder import names

_LEADING, _BETWEEN_HEADS, _OTHERS = 2, 6, 2
"""So many inputs lead if their links formed within the series, and so many are described of each sort."""
_SOURCES, _LEAST_SOURCE = 3, 0.2
"""An input's finding names this many sources, of those with this share of the largest effect. To lead needs as much."""
_CARRIES = 0.4
"""A link is said to carry a mechanism whose features alone give this share of its effect."""


def describe_links(run: Run) -> list[Finding]:
    """There is a finding for each input of a component, with the largest effects first."""
    links, findings = run.link_onsets, []
    for of_heads, count in (True, _BETWEEN_HEADS), (False, _OTHERS):
        inputs = links[between_heads(links) == of_heads].groupby(["target", "via"], sort=False)
        for rank, (_, into) in enumerate(list(inputs)[:count]):
            into = into[into["effect"] >= _LEAST_SOURCE * into["effect"].max()][:_SOURCES]
            text = " ".join(_describe_link(run, link) for link in into.itertuples())
            matters = into["effect"].iloc[0] >= _LEAST_SOURCE * links["effect"][between_heads(links)].max()
            leads = of_heads and rank < _LEADING and matters and pd.notna(into["before"].iloc[0])
            findings.append(Finding.shown_in("links", text).resting_on(*_evidence(run, into)).leads(leads))
    return findings


def _evidence(run: Run, links: pd.DataFrame) -> list[pd.DataFrame]:
    """Give the links' exact patches as they form and at the end, and those that were restricted to one mechanism."""
    keys = links[["task", *LINK]]
    history = keys.merge(run.links[run.links["method"] == "exact"])
    history = history[
        history["step"].isin([*links["before"].dropna(), *links["after"].dropna(), history["step"].max()])
    ]
    tables = [history[["task", *LINK, "step", "effect", "low", "high"]]]
    if run.has(names.MECHANISM_EFFECTS):
        tables.append(links[LINK].merge(run.link_mechanisms)[[*LINK, "step", "mechanism", "effect", "low", "high"]])
    return tables


def _describe_link(run: Run, link: Any) -> str:
    """A link is dated on one task, so the sentence says which, and whether another had it before."""
    what, carried = _what_is_read(run, link)
    path = what if link.via == "mlp" else f"{what} through its {INPUT_WORDS[link.via]}"
    if pd.isna(link.before):
        text = f"{link.target} reads {path}"
    else:
        earlier = _rows_of(run.links, link).query("step <= @link.before")
        had_it = earlier["effect"].fillna(earlier["screened"]).max() >= UNFORMED * link.effect
        verb = "came to rely more on" if had_it else "began to read"
        text = f"{link.target} {verb} {path} between steps {link.before} and {link.after}"
    text = f"On {link.task}, {text}. Cutting that path costs {link.effect:.2g} ({link.low:.2g} to {link.high:.2g})"
    return f"{text} at step {run.links['step'].max()}" + (f", and {carried:.2g} for those alone." if carried else ".")


def _rows_of(table: pd.DataFrame, link: Any) -> pd.DataFrame:
    return table[(table[LINK] == [link.source, link.target, link.via]).all(axis=1)]


def _what_is_read(run: Run, link: Any) -> tuple[str, float | None]:
    """Name the source by the mechanism that the link carries, if there is one, and give that one's effect."""
    if getattr(link, "mechanisms", ()):
        effect = _rows_of(run.link_mechanisms, link).set_index("mechanism")["effect"][link.mechanisms[0]]
        mechanism = run.mechanisms.set_index("mechanism").loc[link.mechanisms[0]]
        if effect >= _CARRIES * link.effect:
            if mechanism["view"] in HEAD_NAMES:
                return f"{link.source}'s {HEAD_NAMES[mechanism['view']].removesuffix(' head')} features", effect
            return f"{link.source}'s {mechanism['name'].rpartition(' in ')[0]}", effect
    return link.source, None


def describe_handovers(run: Run) -> list[Finding]:
    findings = []
    for row in run.handovers.sort_values("peak", ascending=False).itertuples():
        text = (
            f"On {row.task}, the lead passes from {row.head} to {row.successor} by step {row.step}. Ablating "
            f"{row.head} costs {row.peak:.2g} at step {row.peak_step}. In the end, ablating {row.successor} costs "
            f"{row.effect:.2g}"
        )
        text += f", and {row.head} does not lead." if pd.isna(row.left) else f", and {row.head} {row.left:.2g}."
        wholes = run.coverage[run.coverage["task"] == row.task].pivot(index="step", columns="component", values="whole")
        table = wholes[[row.head, row.successor]].add_prefix("cost of ablating ").reset_index()
        findings.append(Finding.shown_in("use", text, task=row.task).resting_on(table))
    return findings


def describe_coefficients(run: Run) -> list[Finding]:
    findings = []
    for (task, head), own in run.learning_coefficients.dropna(subset="coefficient").groupby(["task", "component"]):
        first, last = own.iloc[0], own.iloc[-1]
        text = f"On {task}, the learning coefficient of {head} is {_with_interval(last)}"
        text += f", and was {_with_interval(first)}" if len(own) > 1 else ""
        text += f". At step {last['step']} its ablation costs {last['effect']:.2g}."
        if (own["high"] < 0).any():
            text += " Where it is negative, the checkpoint is too far from a minimum of this loss for it to hold."
        for kind, steps in own.groupby("disagreement")["step"]:
            text += (
                f" The two disagree at {counted(len(steps), 'step')} ({listed(list(map(str, steps)))}): it is {kind}."
            )
        table = own[["task", "component", "step", "coefficient", "low", "high", "effect", "disagreement"]]
        findings.append(Finding.shown_in("links", text).resting_on(table))
    return findings


def _with_interval(row: pd.Series) -> str:
    return f"{row['coefficient']:.3g} ({row['low']:.3g} to {row['high']:.3g}) at step {row['step']}"
