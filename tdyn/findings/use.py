"""What the interventions show, in plain sentences."""

import pandas as pd

from tdyn.findings.finding import Finding, counted, percent
from tdyn.results.run import Run

_LEADING_HEADS, _EDGES_SHOWN = 2, 5


def describe_heads(run: Run) -> list[Finding]:
    """Name the head that matters most for each task. The heads whose ablation costs the most lead."""
    steps = pd.Index(run.losses["step"].unique())
    named = set()
    findings: list[Finding] = []
    heads = run.onsets[run.onsets["component"].str.contains(".H", regex=False) & run.onsets["coverage"].notna()]
    for _, head in heads.sort_values("whole", ascending=False).drop_duplicates("task").iterrows():
        of_pairs = run.losses["accuracy"][run.losses["task"] == head["task"]].notna().any()
        text = describe_head(head, steps, of_pairs)
        births = {}
        if run.has("lineage") and pd.notna(head["onset"]):
            births = _births_around(run, head["component"], steps, steps.get_loc(head["onset"]))
        if born := births.get("births"):
            text += f" From step {births['from_step']} to {births['to_step']}, it has {counted(born, 'birth')}."
        own = run.coverage[(run.coverage["task"] == head["task"]) & (run.coverage["component"] == head["component"])]
        finding = Finding.shown_in("use", text, task=head["task"]).resting_on(births, coverage_table(own))
        findings.append(finding.leads(len(findings) < _LEADING_HEADS and head["component"] not in named))
        named.add(head["component"])
    return findings


def coverage_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Put rows of `Run.coverage` or `Run.onsets` in a reader's words."""
    table = rows.filter(["task", "component", "step", "whole", "effect", "low", "high", "coverage", "onset"])
    table = table.assign(coverage=table["coverage"].map(percent, na_action="ignore"))
    return table.rename(columns={"whole": "ablated whole", "effect": "its features removed", "onset": "onset of use"})


def loss_course(run: Run, task: str) -> pd.DataFrame:
    rows = run.losses.loc[run.losses["task"] == task, ["task", "step", "loss", "low", "high", "accuracy", "recovered"]]
    shares = {name: rows[name].map(percent, na_action="ignore") for name in ("accuracy", "recovered")}
    return rows.assign(**shares).dropna(axis=1, how="all")


def describe_head(head: pd.Series, steps: pd.Index, of_pairs: bool) -> str:
    """Describe a head from its row of `Run.onsets`. `of_pairs` says whether the task is of minimal pairs."""
    sentence = (
        f"{head['component']} matters most for {head['task']}, of the heads with a clear effect: without it, "
        f"{'the margin falls' if of_pairs else 'the loss rises'} by {head['whole']:.3g} at step {steps[-1]}."
    )
    if not head["captured"]:
        return sentence + " The dictionary does not capture it."
    sentence += f" The features that it holds carry {head['coverage']:.0%} of that."
    if pd.isna(head["onset"]) or len(steps) == 1:
        return sentence
    if head["onset"] == steps[0]:
        return sentence + " They have half their effect from the first checkpoint."
    return sentence + f" The onset of their use, when they reach half their effect, is step {head['onset']}."


def _births_around(run: Run, component: str, steps: pd.Index, onset: int) -> dict[str, int]:
    before, after = steps[max(onset - 2, 0)], steps[min(onset + 1, len(steps) - 1)]
    births = run.events.query("kind == 'birth' and @before < step <= @after")
    born = sum(component in components for components in births["components"])
    return {"from_step": before, "to_step": after, "births": born}


def describe_use(run: Run) -> list[Finding]:
    tasks = [_describe_task(run, task) for task in run.losses["task"].unique()]
    return [*_describe_verdicts(run.effects), *tasks, *_describe_domain_use(run.domain_effects), *_describe_audit(run)]


def _describe_verdicts(effects: pd.DataFrame) -> list[Finding]:
    exact = effects[(effects["method"] == "exact") & ~effects["audit"]]
    if exact.empty:
        return []
    used = exact[exact["verdict"] == "used"]
    counts = {"exact ablations": len(exact), "used": len(used)}
    text = f"Of {len(exact):,} exact ablations of promising edges, {len(used):,} show that the edge is used"
    if used.empty:
        return [Finding.shown_in("use", text + ".").resting_on(counts)]
    leading = used.nlargest(_EDGES_SHOWN, "effect")[["feature", "component", "task", "step", "effect", "low", "high"]]
    largest = leading.iloc[0]
    text += (
        f". The largest effect is that of feature {largest['feature']} in {largest['component']}: "
        f"{largest['effect']:.3g} on {largest['task']} at step {largest['step']}."
    )
    return [Finding.shown_in("features", text, feature=largest["feature"]).resting_on(counts, leading)]


def _describe_task(run: Run, task: str) -> Finding:
    losses = run.losses.query("task == @task").set_index("step")
    last = losses.index[-1]
    of_pairs = losses["accuracy"].notna().any()
    sentence = _describe_pairs(task, losses) if of_pairs else _describe_loss(task, losses["loss"])
    exact = run.effects.query("task == @task and step == @last and method == 'exact' and not audit")
    counts = exact["verdict"].value_counts().to_dict()
    if len(exact):
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        sentence += f". At the end, its {len(exact)} most promising edges are: {verdicts}"
    if pd.notna(recovered := losses["recovered"][last]):
        sentence += f". The masked reconstruction, spliced in, recovers {recovered:.0%} of what the components give"
    finding = Finding.shown_in("use", sentence + ".", task=task)
    return finding.resting_on({"edges ablated at the end": len(exact)} | counts, loss_course(run, task))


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


def _describe_domain_use(effects: pd.DataFrame) -> list[Finding]:
    findings = []
    for task, history in effects[effects["features"] > 0].groupby("task"):
        last = history.iloc[-1]
        peak = history.loc[history["effect"].idxmax()]
        state = {"used": "are used", "idle": "are idle", "undecided": "may or may not be used"}[last["verdict"]]
        sentence = (
            f"Together, the {last['features']} features of {last['domain']} present at step {last['step']} {state}: "
            f"removing them costs {last['effect']:.3g} on {task}"
        )
        fallen = last["high"] < peak["low"]
        sentence += f", down from {peak['effect']:.3g} at step {peak['step']}." if fallen else "."
        table = history[["task", "step", "features", "effect", "low", "high", "verdict"]]
        table = table.rename(columns={"features": "features removed"})
        findings.append(Finding.shown_in("use", sentence, task=task).resting_on(table))
    return findings


def _describe_audit(run: Run) -> list[Finding]:
    if run.audit.empty:
        return []
    audited, unchecked, wrong = (int(run.audit[name].sum()) for name in ("audited", "unchecked", "wrong"))
    text = (
        f"Of {audited - unchecked:,} random edges that the screen called idle, {wrong:,} had an effect beyond the "
        "floor when ablated exactly on other text."
        + (f" The features of {unchecked:,} more hardly fire in that text." if unchecked else "")
    )
    totals = {"checked": audited - unchecked, "wrong": wrong, "unchecked": unchecked}
    return [Finding.shown_in("use", text).resting_on(totals, run.audit[["task", "audited", "wrong", "unchecked"]])]
