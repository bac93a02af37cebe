"""The mechanisms that formed, in order of how much they say, and what the dictionary missed."""

from typing import Any

import pandas as pd

from tdyn.findings.finding import Finding, counted
from tdyn.findings.use import coverage_table
from tdyn.interpret.labels import LEAST_SCORE
from tdyn.interpret.mechanisms import HEAD_NAMES
from tdyn.interpret.views import attending_heads, listed
from tdyn.results.derived.learned import by_importance
from tdyn.results.interpretation import lasting
from tdyn.results.run import Run
from tdyn.run_folder import names

_FAR_HEADS, _PREVIOUS_HEADS = 4, 2
"""This many mechanisms of each sort lead, in this order. Heads with a known job say most, and the rarer ones more."""
_LEAST_OTHERS, _LEADING = 2, 5
"""At least this many others follow, and enough to make up this number."""
_MOST_DESCRIBED = 20
"""The rest are in `run.mechanisms`."""
ORIGINS = {
    "new": "are mostly new",
    "split": "mostly split from older ones",
    "spread": "were mostly written elsewhere before",
    "undecided": "may be new or split from older ones",
}
_IMPORTANT = 0.2
"""A component is important if its ablation costs this share of what that of the task's leading head or MLP does."""
_WELL_COVERED = 0.6
"""Below this coverage, a mechanism's effect understates its component's by enough to mislead."""
_MISSED_NAMED = 4


def describe_mechanisms(run: Run) -> list[Finding]:
    """Only those that last, and are not known to fail to recur, are described."""
    shown = by_importance(lasting(run.mechanisms))
    attending = shown[shown["attends"]]
    previous = attending["view"] == "previous"
    heads = [*attending.index[~previous][:_FAR_HEADS], *attending.index[previous][:_PREVIOUS_HEADS]]
    leading = [*heads, *shown.index[~shown["attends"]][: max(_LEAST_OTHERS, _LEADING - len(heads))]]
    ranked = shown.loc[[*leading, *shown.index.drop(leading)]][:_MOST_DESCRIBED]
    findings = [
        Finding.shown_in("mechanisms", _describe(run, row), mechanism=row.mechanism).leads(row.Index in leading)
        for row in ranked.itertuples()
    ]
    return findings + ([_describe_count(run.mechanisms)] if run.about["steps"][1:] else [])


def _describe(run: Run, mechanism: Any) -> str:
    single = mechanism.attends and len(mechanism.components) == 1
    it, its, s = ("it", "Its", "s") if single else ("they", "Their", "")
    count = len(mechanism.features)
    verb = f"grow{s} further" if _formed_earlier(run.mechanisms, mechanism) else f"form{s}"
    sentences = [
        f"The {mechanism.name} {verb} at about step {mechanism.onset} (from {mechanism.start} to {mechanism.end}).",
        f"{its if mechanism.attends else 'These'} {count:,} features {ORIGINS[mechanism.origin]}."
        if count > 1
        else "There is only one such feature.",
    ]
    if (label := run.labels.loc[mechanism.features[0]])["score"] >= LEAST_SCORE:
        sentences.append(f"The largest, {label['feature']}, fires where {label['label']}.")
    if pd.notna(mechanism.faded):
        sentences.append(f"{it.capitalize()} fade{s} by step {mechanism.faded}.")
    if pd.notna(getattr(mechanism, "used", None)):
        sentences.append(_describe_use(run, mechanism, "it is" if single else "they are"))
    if mechanism.known_until < run.about["steps"][-1]:
        sentences.append(f"This course is as it was seen by step {mechanism.known_until}.")
    if pd.isna(mechanism.recurs):
        sentences.append("No second dictionary has checked this.")
    return " ".join(sentences)


def _formed_earlier(mechanisms: pd.DataFrame, mechanism: Any) -> bool:
    """Say whether these heads all had the job already."""
    alike = mechanisms[mechanisms["attends"] & (mechanisms["view"] == mechanism.view) & mechanisms["faded"].isna()]
    earlier = alike["components"][alike["onset"] < mechanism.onset].explode()
    return mechanism.attends and set(mechanism.components) <= set(earlier)


def _describe_use(run: Run, mechanism: Any, it_is: str) -> str:
    text = f"By step {mechanism.used} {it_is} used"
    if pd.isna(mechanism.task):
        return text + ", but by the last step that is no longer clear."
    last = run.mechanism_effects["step"].max()
    text += f": removing these features costs {mechanism.effect:.3g} on {mechanism.task} at step {last}"
    return text + ("." if pd.isna(mechanism.effect_onset) else f", and half as much at step {mechanism.effect_onset}.")


def _describe_count(mechanisms: pd.DataFrame) -> Finding:
    checked = mechanisms["recurs"].dropna()
    counts = {"in all": len(mechanisms), "sought again": len(checked), "recur": checked.sum()}
    counts["transient"] = mechanisms["transient"].sum()
    return Finding.shown_in("mechanisms", _count(mechanisms)).resting_on(counts)


def _count(mechanisms: pd.DataFrame) -> str:
    if mechanisms.empty:
        return "No mechanism forms: no group of edges doubles in strength and comes to matter to its component."
    text = f"Training brings {counted(len(mechanisms), 'mechanism')}"
    if len(checked := mechanisms["recurs"].dropna()):
        text += f". Of {len(checked)} sought in a second dictionary, {checked.sum()} recur"
    return text + (f". Transient ones: {count}." if (count := mechanisms["transient"].sum()) else ".")


def describe_missed(run: Run) -> list[Finding]:
    """Name the important components whose present edges carry little of their effect, the costliest first."""
    clear = run.onsets[run.onsets["coverage"].notna()]
    is_head = clear["component"].str.contains(".H", regex=False)
    important = clear["whole"] >= _IMPORTANT * clear.groupby(["task", is_head])["whole"].transform("max")
    missed = clear[important & (clear["coverage"] < _WELL_COVERED)].sort_values("whole", ascending=False)
    if (missed := missed.drop_duplicates("component")).empty:
        return []
    attending = attending_heads(run.attention_scores) if run.has(names.LABELS) else {}
    jobs = {head: f" ({HEAD_NAMES[view]})" for view, heads in attending.items() for head in heads}
    parts = [
        f"{max(row.coverage, 0):.0%} of the {row.whole:.2g} that {row.component}{jobs.get(row.component, '')} gives on "
        f"{row.task}"
        for row in missed[:_MISSED_NAMED].itertuples()
    ]
    text = f"The dictionary misses part of {counted(len(missed), 'important component')}. Held features carry only "
    finding = Finding.shown_in("use", f"{text}{listed(parts)}.", task=missed["task"].iloc[0])
    return [finding.resting_on({"components missed in part": len(missed)}, coverage_table(missed)).leads()]
