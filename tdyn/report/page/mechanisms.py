"""The report's data on each mechanism and learned phrase: its facts, its features and its circuit."""

from typing import Any

import pandas as pd

from tdyn.causal.circuits.paths import LINK
from tdyn.files import json_records
from tdyn.findings.mechanisms import ORIGINS
from tdyn.report.page.packing import pack_json
from tdyn.results.derived.learned import phrase_key
from tdyn.results.run import Run
from tdyn.run_folder import names

_MOST_LINKS, _MOST_COMPONENTS = 12, 8
"""A graph has this many links, and this many of the mechanism's components beside their ends. More would tangle it."""


def mechanism_parts(run: Run, learned: pd.DataFrame, steps: list[int]) -> dict[str, str]:
    """Pack a part for each row of `what_was_learned`. `steps` are those that the page shows."""
    described: dict[str, dict[str, Any]] = {}
    for row in json_records(run.mechanisms) if run.has(names.MECHANISMS) else ():
        described[str(row["mechanism"])] = {"facts": _facts(run, row), "circuit": _circuit(run, row, steps)}
    for phrase in run.learned_phrases.itertuples() if run.has(names.LABELS) else ():
        described[phrase_key(phrase.Index)] = {"facts": _phrase_facts(phrase), "circuit": None}
    return {
        f"mechanism-{row.key}": pack_json({"name": row.name, "features": row.features} | described[row.key])
        for row in learned.itertuples()
    }


def _facts(run: Run, row: dict[str, Any]) -> dict[str, str]:
    facts = {
        "Onset": f"step {row['onset']}; a tenth formed by {row['start']}, and nine tenths by {row['end']}",
        "Components": ", ".join(row["components"]),
        "Features": f"{len(row['features']):,}, which {ORIGINS[row['origin']]}",
        "Recurs": {True: "yes", False: "no, so do not rely on it", None: "not checked"}[row["recurs"]],
    }
    if row["faded"] is not None:
        facts["Fades"] = f"by step {row['faded']}" + (", after one checkpoint" if row["transient"] else "")
    if row["known_until"] < run.about["steps"][-1]:
        facts["Known until"] = f"step {row['known_until']}"
    if "used" in row:
        facts["Used"] = "not shown at any step" if row["used"] is None else f"by step {row['used']}"
    if row.get("task"):
        effects = run.mechanism_effects
        last = effects[(effects["mechanism"] == row["mechanism"]) & (effects["task"] == row["task"])].iloc[-1]
        half = "" if row["effect_onset"] is None else f", and half of that at step {row['effect_onset']}"
        size = f"{last['effect']:.3g} ({last['low']:.3g} to {last['high']:.3g})"
        facts["Effect"] = f"{size} on {row['task']} at step {last['step']}{half}"
    return facts


def _phrase_facts(phrase: Any) -> dict[str, str]:
    return {
        "Learned": f"between steps {phrase.before} and {phrase.after}",
        "Surprisal": f"from {phrase.surprisal_before:.1f} to {phrase.surprisal_after:.1f} nats, after its first token",
        "Changes most in": ", ".join(phrase.components),
        "Features": f"{len(phrase.features):,}",
    }


def _circuit(run: Run, row: dict[str, Any], steps: list[int]) -> dict[str, Any]:
    """Give the nodes in the model's order, and the links with their exact effects at each step where they have one."""
    links = _links_of(run, row) if run.has(names.LINKS) else pd.DataFrame(columns=["task", *LINK])
    shown = {*row["components"][:_MOST_COMPONENTS], *links["source"], *links["target"]}
    edges = run.mechanism_edges[run.mechanism_edges["mechanism"] == row["mechanism"]]
    nodes = []
    for name in filter(shown.__contains__, run.layout.names):
        own = edges["feature"][edges["component"] == name].to_numpy()
        held = run.mask.sel(step=steps, component=name).values[:, own].sum(1)
        nodes.append({"name": name, "features": len(own), "held": held.tolist()})
    histories = []
    for link in links.to_dict("records"):
        history = pd.DataFrame([link]).merge(run.links).set_index("step").reindex(steps)
        effects = history[["effect", "low", "high"]].astype(float).round(4).to_dict("list")
        histories.append(link | effects | {"confirmed": history["confirmed"].eq(True).tolist()})
    left_out = len(set(row["components"]) - shown)
    return {"nodes": nodes, "links": histories, "sought": run.has(names.LINKS), "leftOut": left_out}


def _links_of(run: Run, row: dict[str, Any]) -> pd.DataFrame:
    """Choose the largest confirmed links into and out of its components, all on one task so that they compare.

    That is the task on which its removal costs most, or else that of the largest link which carries it.
    """
    followed = run.link_onsets
    carrying = [row["mechanism"] in carried for carried in followed.get("mechanisms", [()] * len(followed))]
    task = row.get("task") or next(iter(followed.loc[carrying, "task"]), None)
    final = run.links[run.links["confirmed"] & (run.links["step"] == run.links["step"].max())]
    touches = final["source"].isin(row["components"]) | final["target"].isin(row["components"])
    return final[touches & (final["task"] == task)].nlargest(_MOST_LINKS, "effect")[["task", *LINK]]
