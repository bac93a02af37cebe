"""What a run shows, in plain sentences."""

import numpy as np
import pandas as pd

from tdyn.results import Run

_LEAST_COVERAGE = 0.25
_LEAST_FEATURES = 5


def edges_by_domain(run: Run) -> pd.DataFrame:
    """[step, domain]: the edges of features that have over half their firing rate on the domain."""
    edges = run.mask.sum("component").to_pandas()
    return edges @ (run.domain_shares > 0.5).astype(int)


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
        f"The mask changes most from step {steps[busiest]} to {steps[busiest + 1]}: {(change > 0).sum():,} edges "
        f"switch on and {(change < 0).sum():,} off, most of all in {run.layout.names[np.abs(change).sum(1).argmax()]}."
    ]


def _describe_domains(run: Run) -> list[str]:
    edges, counts = edges_by_domain(run), (run.domain_shares > 0.5).sum()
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
        sentence += f". At the end, {(exact['verdict'] == 'used').sum()} of the {len(exact)} edges ablated are used"
    return sentence + _describe_leading_head(run.coverage.query("task == @task"), last) + "."


def _describe_leading_head(coverage: pd.DataFrame, last: int) -> str:
    heads = coverage[(coverage["step"] == last) & coverage["component"].str.contains(".H", regex=False)].dropna()
    if heads.empty:
        return ""
    head = heads.loc[heads["whole"].idxmax()]
    sentence = f". The head that matters most is {head['component']} (mean ablation costs {head['whole']:.2f})"
    if head["coverage"] < _LEAST_COVERAGE:
        return sentence + ", which the dictionary does not capture"
    history = coverage[coverage["component"] == head["component"]]
    onset = history["step"][history["effect"] >= head["effect"] / 2].min()
    sentence += f"; its present edges carry {head['coverage']:.0%} of that"
    # An onset means nothing if the head went unmeasured at an earlier checkpoint.
    if coverage["step"].nunique() > 1 and set(coverage["step"][coverage["step"] < onset]) <= set(history["step"]):
        sentence += f", and reach half their effect at step {onset}"
    return sentence


def _describe_forecast(run: Run) -> str:
    forecast = run.forecast
    was, coming = run.forecast_strength >= forecast.attrs["threshold"], forecast.isel(step=0)
    on, off = float((coming * ~was).sum()), float(((1 - coming) * was).sum())
    return (
        f"From step {forecast.attrs['cutoff']} to {int(coming['step'])}, about {on:,.0f} edges are forecast to switch "
        f"on and {off:,.0f} off (training measured in {forecast.attrs['exposure']})."
    )


def _describe_backtest(run: Run) -> str:
    score = run.scores.query("model == 'default'").iloc[0]
    return (
        f"Backtested on {score['cutoffs']} cutoff(s), the forecast has a Brier skill of "
        f"{score['skill_over_markov']:.2f} over the Markov chain and {score['skill_over_last_strength']:.2f} over "
        "last strength."
    )
