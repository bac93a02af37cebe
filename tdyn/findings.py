"""What a run shows, in plain sentences."""

import numpy as np
import pandas as pd

from tdyn.causal_findings import describe_interventions
from tdyn.domains import domain_features
from tdyn.forecast_findings import describe_forecasts
from tdyn.results import Run

_BIRTH_WAVES = 3
_LEAST_FEATURES = 5
_GROUPS_NAMED = 5
_UNIDENTIFIED = {
    "constant": "Features that hardly vary, so that a component's mean absorbs them",
    "merged": "Features that always fired together or wrote alike, for which the first now stands",
    "together": "Features whose codes follow from each other, so that only their sum is known",
}


def edges_by_domain(run: Run) -> pd.DataFrame:
    """[step, domain]: the edges of each domain's features."""
    return run.mask.sum("component").to_pandas() @ domain_features(run.domain_shares).astype(int)


def events_by_step(run: Run) -> pd.DataFrame:
    """[step, kind]: the count of events after the first checkpoint."""
    events = run.events[run.events["kind"] != "innate"]
    return events.groupby(["step", "kind"]).size().unstack(fill_value=0).reindex(run.about["steps"], fill_value=0)


def findings(run: Run) -> list[str]:
    sentences = []
    if run.has("fit"):
        sentences += [_describe_fit(run), *_describe_limits(run), *_describe_turnover(run), *_describe_domains(run)]
    if run.has("lineage"):
        sentences += _describe_lineage(run)
    if run.has("intervene"):
        sentences += describe_interventions(run)
    return sentences + describe_forecasts(run)


def _describe_fit(run: Run) -> str:
    steps, components, features = run.mask.shape
    return (
        f"{features:,} features explain {1 - run.fvu:.0%} of the held-out variance of {components} components over "
        f"{steps} checkpoint(s), and {1 - run.fvu_masked:.0%} with only the {float(run.mask.mean()):.0%} of edges "
        "that are present."
    )


def _describe_limits(run: Run) -> list[str]:
    prior, sentences = run.about["prior"], []
    if "dropped" in prior:
        sentences.append(
            f"The prior expects {prior['occupied']:,.0f} features to be held at first, and {prior['dropped']:,.0f} "
            "more with no limit on their number. That mostly reflects the threshold: judge the dictionary's size by "
            "FVU and coverage."
        )
    for kind, groups in run.unidentified.groupby("kind")["features"]:
        named = "; ".join(", ".join(map(str, group)) for group in groups.head(_GROUPS_NAMED))
        more = f"; and {len(groups) - _GROUPS_NAMED} more" if len(groups) > _GROUPS_NAMED else ""
        sentences.append(f"{_UNIDENTIFIED[kind]}: {named}{more}.")
    return sentences


def _describe_turnover(run: Run) -> list[str]:
    steps = run.about["steps"]
    changes = np.diff(run.mask.values.astype(np.int8), axis=0)
    if not changes.any():
        return ["No edge switches on or off."] if len(steps) > 1 else []
    busiest = int(np.abs(changes).sum((1, 2)).argmax())
    change = changes[busiest]
    return [
        f"Between neighbouring checkpoints, the mask changes most from step {steps[busiest]} to {steps[busiest + 1]}: "
        f"{(change > 0).sum():,} edges switch on and {(change < 0).sum():,} off, "
        f"most of all in {run.layout.names[np.abs(change).sum(1).argmax()]}."
    ]


def _describe_domains(run: Run) -> list[str]:
    edges, counts = edges_by_domain(run), domain_features(run.domain_shares).sum()
    if len(edges) < 2 or len(counts) < 2:
        return []
    sentences = []
    for domain in counts.index[counts >= _LEAST_FEATURES]:
        held = edges[domain]
        sentence = (
            f"The {counts[domain]} features of {domain} hold {held.iloc[0]:,} edges at step {held.index[0]} and "
            f"{held.iloc[-1]:,} at step {held.index[-1]}"
        )
        if len(held) > 2 and held.diff().max() > 0:
            sentence += f"; their largest gain, {held.diff().max():,.0f}, comes at step {held.diff().idxmax()}"
        sentences.append(sentence + ".")
    return sentences


def _describe_lineage(run: Run) -> list[str]:
    events, held = run.events[run.events["kind"] != "innate"], run.features[run.features["held"]]
    innate = f"{len(run.events) - len(events):,} features are held from the first checkpoint"
    if events.empty:
        return [innate + (", and none has an event after it." if len(run.about["steps"]) > 1 else ".")]
    counts = ", ".join(f"{count:,} {kind}" for kind, count in events["kind"].value_counts().items())
    sentences = [f"{innate}. The events after it are: {counts}."]
    if "token_id" not in run.tokens:
        sentences.append("The activations came without `tokens`, so what token identity gives can count as a birth.")
    births = events[events["kind"] == "birth"]
    for step, born in births.groupby("step"):
        if step in births["step"].value_counts().index[:_BIRTH_WAVES]:
            homes = born["components"].explode().value_counts()
            sentences.append(
                f"{len(born):,} feature(s) are born at step {step}; {homes.index[0]} takes {homes.iloc[0]:,}."
            )
    sentence = (
        f"{events['recurs_half'].mean():.0%} of these events recur at half the threshold, and "
        f"{events['recurs_double'].mean():.0%} at double"
    )
    if events["recurs_seed"].notna().all():
        sentence += (
            f". Under a second seed, {held['recurs_seed'].mean():.0%} of the features recur, and "
            f"{events['recurs_seed'].mean():.0%} of the events"
        )
    return [*sentences, sentence + "."]
