"""What changed in a model that already had its features: the phrases learned, and the features rewritten."""

from typing import Any

from tdyn.findings.finding import Finding, counted
from tdyn.interpret.views import listed
from tdyn.results.interpretation import lasting
from tdyn.results.run import Run
from tdyn.run_folder import names

_PHRASES, _CHANGES, _NUMBERS = 3, 3, 6
"""This many phrases and changed features are described, and this many of a phrase's features are given by number."""


def describe_phrases(run: Run) -> list[Finding]:
    """They lead unless heads with a known job form too: a model that is learning those learns many phrases."""
    findings, leads = [], not (run.has(names.MECHANISMS) and lasting(run.mechanisms)["attends"].any())
    for phrase in run.phrases[run.phrases["learned"]][:_PHRASES].itertuples():
        numbers = ", ".join(map(str, phrase.features[:_NUMBERS])) + (", …" if phrase.features[_NUMBERS:] else "")
        text = (
            f"Between steps {phrase.before} and {phrase.after}, the model learns the phrase {phrase.text}. After its "
            f"first token, the surprisal of the rest falls from {phrase.surprisal_before:.1f} to "
            f"{phrase.surprisal_after:.1f} nats. It has {counted(len(phrase.features), 'feature')}: {numbers}."
        )
        findings.append(Finding.shown_in("features", text, feature=phrase.features[0]).leads(leads))
    return findings


def describe_changes(run: Run) -> list[Finding]:
    """Give the features that change most over the whole series. That leads if it is a pair, or has no mechanism."""
    steps, changes = run.about["steps"], run.changes()
    changes = changes[changes["change"] > 0]
    if run.has(names.LINEAGE):
        changes = changes[run.features["recurs_seed"].fillna(True).to_numpy(bool)[changes["feature"]]]
    if changes.empty:
        return []
    parts = [_describe_change(change) for change in changes[:_CHANGES].itertuples()]
    text = f"From step {steps[0]} to {steps[-1]}, these features change most. {' '.join(parts)}"
    leads = len(steps) == 2 or not run.has(names.MECHANISMS) or lasting(run.mechanisms).empty
    return [Finding.shown_in("mechanisms", text).leads(leads)]


def _describe_change(change: Any) -> str:
    where = listed([*change.components[:2], "others"] if change.components[2:] else change.components)
    ratio = change.strength_after / max(change.strength_before, 1e-30)
    how = "grows" if ratio >= 1.5 else "weakens" if ratio <= 1 / 1.5 else "turns"
    text = f"Feature {change.feature} ({change.label}) {how} in {where}"
    before, after = change.promotes_before, change.promotes_after
    if before and after and after[0] not in before:
        text += f", and promotes {after[0]!r} in place of {before[0]!r}"
    return text + "."
