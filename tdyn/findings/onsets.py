"""Which roles are forecast to form, and how such forecasts did, in plain sentences."""

from typing import Any

from tdyn.findings.finding import counted
from tdyn.interpret.views import listed
from tdyn.results.run import Run
from tdyn.run_folder.pieces.forecasts import OWN_PLAN

_WORTH_TELLING = 0.25
"""A role that is less likely than this under every plan is only counted, unless it is seen to be growing."""
_BASES = {
    "pilots": "by the pilots",
    "extrapolation": "an extrapolation of its growth, with no pilot to go by",
    "base rate": "a base rate, with nothing to go by",
}


def describe_onset_forecast(run: Run) -> tuple[list[str], list[str]]:
    """Give the sentences on the roles that are expected under the exposure's own plan, and then the others."""
    table = run.onset_forecast
    by_view = table.groupby("view")
    told = by_view["step"].transform("count").gt(0) | (by_view["probability"].transform("max") >= _WORTH_TELLING)
    is_expected = (table["plan"] == OWN_PLAN) & (table["probability"] >= _WORTH_TELLING) & table["step"].notna()
    expected = table[is_expected].sort_values("probability", ascending=False)
    others = list(map(_describe, table[told & ~is_expected].itertuples()))
    if unknown := [f"`{view}`" for view in table["view"][~told & (table["basis"] == "base rate")].unique()]:
        others.append(
            f"No role {listed(unknown, 'or')} has formed or is growing, and no pilot shows one forming. "
            "One may still come."
        )
    return list(map(_describe, expected.itertuples())), others


def _describe(row: Any) -> str:
    plan = "The" if row.plan == OWN_PLAN else f"Under the plan {row.plan}, the"
    sentence = (
        f"{plan} role `{row.view}` forms by step {row.by} with probability {row.probability:.2f} ({_BASES[row.basis]})."
    )
    if row.components:
        sentence += (
            f" If it forms, that is near step {row.step:.0f} ({row.low:.0f} to {row.high:.0f}), likeliest in "
            f"{listed(row.components, 'or')}."
        )
    return sentence + (f" It is driven by training on {listed(row.domains)}." if row.domains else "")


def describe_onset_scores(run: Run) -> list[str]:
    sentences = []
    for score in run.onset_scores.itertuples():
        if score.onsets or score.false_alarms:
            sentence = (
                f"Of {counted(score.forecasts, f'{score.of} onset forecast')}, {score.onsets} were of a role that went "
                f"on to form, and {score.foreseen} of those foresaw it, with "
                f"{counted(score.false_alarms, 'false alarm')}."
            )
            sentences.append(sentence)
    return sentences
