"""What a run's forecasts and backtest show, in plain sentences."""

import pandas as pd

from tdyn.findings.finding import Finding, counted
from tdyn.results.run import Run

_LEAST_SWITCHES = 50
_OUTCOMES_TOLD = 3
_CASES = {
    "mix_change": "After a change of mix",
    "other_documents": "With outcomes measured on other documents",
    "early_to_late": "From the first third of the steps to the last checkpoint",
}


def describe_forecasts(run: Run) -> list[Finding]:
    """How the forecast did leads or, if that is not known yet, what it says."""
    scored = _describe_outcomes(run)[::-1], _describe_backtest(run) if run.has("backtest") else []
    parts = [*scored, _describe_forecast(run) if run.has("forecast") else []]
    leading = {each[0] for each in (scored if any(scored) else parts) if each}
    return [Finding.shown_in("forecasts", text).leads(text in leading) for each in parts for text in each]


def _describe_forecast(run: Run) -> list[str]:
    about, plans = run.forecast.attrs, run.plan_comparison
    own, *others = plans[plans["step"] == plans["step"].iloc[0]].itertuples()
    source = about["exposure_source"]
    basis = "no exposure is known, so from steps alone" if source == "steps alone" else f"by {about['exposure']}"
    basis += f", from {source}" if source not in ("steps alone", about["exposure"]) else ""
    sentences = [
        f"From step {about['cutoff']} to {own.step}, about {own.switch_on:,.0f} edges are forecast to measure newly "
        f"above the threshold, and {own.switch_off:,.0f} newly below ({basis})."
    ]
    if not about["learned"]:
        steps = ", ".join(map(str, about["from_prior"]))
        sentences.append(
            "The series is too short to learn from, or has too few moving edges, so this is the prior's forecast "
            f"(step {steps})."
        )
        if others:
            sentences.append("The prior's forecast follows the amount of training in a plan, but not its mix.")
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


def _judged(scores: pd.DataFrame) -> pd.DataFrame:
    """The default model's rows that have enough switches to judge by."""
    default = scores[scores["model"] == "default"]
    return default[default["switches"] >= _LEAST_SWITCHES] if len(default) else default


def _describe_outcomes(run: Run) -> list[str]:
    sentences = []
    for _, score in run.outcome_scores.query("model == 'default'").tail(_OUTCOMES_TOLD).iterrows():
        verdict = f"had a Brier skill of {_interval(score, 'skill_over_last_strength')} over last strength"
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
        sentence += f" At {(~learned).sum()} of them the series had too little to learn from, so it was the prior's."
    sentences = [sentence]
    for _, case in _judged(run.case_scores).drop_duplicates("case").iterrows():
        if case["case"] in _CASES:
            skill = _interval(case, "skill_over_last_strength")
            sentences.append(f"{_CASES[case['case']]}, the forecast's skill over last strength is {skill}.")
    gains = [f"{row.input} {row.skill:.2f} ({row.walk_skill:.2f})" for row in run.input_gains.itertuples()]
    if gains:
        sentences.append(f"The skill that each input adds in turn (and adds on a random walk): {', '.join(gains)}.")
    return sentences
