"""What was born, where and when."""

import pandas as pd

from tdyn.findings.finding import Finding, counted, percent
from tdyn.results.run import Run

_BIRTH_WAVES = 3
"""This many of the steps with the most births are named."""


def describe_lineage(run: Run) -> list[Finding]:
    if not run.untraced:
        return _describe_events(run)
    steps = ", ".join(map(str, run.untraced))
    text = f"Lineage did not read these steps together with the one before, so their events are not known: {steps}."
    finding = Finding.shown_in("timeline", text).resting_on({"steps not traced": tuple(run.untraced)})
    return [*(_describe_events(run) if len(run.events) else []), finding.leads()]


def _describe_events(run: Run) -> list[Finding]:
    events = run.events[run.events["kind"] != "innate"]
    kinds = run.events["kind"].value_counts().to_dict() or {"innate": 0}
    innate = f"{len(run.events) - len(events):,} features are held from the first checkpoint"
    if run.about["steps"][0] in run.untraced:
        innate = "What the first checkpoint holds was not traced"
    if events.empty:
        ending = ", and none has an event after it." if run.about["steps"][1:] and not run.untraced else "."
        return [Finding.shown_in("timeline", innate + ending).resting_on(kinds).leads()]
    counts = ", ".join(f"{count:,} {kind}" for kind, count in events["kind"].value_counts().items())
    births = events[events["kind"] == "birth"]
    findings = [
        *_describe_births(births),
        Finding.shown_in("timeline", f"{innate}. The events after it are: {counts}.").resting_on(kinds),
    ]
    if "token_id" not in run.tokens:
        text = "The activations came without `tokens`, so what token identity gives can count as a birth."
        findings.append(Finding.shown_in("timeline", text).leads())
    return [*findings, _describe_recurrence(events, run.features[run.features["held"]])]


def _describe_births(births: pd.DataFrame) -> list[Finding]:
    if births.empty:
        return []
    rows = []
    for step, born in births.groupby("step"):
        homes = born["components"].explode().value_counts()
        rows.append((step, len(born), homes.index[0], homes.iloc[0]))
    by_step = pd.DataFrame(rows, columns=["step", "births", "commonest_component", "births_there"])
    largest = by_step.nlargest(_BIRTH_WAVES, "births").sort_index().itertuples(index=False)
    waves = [f"{count:,} at step {step} ({there:,} of them in {home})" for step, count, home, there in largest]
    text = f"Training brings {counted(len(births), 'birth')}, most of all: {'; '.join(waves)}."
    totals: dict[str, object] = {"births": len(births), "features born": births["feature"].nunique()}
    if births["recurs_seed"].notna().all():
        totals["births that recur"] = percent(births["recurs_seed"].mean())
        text += f" Of all births, {births['recurs_seed'].mean():.0%} recur in a second dictionary."
    return [Finding.shown_in("features", text, event="birth").resting_on(totals, by_step)]


def _describe_recurrence(events: pd.DataFrame, held: pd.DataFrame) -> Finding:
    half, double = events["recurs_half"].mean(), events["recurs_double"].mean()
    shares = {"events at half the threshold": half, "events at double": double}
    sentence = f"{half:.0%} of the events recur at half the threshold, and {double:.0%} at double"
    if events["recurs_seed"].notna().all():
        shares["events under a second seed"] = of_events = events["recurs_seed"].mean()
        shares["features under a second seed"] = of_features = held["recurs_seed"].mean()
        sentence += f". Under a second seed, {of_features:.0%} of the features recur"
        if "recurs_one_to_one" in held:
            shares["features one to one"] = one_to_one = held["recurs_one_to_one"].mean()
            sentence += f" ({one_to_one:.0%} one to one)"
        sentence += f", and {of_events:.0%} of the events"
    table = pd.DataFrame({"what": list(shares), "share that recurs": map(percent, shares.values())})
    return Finding.shown_in("quality", sentence + ".").resting_on(table)
