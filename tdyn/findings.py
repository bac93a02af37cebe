"""What a run shows, in plain sentences."""

import numpy as np
import pandas as pd

from tdyn.domains import domain_features
from tdyn.results import Run

_LEAST_COVERAGE = 0.25
_LEAST_FEATURES = 5
_LEAST_SWITCHES = 50
_TOO_FEW = "from last strength alone: the history has too few switches to learn more"


def edges_by_domain(run: Run) -> pd.DataFrame:
    """[step, domain]: the edges of each domain's features."""
    return run.mask.sum("component").to_pandas() @ domain_features(run.domain_shares).astype(int)


def findings(run: Run) -> list[str]:
    sentences = []
    if run.has("fit"):
        sentences += [_describe_fit(run), *_describe_turnover(run), *_describe_domains(run)]
    if run.has("intervene"):
        sentences += [_describe_task(run, task) for task in run.losses["task"].unique()]
    if run.has("forecast"):
        sentences.append(_describe_forecast(run))
    if run.has("backtest"):
        sentences.append(_describe_backtest(run))
    return sentences


def _describe_fit(run: Run) -> str:
    steps, components, features = run.mask.shape
    return (
        f"{features:,} features explain {1 - run.fvu:.0%} of the held-out variance of {components} components over "
        f"{steps} checkpoint(s), and {1 - run.fvu_masked:.0%} with only the {float(run.mask.mean()):.0%} of edges "
        "that are present."
    )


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


def _describe_task(run: Run, task: str) -> str:
    loss = run.losses.query("task == @task").set_index("step")["loss"]
    first, last = loss.index[0], loss.index[-1]
    sentence = f"{task} is {loss[last]:.2f} at step {last}"
    if len(loss) > 1:
        sentence += f", from {loss[first]:.2f} at step {first}"
    if len(loss) > 2 and loss[last] < 0.9 * loss[first]:
        far = loss.index[loss > loss[last] + 0.1 * (loss[first] - loss[last])][-1]
        sentence += f", with nine tenths of that fall made by step {loss.index[loss.index > far][0]}"
    exact = run.effects.query("task == @task and step == @last and method == 'exact'")
    if len(exact):
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in exact["verdict"].value_counts().items())
        sentence += f". At the end, its {len(exact)} most promising edges are: {verdicts}"
    return sentence + describe_leading_head(run.coverage.query("task == @task")) + "."


def describe_leading_head(coverage: pd.DataFrame) -> str:
    """From one task's coverage."""
    heads = coverage[coverage["component"].str.contains(".H", regex=False)]
    heads = heads[heads["step"] == coverage["step"].max()].dropna()
    if heads.empty:
        return ""
    head = heads.loc[heads["whole"].idxmax()]
    sentence = f". Of the heads ablated, {head['component']} matters most (mean ablation costs {head['whole']:.2f})"
    if head["coverage"] < _LEAST_COVERAGE:
        return sentence + ", and the dictionary does not capture it"
    sentence += f"; its present edges carry {head['coverage']:.0%} of that"
    history = coverage[coverage["component"] == head["component"]]
    onset = history["step"][history["effect"] >= head["effect"] / 2].min()
    before = history[history["step"] < onset]
    if onset == coverage["step"].min():
        return sentence + (", and have half their effect from the first checkpoint" if len(history) > 1 else "")
    # There is no onset to claim if, earlier, the head went unmeasured or mattered without being captured.
    unmeasured = len(before) < coverage["step"][coverage["step"] < onset].nunique()
    uncaptured = (before["whole"] >= head["effect"] / 2) & (before["effect"] < _LEAST_COVERAGE * before["whole"])
    return sentence if unmeasured or uncaptured.any() else sentence + f", and reach half their effect at step {onset}"


def _describe_forecast(run: Run) -> str:
    forecast = run.forecast
    was, coming = run.forecast_strength >= forecast.attrs["threshold"], forecast.isel(step=0)
    on, off = float((coming * ~was).sum()), float(((1 - coming) * was).sum())
    basis = f"exposure in {forecast.attrs['exposure']}" if forecast.attrs["learned"] else _TOO_FEW
    return (
        f"From step {forecast.attrs['cutoff']} to {int(coming['step'])}, about {on:,.0f} edges are forecast to measure "
        f"newly above the threshold, and {off:,.0f} newly below ({basis})."
    )


def _describe_backtest(run: Run) -> str:
    score, predictions = run.scores.query("model == 'default'").iloc[0], run.predictions
    switches = int((predictions["was"] != predictions["outcome"]).sum())
    sentence = f"Backtested on {score['cutoffs']} cutoff(s) with {switches:,} switches, the forecast "
    if switches < _LEAST_SWITCHES:
        return sentence + "cannot be judged."
    sentence += f"has a Brier skill of {score['skill_over_markov']:.2f} over the Markov chain"
    if not predictions["learned"].any():
        return sentence + f" ({_TOO_FEW})."
    return sentence + f" and {score['skill_over_last_strength']:.2f} over last strength."
