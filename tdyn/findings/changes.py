"""What changed in a model that already had its features: the phrases learned, and the features rewritten."""

from itertools import compress
from typing import Any

import numpy as np

from tdyn.findings.finding import Finding, counted
from tdyn.interpret.views import listed
from tdyn.results.derived.learned import phrase_key
from tdyn.results.derived.wording import some_of
from tdyn.results.interpretation import lasting
from tdyn.results.run import Run
from tdyn.run_folder import names

_PHRASES, _CHANGES, _NUMBERS = 3, 3, 6
"""This many phrases and changed features are described, and this many of a phrase's features are given by number."""
_CLEARLY = 1.5
"""An edge grows or weakens if its strength changes by this factor. Otherwise it has moved by turning."""


def describe_phrases(run: Run) -> list[Finding]:
    """They lead unless heads with a known job form too: a model that is learning those learns many phrases."""
    findings, leads = [], not (run.has(names.MECHANISMS) and lasting(run.mechanisms)["attends"].any())
    for phrase in run.learned_phrases[:_PHRASES].itertuples():
        numbers = ", ".join(map(str, phrase.features[:_NUMBERS])) + (", …" if phrase.features[_NUMBERS:] else "")
        text = (
            f"Between steps {phrase.before} and {phrase.after}, the model learns the phrase {phrase.text}. After its "
            f"first token, the surprisal of the rest falls from {phrase.surprisal_before:.1f} to "
            f"{phrase.surprisal_after:.1f} nats. It has {counted(len(phrase.features), 'feature')}: {numbers}."
        )
        text += f" What they write changes most in {some_of(phrase.components)}." if phrase.components else ""
        findings.append(Finding.shown_in("mechanisms", text, mechanism=phrase_key(phrase.Index)).leads(leads))
    return findings


def describe_changes(run: Run) -> list[Finding]:
    """Give the features that change most over the whole series. That leads if it is a pair, or has no mechanism."""
    steps, changes = run.about["steps"], run.changes()
    changes = changes[changes["change"] > 0]
    if run.has(names.LINEAGE):
        changes = changes[run.features["recurs_seed"].fillna(True).to_numpy(bool)[changes["feature"]]]
    if changes.empty:
        return []
    parts = [_describe_change(run, change) for change in changes[:_CHANGES].itertuples()]
    text = f"From step {steps[0]} to {steps[-1]}, these features change most. {' '.join(parts)}"
    leads = len(steps) == 2 or not run.has(names.MECHANISMS) or lasting(run.mechanisms).empty
    table = changes[["feature", "label", "change", "strength_before", "strength_after"]][:_CHANGES]
    return [Finding.shown_in("changes", text, before=steps[0], after=steps[-1]).resting_on(table).leads(leads)]


def _describe_change(run: Run, change: Any) -> str:
    """Say what the feature does in the component where it moves most, and where else it does the same."""
    before, after = run.strength.sel(feature=change.feature, component=list(change.components))[[0, -1]].values.clip(0)
    verbs = np.select([after >= _CLEARLY * before, before >= _CLEARLY * after], ["grows", "weakens"], "turns")
    how, alike = verbs[0], list(compress(change.components, verbs == verbs[0]))
    where = listed([*alike[:2], "others"] if alike[2:] else alike)
    text = f"Feature {change.feature} ({change.label}) {how} in {where}"
    before, after = change.promotes_before, change.promotes_after
    if before and after and after[0] not in before:
        text += f", and promotes {after[0]!r} in place of {before[0]!r}"
    return text + "."
