"""What the page says of each feature's use, and of a feature that another stands for."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tdyn.results.run import Run


class Verdict(NamedTuple):
    word: str
    """The list of features shows this, and filters by it."""
    reason: str


def feature_verdicts(run: Run) -> list[Verdict]:
    """A verdict is that of the last measured step. Use at an earlier step alone is `used earlier`."""
    count = run.presence.sizes["feature"]
    if not run.has("intervene"):
        return [Verdict("", "")] * count
    last = run.losses["step"].max()
    rows = pd.concat([run.effects, run.feature_effects.assign(component="all its components")], ignore_index=True)
    final = rows[rows["step"] == last]
    used = _greatest(rows[rows["verdict"] == "used"], ["step", "effect"])
    undecided = _greatest(final[final["verdict"] == "undecided"], ["effect"])
    measured, tasks = set(final["feature"]), ", ".join(run.losses["task"][run.losses["step"] == last])

    def judge(feature: int) -> Verdict:
        use = used.get(feature)
        if use and use.step == last:
            return Verdict("used", f"Used at step {last}: {_cost(use)}.")
        if feature in undecided:
            largest = _cost(undecided[feature])
            now = Verdict("undecided", f"Undecided at step {last}. Its largest unsettled effect is this: {largest}.")
        elif feature in measured:
            now = Verdict("idle", f"Idle at step {last} in every component that holds it, on {tasks}.")
        else:
            now = Verdict("not held", f"No component holds it at step {last}, so it was not tested there.")
        if use:
            return Verdict("used earlier", f"Last found used at step {use.step}: {_cost(use)}. {now.reason}")
        return now

    return [judge(feature) for feature in range(count)]


def _greatest(rows: pd.DataFrame, by: list[str]) -> dict[int, Any]:
    return {row.feature: row for row in rows.sort_values(by).drop_duplicates("feature", keep="last").itertuples()}


def _cost(row: Any) -> str:
    verb = "costs" if row.method == "exact" else "is estimated, from gradients, to cost"
    return f"removing it from {row.component} {verb} {row.effect:.3g} ({row.low:.3g} to {row.high:.3g}) on {row.task}"


def feature_fates(run: Run) -> dict[int, dict[str, Any]]:
    """Say of each merged or dead feature what became of it: which it went `into`, and whether it is `empty`."""
    into = {}
    if run.has("lineage"):
        merged = run.features[run.features["merged_into"] != run.features["feature"]]
        into = dict(zip(merged["feature"].tolist(), merged["merged_into"].tolist(), strict=True))
    for first, *others in run.unidentified["features"][run.unidentified["kind"] == "merged"]:
        into |= dict.fromkeys(others, first)
    empty = set(np.flatnonzero(run.firing_rate == 0).tolist())
    fates = {feature: {"text": "It never fires on the probe.", "into": None, "empty": True} for feature in empty}
    for feature, other in into.items():
        text = "It always fired with another feature, or wrote alike, so it was merged into"
        fates[feature] = {"text": text, "into": other, "empty": feature in empty}
    return fates
