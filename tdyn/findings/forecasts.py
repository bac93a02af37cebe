"""What a run's forecasts and backtest show, in plain sentences."""

import pandas as pd

from tdyn.findings.finding import Finding, counted
from tdyn.findings.onsets import describe_onset_forecast, describe_onset_scores
from tdyn.results.run import Run
from tdyn.run_folder.pieces.forecasts import NO_WEIGHTS

_LEAST_SWITCHES = 50
"""A skill is not quoted from fewer switches than this, because it would be mostly chance."""
_LEAST_CUTOFFS = 8
"""Skill differs much between cutoffs, and resampling fewer than this understates that."""
_OUTCOMES_TOLD = 3
_CASES = {
    "mix_change": "After a change of mix",
    "other_documents": "With outcomes measured on other documents",
    "early_to_late": "From the first third of the steps to the last checkpoint",
}


def describe_forecasts(run: Run) -> list[Finding]:
    """Lead with how the forecasts did or, if that is not known yet, with what the latest one says."""
    outcomes = _describe_outcomes(run)[::-1]
    backtest = _describe_backtest(run) if run.has("backtest") else []
    forecast = _describe_forecast(run) if run.has("forecast") else []
    expected, others = describe_onset_forecast(run) if run.has("forecast") else ([], [])
    leading = expected[:1] + (outcomes[:1] + backtest[:1] or forecast[:1])
    sentences = expected + outcomes + backtest + describe_onset_scores(run) + forecast + others
    return [Finding.shown_in("forecasts", text).leads(text in leading) for text in sentences]


def _describe_forecast(run: Run) -> list[str]:
    about = run.forecast.attrs
    plans = run.plan_comparison
    default, *others = plans[plans["step"] == plans["step"].iloc[0]].itertuples()
    basis = f"by {about['exposure']}, from {about['exposure_source']}"
    if about["exposure_source"] == "steps alone":
        basis = "no exposure is known, so from steps alone"
    sentences = [
        f"From step {about['cutoff']} to {default.step}, about {default.switch_on:,.0f} edges are forecast to measure "
        f"newly above the threshold, and {default.switch_off:,.0f} newly below ({basis})."
    ]
    for stand_in, steps in (
        ("the prior's forecast", about["from_prior"]),
        ("last strength", about.get("from_last_strength")),
    ):
        if steps:
            sentences.append(
                f"The series is too short to learn from, or has too few moving edges, so this is {stand_in} "
                f"(step {', '.join(map(str, steps))})."
            )
    if others and not about["learned"]:
        sentences.append("Such a forecast hardly follows a plan's mix, so it says little of how plans differ.")
    if reason := about.get("no_look_ahead"):
        sentences.append(f"The forecast has no look-ahead, and uses the history and the exposure alone: {reason}.")
    novelty = run.novelty.isel(step=0).to_series().dropna()
    if novelty.any():
        sentences.append(
            f"{novelty.idxmax()} is expected to write most that is new: its FVU should rise by {novelty.max():.3f}."
        )
    sentences += [
        f"Under the plan {plan.plan}, {plan.switch_on:,.0f} edges switch on and {plan.switch_off:,.0f} off."
        for plan in others
    ]
    if about["learned"] and (far := about["extrapolated"]):
        sentences.append(f"From step {far[0]} on, the forecast reaches further than any transition it learned from.")
    if left_out := about["pilots_left_out"]:
        sentences.append(f"{left_out} pilot(s) were left out: they had not branched from this series by the cutoff.")
    return sentences


def _interval(row: pd.Series, name: str) -> str:
    return f"{row[name]:.2f} ({row[name + '_low']:.2f} to {row[name + '_high']:.2f})"


def _describe_outcomes(run: Run) -> list[str]:
    sentences = []
    for _, score in run.outcome_scores.query("model == 'default'").tail(_OUTCOMES_TOLD).iterrows():
        verdict = f"had a Brier skill of {_interval(score, 'skill_over_last_strength')} over last strength"
        verdict += ", with an interval that is too narrow because it is of one cutoff"
        if score["switches"] < _LEAST_SWITCHES:
            verdict = f"cannot be judged on {score['switches']} switches"
        sentences.append(f"The stored forecast {score['forecast']}, of step {score['step']}, {verdict}.")
    return sentences


def _describe_backtest(run: Run) -> list[str]:
    if run.scores.empty:
        return ["No feature fires often enough to be backtested."]
    score = run.scores.query("model == 'default'").iloc[0]
    start = f"Backtested on {counted(score['cutoffs'], 'cutoff')} with {score['switches']:,} switches, the forecast"
    if score["switches"] < _LEAST_SWITCHES:
        return [f"{start} cannot be judged."]
    sentence = (
        f"{start} of the next checkpoint has a Brier skill of {_interval(score, 'skill_over_last_strength')} over last "
        f"strength and {score['skill_over_markov']:.2f} over the Markov chain, and a calibration error of "
        f"{score['calibration_error']:.3f}."
    )
    learned = run.predictions.query("horizon == 1").groupby("cutoff")["learned"].first()
    if not learned.all():
        sentence += f" At {(~learned).sum()} of them the series had too little to learn from, so it was that baseline."
    if score["cutoffs"] < _LEAST_CUTOFFS:
        sentence += " With so few cutoffs the interval is too narrow."
    gains = ", ".join(f"{row.input} {row.skill:.2f} ({row.walk_skill:.2f})" for row in run.input_gains.itertuples())
    return [
        sentence,
        *_describe_cases(run.case_scores),
        f"The skill that each input adds in turn (and adds on a random walk): {gains}.",
        *_describe_weights(run),
    ]


def _describe_weights(run: Run) -> list[str]:
    """If the weights add to the history and the exposure, those are no closed description of training."""
    rows = run.predictions.query("horizon == 1")
    if NO_WEIGHTS not in rows or rows[NO_WEIGHTS].equals(rows["probability"]):
        return []
    gain = run.input_gains.set_index("input").loc["weights"]
    verdict = "are not a closed description of training" if gain["skill_low"] > 0 else "are not shown to miss anything"
    return [
        f"A look-ahead from the weights adds a skill of {_interval(gain, 'skill')}, so the strengths and the "
        f"exposure {verdict}."
    ]


def _describe_cases(scores: pd.DataFrame) -> list[str]:
    """Quote each case at its shortest horizon that has enough switches to judge by."""
    judged = scores[(scores["model"] == "default") & (scores["switches"] >= _LEAST_SWITCHES)]
    sentences = []
    for _, score in judged[judged["case"].isin(_CASES)].drop_duplicates("case").iterrows():
        skill = _interval(score, "skill_over_last_strength")
        sentences.append(f"{_CASES[score['case']]}, the forecast's skill over last strength is {skill}.")
    return sentences
