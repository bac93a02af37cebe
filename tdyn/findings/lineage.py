"""What was born, where and when."""

import pandas as pd

from tdyn.findings.finding import Finding, counted
from tdyn.results.run import Run

_BIRTH_WAVES = 3
"""This many of the steps with the most births are named."""


def describe_lineage(run: Run) -> list[Finding]:
    if not run.untraced:
        return _describe_events(run)
    steps = ", ".join(map(str, run.untraced))
    text = f"Lineage did not read these steps together with the one before, so their events are not known: {steps}."
    return [*(_describe_events(run) if len(run.events) else []), Finding.shown_in("timeline", text).leads()]


def _describe_events(run: Run) -> list[Finding]:
    events = run.events[run.events["kind"] != "innate"]
    innate = f"{len(run.events) - len(events):,} features are held from the first checkpoint"
    if run.about["steps"][0] in run.untraced:
        innate = "What the first checkpoint holds was not traced"
    if events.empty:
        ending = ", and none has an event after it." if run.about["steps"][1:] and not run.untraced else "."
        return [Finding.shown_in("timeline", innate + ending).leads()]
    counts = ", ".join(f"{count:,} {kind}" for kind, count in events["kind"].value_counts().items())
    births = events[events["kind"] == "birth"]
    findings = [
        *_describe_births(births),
        Finding.shown_in("timeline", f"{innate}. The events after it are: {counts}."),
    ]
    if "token_id" not in run.tokens:
        text = "The activations came without `tokens`, so what token identity gives can count as a birth."
        findings.append(Finding.shown_in("timeline", text).leads())
    return [*findings, Finding.shown_in("quality", _describe_recurrence(events, run.features[run.features["held"]]))]


def _describe_births(births: pd.DataFrame) -> list[Finding]:
    if births.empty:
        return []
    waves = []
    for step in sorted(births["step"].value_counts().index[:_BIRTH_WAVES]):
        born = births[births["step"] == step]
        homes = born["components"].explode().value_counts()
        waves.append(f"{len(born):,} at step {step} ({homes.iloc[0]:,} of them in {homes.index[0]})")
    text = f"Training brings {counted(len(births), 'birth')}, most of all: {'; '.join(waves)}."
    if births["recurs_seed"].notna().all():
        text += f" Of all births, {births['recurs_seed'].mean():.0%} recur in a second dictionary."
    return [Finding.shown_in("features", text, event="birth")]


def _describe_recurrence(events: pd.DataFrame, held: pd.DataFrame) -> str:
    sentence = (
        f"{events['recurs_half'].mean():.0%} of the events recur at half the threshold, and "
        f"{events['recurs_double'].mean():.0%} at double"
    )
    if events["recurs_seed"].notna().all():
        one_to_one = f" ({held['recurs_one_to_one'].mean():.0%} one to one)" if "recurs_one_to_one" in held else ""
        sentence += (
            f". Under a second seed, {held['recurs_seed'].mean():.0%} of the features recur{one_to_one}, and "
            f"{events['recurs_seed'].mean():.0%} of the events"
        )
    return sentence + "."
