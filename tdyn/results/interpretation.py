"""Reading what a run learned: labels, roles, changes, phrases and mechanisms."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Integer

from tdyn.causal.circuits.links import as_links
from tdyn.causal.significance import add_verdicts
from tdyn.interpret.changes import StepPair, edge_movements, leading_components, rank_changes
from tdyn.interpret.learned_phrases import date_phrases
from tdyn.results.base import check_known, with_tuples
from tdyn.results.circuits import CircuitResults
from tdyn.results.derived.effects import mechanism_use
from tdyn.results.judgements import Judgement
from tdyn.run_folder import names
from tdyn.run_folder.pieces.labels import StoredLabels


class InterpretationResults(CircuitResults):
    @property
    def _labels(self) -> StoredLabels:
        return StoredLabels(self._fit, self._finished(names.LABELS))

    @cached_property
    def labels(self) -> pd.DataFrame:
        """A row per feature says in words when it fires, by which `view`, and with what held-out R²."""
        return self._labels.labels

    @cached_property
    def roles(self) -> xr.DataArray:
        """By (step, component, view), the view explains this share of the write beyond the simpler views."""
        return self._labels.roles

    @cached_property
    def attention_scores(self) -> pd.DataFrame:
        """A row per head says how often it attends most to each view's token, at the last checkpoint."""
        return self._labels.attention_scores

    def contexts(self, feature: int, count: int = 20, window: int = 12) -> pd.DataFrame:
        """List the feature's `count` strongest tokens, with `window` tokens of text before and after each.

        If a head holds the feature, each also has that `head`, the token `attended` to most, and its `distance` back.
        """
        contexts = self.code.contexts(feature, count, window)
        if not self.has(names.LABELS) or pd.isna(head := self.labels["head"][feature]) or self.code.text is None:
            return contexts
        rows, _ = self.code.strongest(feature, count)
        distance = self.attention(head)[rows]
        return contexts.assign(head=head, attended=self.code.text[rows - distance], distance=distance)

    def attention(self, head: str) -> Integer[np.ndarray, " token"]:
        """Give how far back the head attends most from each row of `code.table`, at the last checkpoint."""
        check_known("head", [head], self.attention_scores.index.tolist())
        return self._labels.attention([head])[head]

    def changes(self, before: int | None = None, after: int | None = None) -> pd.DataFrame:
        """Rank the features by how much their writes change between two steps, by default the first and the last."""
        steps = self.about["steps"]
        before, after = steps[0] if before is None else before, steps[-1] if after is None else after
        check_known("step", [before, after], steps)
        (table,) = rank_changes(self._fit, self._labels, [(int(before), int(after))]).values()
        return table

    def changes_among(self, steps: Sequence[int], count: int | None = None) -> dict[StepPair, pd.DataFrame]:
        """Give the first `count` rows of `changes` for every pair of these steps, by (before, after)."""
        check_known("step", steps, self.about["steps"])
        return rank_changes(self._fit, self._labels, list(combinations(sorted(map(int, steps)), 2)), count)

    @cached_property
    def _judged_phrases(self) -> Judgement:
        def judge() -> dict[str, pd.DataFrame]:
            return {"phrases": date_phrases(self._labels.phrases, self._labels.surprisal)}

        pieces = [record["id"] for record in self._finished(names.LABELS).values()]
        return Judgement.of(self._store, "phrases", pieces, judge)

    @cached_property
    def phrases(self) -> pd.DataFrame:
        """A row per phrase that has features of its own says whether it was `learned`, and between which steps."""
        return with_tuples(self._judged_phrases["phrases"], "features")

    @cached_property
    def learned_phrases(self) -> pd.DataFrame:
        """These are the `phrases` that were learned, with the `components` where their features' writes move most."""
        learned = self.phrases[self.phrases["learned"]]
        pairs = list(zip(learned["before"].tolist(), learned["after"].tolist(), strict=True))
        distinct = sorted(set(pairs))
        moved = dict(zip(distinct, edge_movements(self._fit, distinct), strict=True))
        components = [
            leading_components(moved[pair][:, list(features)].sum(1), self._fit.layout.names)
            for pair, features in zip(pairs, learned["features"], strict=True)
        ]
        return learned.assign(components=pd.Series(components, learned.index, object))

    @cached_property
    def mechanisms(self) -> pd.DataFrame:
        """A row per mechanism says what it is, where and when it formed, and after `intervene` what it is used for."""
        table = self._table(names.MECHANISMS, "mechanisms", ["mechanism"])
        table = with_tuples(table, "components", "features", "related")
        if not self.has(names.MECHANISM_EFFECTS):
            return table
        starts = table.set_index("mechanism")["start"]
        table = table.join(mechanism_use(self.mechanism_effects, starts, self.about["steps"]), on="mechanism")
        if not self.has(names.LINKS):
            return table
        links = self.link_onsets
        inputs = [tuple(as_links(links[links["target"].isin(components)])) for components in table["components"]]
        return table.assign(inputs=pd.Series(inputs, table.index, object))

    @cached_property
    def mechanism_edges(self) -> pd.DataFrame:
        """A row per mechanism and edge gives the `gain` in size that the edge brings."""
        return self._table(names.MECHANISMS, "edges", ["mechanism"])

    def edges_of(self, mechanism: int, step: int | None = None) -> list[tuple[str, int]]:
        """List the mechanism's edges that are present at a step, by default the last, as (component, feature)."""
        step = self.about["steps"][-1] if step is None else step
        check_known("step", [step], self.about["steps"])
        check_known("mechanism", [mechanism], self.mechanism_sizes.columns.tolist())
        own, mask = self.mechanism_edges.query("mechanism == @mechanism"), self._fit.mask(step)
        edges = zip(own["component"], own["feature"].tolist(), strict=True)
        return [(name, feature) for name, feature in edges if mask[self._fit.layout.names.index(name), feature]]

    @cached_property
    def mechanism_sizes(self) -> pd.DataFrame:
        """This gives each mechanism's size, with a row per step and a column per mechanism."""
        return self._table(names.MECHANISMS, "sizes", ["step"]).pivot(index="step", columns="mechanism", values="size")

    @cached_property
    def _judged_mechanism_effects(self) -> list[Judgement]:
        @cache
        def with_verdicts() -> pd.DataFrame:
            return add_verdicts(self._table(names.MECHANISM_EFFECTS, "effects", ["step"]))

        def judge(step: int) -> dict[str, pd.DataFrame]:
            return {"effects": with_verdicts().query(f"step == {step}")}

        return self._judged_by_step(names.MECHANISM_EFFECTS, judge)

    @cached_property
    def mechanism_effects(self) -> pd.DataFrame:
        """A row per mechanism, task and measured step gives the exact effect of removing its edges, and a verdict."""
        table = pd.concat([judged["effects"] for judged in self._judged_mechanism_effects])
        return table.sort_values(["mechanism", "task", "step"], ignore_index=True)

    def judgements(self) -> list[Judgement]:
        phrases = [self._judged_phrases] if self.has(names.LABELS) else []
        effects = self._judged_mechanism_effects if self.has(names.MECHANISM_EFFECTS) else []
        return [*phrases, *effects, *super().judgements()]


def lasting(mechanisms: pd.DataFrame) -> pd.DataFrame:
    """Keep the mechanisms that may be reported: those that are not transient, and recur if that was checked."""
    return mechanisms[mechanisms["recurs"].fillna(True).astype(bool) & ~mechanisms["transient"]]
