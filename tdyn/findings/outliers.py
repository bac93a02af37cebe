"""What was done about outlying writes."""

import pandas as pd

from tdyn.findings.finding import Finding, counted, percent
from tdyn.results.run import Run

_LEADING_SHARE = 0.1
"""Sinks are at most about a twentieth of the tokens. Where more are limited than this share, a reader must know."""


def describe_outliers(run: Run) -> list[Finding]:
    findings = []
    if sinks := run.about["sinks"]:
        text = f"The fit leaves out {counted(sinks, 'token')} at every checkpoint, as attention sinks at some."
        findings.append(Finding.shown_in("quality", text).resting_on({"tokens left out": sinks}))
    limited = run.about.get("limited", {"tokens": [0]})
    if most := max(limited["tokens"]):
        index = limited["tokens"].index(most)
        component = max(limited["components"], key=lambda name: limited["components"][name][index])
        share = most / len(run.tokens)
        text = (
            f"Outlying writes are scaled down where they occur, and their tokens are kept. Step "
            f"{run.about['steps'][index]} has the most: {counted(most, 'token')} ({share:.2%}), "
            f"{limited['components'][component][index]:,} of them in {component}."
        )
        table = pd.DataFrame({"step": run.about["steps"], "tokens_limited": limited["tokens"]})
        table["share"] = (table["tokens_limited"] / len(run.tokens)).map(percent)
        table[f"in {component}"] = limited["components"][component]
        findings.append(Finding.shown_in("quality", text).resting_on(table).leads(share > _LEADING_SHARE))
    return findings
