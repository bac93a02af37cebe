"""Reading what components read, and how training moves a job from one head to another."""

from functools import cached_property

import pandas as pd

from tdyn.causal.circuits.links import links_to_follow
from tdyn.causal.circuits.paths import LINK
from tdyn.results.base import RunBase
from tdyn.results.derived.effects import halfway_step
from tdyn.run_folder import names
from tdyn.run_folder.pieces.tables import load_table

UNFORMED = 0.1
"""A link has not begun to form while it has less than this share of its last effect."""
_ONCE_MATTERED = 0.2
"""A head that hands a job on must once have had this share of the effect that the next has in the end."""
_LARGE, _SMALL = 0.5, 0.1
"""A coefficient and an ablation disagree if one is this large and the other this small, as shares of their greatest."""


class CircuitResults(RunBase):
    @cached_property
    def links(self) -> pd.DataFrame:
        """A row per task, step and link gives its `screened` size and, where it was patched, its exact `effect`."""
        return self._table(names.LINKS, "links", ["task", "step"])

    def _at_last_step(self, result: str, table: str) -> pd.DataFrame:
        """Load a table that is made only for the step that is the last when it is measured."""
        self._finished(names.LINKS)
        pieces = [self.folder / names.at_step(result, step) for step in self.about["steps"]]
        held = [each for each in pieces if each in self._pieces(result) and (each / f"{table}.parquet").is_file()]
        return load_table(held[-1], table)

    @cached_property
    def link_features(self) -> pd.DataFrame:
        """At the last step, a row per link and leading `feature` gives the effect with the source restricted to it."""
        return self._at_last_step(names.LINKS, "features")

    @cached_property
    def link_mechanisms(self) -> pd.DataFrame:
        """This is like `link_features`, for each `mechanism` that has edges in the link's source."""
        return self._at_last_step(names.MECHANISM_EFFECTS, "links")

    @cached_property
    def link_onsets(self) -> pd.DataFrame:
        """A row per link that is confirmed at the last step says when it formed, and what it carries."""
        exact = self.links[self.links["method"] == "exact"]
        table = links_to_follow(exact[exact["step"] == exact["step"].max()])
        table = table[["task", *LINK, "effect", "low", "high"]].reset_index(drop=True)
        histories = exact.pivot(index="step", columns=["task", *LINK], values="effect").reindex(self.about["steps"])
        keys = table[["task", *LINK]].itertuples(index=False, name=None)
        times = pd.DataFrame([_formation(histories[key]) for key in keys], columns=["before", "onset", "after"])
        table = table.join(times.astype("Int64")).assign(features=_carried(table, self.link_features, "feature"))
        if self.has(names.MECHANISM_EFFECTS):
            table["mechanisms"] = _carried(table, self.link_mechanisms, "mechanism")
        return table

    @cached_property
    def handovers(self) -> pd.DataFrame:
        """A row per task and head says that it once led, lost half its effect, and was overtaken by the `successor`."""
        coverage = self._table("intervene", "coverage", ["task", "step"])
        heads = coverage[coverage["component"].str.contains(".H", regex=False)]
        rows = [(task, *row) for task, own in heads.groupby("task") for row in _handovers(own)]
        return pd.DataFrame(rows, columns=["task", "head", "successor", "step", "peak_step", "peak", "left", "effect"])

    @cached_property
    def learning_coefficients(self) -> pd.DataFrame:
        """A row per task, step and head sets its `coefficient` beside the `effect` of ablating it."""
        table = self._table(names.LEARNING_COEFFICIENTS, "coefficients", ["task", "step"])
        most = table.groupby("task")[["coefficient", "effect"]].transform("max")
        sensitive = (table["low"] > 0) & (table["coefficient"] >= _LARGE * most["coefficient"])
        needed = (table["effect_low"] > table["floor"]) & (table["effect"] >= _LARGE * most["effect"])
        cases = {
            "sensitive but not needed": sensitive
            & (table["effect_high"] < table["floor"].clip(_SMALL * most["effect"])),
            # A negative coefficient only shows that the checkpoint is far from a minimum.
            "needed but not sensitive": needed & table["high"].between(0, _SMALL * most["coefficient"]),
        }
        disagreeing = pd.DataFrame(cases)
        return table.assign(disagreement=disagreeing.idxmax(axis=1).where(disagreeing.any(axis=1)))


def _formation(history: pd.Series) -> tuple[int | None, int | None, int | None]:
    """Give the last step before the link begins to form, its onset, and the first step by which it is half formed."""
    if (onset := halfway_step(history)) is None:
        return None, None, None
    final = history.dropna().iloc[-1]
    after = int((history >= final / 2).idxmax())
    unformed = history.index[(history < UNFORMED * final) & (history.index < after)]
    return (int(unformed[-1]) if len(unformed) else None), onset, after


def _carried(links: pd.DataFrame, parts: pd.DataFrame, column: str) -> pd.Series:
    """Give each link its confirmed parts, the largest first."""
    confirmed = parts[parts["confirmed"]].sort_values("effect", ascending=False, kind="stable")
    by_link = {key: tuple(own.tolist()) for key, own in confirmed.groupby(LINK)[column]}
    return pd.Series([by_link.get(key, ()) for key in links[LINK].itertuples(index=False)], links.index, object)


def _handovers(coverage: pd.DataFrame) -> list[tuple[str, str, int, int, float, float, float]]:
    """Heads are compared by the effects of ablating them whole, and one leads only where that is clear.

    A head that was not ablated at a step was not among the leading components there.
    """
    effects = coverage.pivot(index="step", columns="component", values="whole")
    clear = coverage[coverage["coverage"].notna()]
    leaders = clear.loc[clear.groupby("step")["whole"].idxmax()].set_index("step")["component"]
    if effects.index[-1] not in leaders.index:
        return []
    successor, final, rows = leaders.iloc[-1], effects.iloc[-1], []
    for head in leaders[leaders != successor].unique():
        led = effects[head][leaders.index[leaders == head]]
        ahead = effects.index[effects[head] >= effects[successor].fillna(0)]
        overtaken = len(ahead) and ahead[-1] < effects.index[-1]
        if overtaken and led.max() >= _ONCE_MATTERED * final[successor] and not final[head] >= led.max() / 2:
            step = effects.index[effects.index > ahead[-1]][0]
            rows.append((head, successor, step, led.idxmax(), led.max(), final[head], final[successor]))
    return rows
