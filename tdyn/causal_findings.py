"""What the interventions show, in plain sentences."""

import pandas as pd

from tdyn.results import Run


def describe_interventions(run: Run) -> list[str]:
    sentences = [_describe_task(run, task) for task in run.losses["task"].unique()]
    return sentences + _describe_domain_use(run.domain_effects) + _describe_audit(run)


def _describe_task(run: Run, task: str) -> str:
    losses = run.losses.query("task == @task").set_index("step")
    last = losses.index[-1]
    sentence = (
        _describe_loss(task, losses["loss"]) if losses["accuracy"].isna().all() else _describe_pairs(task, losses)
    )
    exact = run.effects.query("task == @task and step == @last and method == 'exact' and not audit")
    if len(exact):
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in exact["verdict"].value_counts().items())
        sentence += f". At the end, its {len(exact)} most promising edges are: {verdicts}"
    if pd.notna(recovered := losses["recovered"][last]):
        sentence += f". The masked reconstruction, spliced in, recovers {recovered:.0%} of what the components give"
    return sentence + describe_leading_head(run.onsets.query("task == @task"), losses.index) + "."


def _describe_loss(task: str, loss: pd.Series) -> str:
    first, last = loss.index[0], loss.index[-1]
    sentence = f"{task} is {loss[last]:.2f} at step {last}"
    if len(loss) > 1:
        sentence += f", from {loss[first]:.2f} at step {first}"
    if len(loss) > 2 and 0 < loss[last] < 0.9 * loss[first]:
        far = loss.index[loss > loss[last] + 0.1 * (loss[first] - loss[last])][-1]
        sentence += f", with nine tenths of that fall made by step {loss.index[loss.index > far][0]}"
    return sentence


def _describe_pairs(task: str, losses: pd.DataFrame) -> str:
    accuracy = losses["accuracy"]
    sentence = f"Accuracy on {task} is {accuracy.iloc[-1]:.1%} at step {accuracy.index[-1]}"
    return sentence + (f", from {accuracy.iloc[0]:.1%} at step {accuracy.index[0]}" if len(accuracy) > 1 else "")


def describe_leading_head(onsets: pd.DataFrame, steps: pd.Index) -> str:
    """From one task's onsets."""
    heads = onsets[onsets["component"].str.contains(".H", regex=False) & onsets["coverage"].notna()]
    if heads.empty:
        return ""
    head = heads.loc[heads["whole"].idxmax()]
    sentence = f". Of the heads ablated, {head['component']} matters most (ablating it costs {head['whole']:.3g})"
    if not head["captured"]:
        return sentence + ", and the dictionary does not capture it"
    sentence += f"; its present edges carry {head['coverage']:.0%} of that"
    if pd.isna(head["onset"]) or len(steps) == 1:
        return sentence
    if head["onset"] == steps[0]:
        return sentence + ", and have half their effect from the first checkpoint"
    return sentence + f", and reach half their effect at step {head['onset']}"


def _describe_domain_use(effects: pd.DataFrame) -> list[str]:
    sentences = []
    for task, history in effects[effects["features"] > 0].groupby("task"):
        last, peak = history.iloc[-1], history.loc[history["effect"].idxmax()]
        state = {"used": "are used", "idle": "are idle", "undecided": "may or may not be used"}[last["verdict"]]
        sentence = (
            f"Together, the {last['features']} features of {last['domain']} present at step {last['step']} {state}: "
            f"removing them costs {last['effect']:.3g} on {task}"
        )
        fallen = last["high"] < peak["low"]
        sentences.append(sentence + (f", down from {peak['effect']:.3g} at step {peak['step']}." if fallen else "."))
    return sentences


def _describe_audit(run: Run) -> list[str]:
    if run.audit.empty:
        return []
    return [
        f"Of {run.audit['audited'].sum():,} random edges that the screen called idle, {run.audit['wrong'].sum():,} had "
        "an effect beyond the floor when ablated exactly on other text."
    ]
