"""What the fit shows: its quality, and which edges come and go."""

import numpy as np
import pandas as pd

from tdyn.findings.finding import Finding, counted, percent
from tdyn.inputs.probe.domains import domain_features
from tdyn.results.derived.counts import edges_by_domain
from tdyn.results.run import Run

LEAST_FEATURES = 5
"""The edges of a domain with fewer features than this are not described, because one feature would sway them."""
_GROUPS_NAMED = 5
_UNIDENTIFIED = {
    "constant": "Features that hardly vary, so that a component's mean absorbs them",
    "merged": "Features that always fired together or wrote alike, for which the first now stands",
    "together": "Features whose codes follow from each other, so that only their sum is known",
}


def describe_presence(run: Run) -> list[Finding]:
    return [
        _describe_fit(run).leads(),
        *_describe_added_steps(run),
        *_describe_turnover(run),
        *_describe_domains(run),
        *_describe_limits(run),
    ]


def _describe_fit(run: Run) -> Finding:
    steps, components, features = run.mask.shape
    density = float(run.mask.mean())
    text = (
        f"{features:,} features explain {1 - run.fvu:.0%} of the held-out variance of {components} components over "
        f"{counted(steps, 'checkpoint')}, and {1 - run.fvu_masked:.0%} if each component has only the features that "
        f"it holds, which are {density:.0%} of them on average."
    )
    sizes = {"features fitted": features, "components": components, "checkpoints": steps}
    shares = {"explained": 1 - run.fvu, "explained by those held": 1 - run.fvu_masked, "share held": density}
    return Finding.shown_in("quality", text).resting_on(sizes | {name: percent(each) for name, each in shares.items()})


def _describe_added_steps(run: Run) -> list[Finding]:
    if (until := run.about.get("features_until")) is None:
        return []
    fvu = run.fvu_by_step["fvu"]
    text = (
        f"The features were learned from the steps up to {until}, and later steps were added with the same ones. What "
        f"only those write has no feature: the unexplained variance goes from {fvu[until]:.0%} at step {until} to "
        f"{fvu.iloc[-1]:.0%} at step {fvu.index[-1]}."
    )
    table = fvu.map(percent).reset_index(name="unexplained")
    return [Finding.shown_in("quality", text).resting_on(table).leads()]


def _describe_limits(run: Run) -> list[Finding]:
    occupied, dropped = run.about["prior"]["occupied"], run.about["prior"]["dropped"]
    text = (
        f"The prior expects {occupied:,.0f} features to be held at first, and {dropped:,.0f} "
        "more with no limit on their number. That mostly reflects the threshold: judge the dictionary's size by "
        "FVU and coverage."
    )
    expected = {"held at first": occupied, "more with no limit": dropped}
    findings = [Finding.shown_in("quality", text).resting_on(expected)]
    for kind, rows in run.unidentified.groupby("kind"):
        named = "; ".join(", ".join(map(str, group)) for group in rows["features"].head(_GROUPS_NAMED))
        more = f"; and {len(rows) - _GROUPS_NAMED} more" if len(rows) > _GROUPS_NAMED else ""
        findings.append(Finding.shown_in("quality", f"{_UNIDENTIFIED[kind]}: {named}{more}.").resting_on(rows))
    return findings


def _describe_turnover(run: Run) -> list[Finding]:
    steps = run.about["steps"]
    changes = np.diff(run.mask.values.astype(np.int8), axis=0)
    if len(steps) > 1 and (run.strength == run.strength[0]).all():
        text = "Every checkpoint writes exactly the same, so the series shows nothing forming or changing."
        return [Finding.shown_in("model", text).leads()]
    if not changes.any():
        return [Finding.shown_in("model", "No edge switches on or off.")] if len(steps) > 1 else []
    busiest = int(np.abs(changes).sum((1, 2)).argmax())
    change = changes[busiest]
    component = run.layout.names[np.abs(change).sum(1).argmax()]
    text = (
        f"Between neighbouring checkpoints, the mask changes most from step {steps[busiest]} to {steps[busiest + 1]}: "
        f"{(change > 0).sum():,} edges switch on and {(change < 0).sum():,} off, "
        f"most of all in {component}."
    )
    table = pd.DataFrame({"from_step": steps[:-1], "to_step": steps[1:]})
    table = table.assign(switch_on=(changes > 0).sum((1, 2)), switch_off=(changes < 0).sum((1, 2)))
    return [Finding.shown_in("model", text, step=steps[busiest + 1]).resting_on(table)]


def _describe_domains(run: Run) -> list[Finding]:
    edges = edges_by_domain(run)
    counts = domain_features(run.domain_shares).sum()
    if len(edges) < 2 or len(counts) < 2:
        return []
    findings = []
    for domain in counts.index[counts >= LEAST_FEATURES]:
        held = edges[domain]
        sentence = (
            f"The {counts[domain]} features of {domain} hold {held.iloc[0]:,} edges at step {held.index[0]} and "
            f"{held.iloc[-1]:,} at step {held.index[-1]}"
        )
        if len(held) > 2 and held.diff().max() > 0:
            sentence += f"; their largest gain, {held.diff().max():,.0f}, comes at step {held.diff().idxmax()}"
        table = pd.DataFrame({"edges": held, "gain": held.diff().astype("Int64")}).reset_index()
        finding = Finding.shown_in("features", sentence + ".", domain=domain)
        findings.append(finding.resting_on({"domain": domain, "its_features": counts[domain]}, table))
    return findings
