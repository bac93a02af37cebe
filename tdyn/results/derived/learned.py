"""Mechanisms and learned phrases in one table, which says what a series learned, when and where."""

import pandas as pd

from tdyn.results.derived.wording import some_of
from tdyn.results.interpretation import InterpretationResults, lasting
from tdyn.run_folder import names

_COLUMNS = ["key", "name", "start", "onset", "end", "faded", "domain", "components", "features", "attends", "trusted"]
_LONGEST_PHRASE = 40
"""A name has this many characters of a phrase. More would leave no room for a picture beside it."""
_PHRASES_BESIDE_HEADS = 3
"""A model that is forming heads with a known job learns many phrases, and only this many come before mechanisms."""


def what_was_learned(run: InterpretationResults) -> pd.DataFrame:
    """Give a row for each mechanism and learned phrase, with those that say most first.

    A mechanism is `trusted` if it lasts and is not known to fail to recur. A phrase is dated only by the checkpoints
    either side of it, so it has no `onset`.
    """
    heads, others, phrases = [], [], []
    if run.has(names.MECHANISMS):
        table = by_importance(run.mechanisms)
        table = table.assign(key=table["mechanism"].astype(str), trusted=table.index.isin(lasting(table).index))
        known_job = table["attends"] & table["trusted"]
        rarer_first = table[known_job].sort_values("view", key=lambda view: view == "previous", kind="stable")
        heads, others = (rows[_COLUMNS].to_dict("records") for rows in (rarer_first, table[~known_job]))
    if run.has(names.LABELS):
        for row in run.learned_phrases.itertuples():
            text = row.text if len(row.text) <= _LONGEST_PHRASE else f"{row.text[:_LONGEST_PHRASE]}…"
            name = f"phrase {text}" + (f" in {some_of(row.components)}" if row.components else "")
            own = {"key": phrase_key(row.Index), "name": name, "start": row.before, "end": row.after, "trusted": True}
            phrases.append(own | {"components": row.components, "features": row.features, "attends": False})
    leading = _PHRASES_BESIDE_HEADS
    learned = pd.DataFrame([*heads, *phrases[:leading], *others, *phrases[leading:]], columns=_COLUMNS)
    learned = learned.astype({"onset": "Int64", "faded": "Int64", "trusted": bool})
    return learned.sort_values("trusted", ascending=False, kind="stable", ignore_index=True)


def by_importance(mechanisms: pd.DataFrame) -> pd.DataFrame:
    """Sort by effect where it is known, and then by size."""
    keys = [*mechanisms.columns.intersection(["effect"]), "size"]
    return mechanisms.sort_values(keys, ascending=False, kind="stable")


def phrase_key(row: int) -> str:
    """Name a row of `Run.phrases` so that it cannot be taken for a mechanism's number."""
    return f"phrase-{row}"
