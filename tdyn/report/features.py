"""The report's data on each feature, in as much detail as fits."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from crosscoders.presence import to_mask
from crosscoders.tensors import spread_evenly
from tdyn.files import json_records
from tdyn.inputs.probe.domains import domain_features
from tdyn.inputs.probe.tokenization import context_length
from tdyn.report.packing import pack_json
from tdyn.results.run import Run

SHARD = 128
_BEFORE, _AFTER, _SHADES, _SPARE = 10, 4, 9, 4
_LEVELS_PER_OCTAVE = 3
_SHARDS_TRIED, _MARGIN = 4, 1.15
_WHOLE_FEATURE_KINDS = ["birth", "split", "merge", "death"]


class Detail(NamedTuple):
    """The most that is shown of one feature."""

    components: int
    contexts: int
    events: int
    tasks: int


_DETAILS = [Detail(32, 10, 32, 8), Detail(12, 6, 8, 3), Detail(8, 4, 4, 2), Detail(5, 3, 3, 1), Detail(3, 2, 1, 1)]


class FeatureData:
    """`shown` are the indices of the checkpoints that the page has."""

    def __init__(self, run: Run, shown: list[int]) -> None:
        self._run, self._shown, self._count = run, shown, run.presence.shape[2]
        self.tasks: list[str] = run.losses["task"].unique().tolist() if run.has("intervene") else []
        self._context = context_length(run.code.table)

    def _grouped(self, table: pd.DataFrame, columns: list[str]) -> list[list[Any]]:
        """Each feature's rows, as lists."""
        groups: list[list[Any]] = [[] for _ in range(self._count)]
        for feature, row in zip(table["feature"], json_records(table[columns]), strict=True):
            groups[feature].append(list(row.values()))
        return groups

    @cached_property
    def _events(self) -> list[list[Any]]:
        """Those that concern the whole feature come first."""
        if not self._run.has("lineage"):
            return [[]] * self._count
        events = self._run.events.sort_values("kind", key=lambda kind: ~kind.isin(_WHOLE_FEATURE_KINDS), kind="stable")
        recurs = ["recurs_seed", "recurs_half", "recurs_double"]
        return self._grouped(events, ["step", "kind", "components", "related", "evidence", *recurs])

    @cached_property
    def _ablations(self) -> list[list[Any]]:
        if not self.tasks:
            return [[]] * self._count
        edges = self._run.effects[self._run.effects["method"] == "exact"]
        exact = pd.concat([edges, self._run.feature_effects.assign(component="all")]).sort_values(
            "effect", ascending=False
        )
        return self._grouped(exact.round(4), ["task", "step", "component", "effect", "low", "high", "verdict"])

    @cached_property
    def _effects(self) -> np.ndarray:
        """[feature, task, step]: the sum over its edges, and zero on a task where that never reaches the floor."""
        steps = self._run.about["steps"]
        sums = np.zeros((self._count, len(self.tasks), len(steps)))
        for number, task in enumerate(self.tasks):
            rows = self._run.effects[self._run.effects["task"] == task]
            np.add.at(sums[:, number], (rows["feature"], np.searchsorted(steps, rows["step"])), rows["effect"])
            sums[np.abs(sums[:, number]).max(1) < rows["floor"].max(), number] = 0
        return sums[..., self._shown]

    def _verdicts(self) -> list[str]:
        """Used if any exact ablation said so. Idle if all its edges at the last checkpoint are, on every task."""
        if not self.tasks:
            return [""] * self._count
        last = self._run.effects[self._run.effects["step"] == self._run.about["steps"][-1]]
        idle = (last["verdict"] == "idle").groupby(last["feature"]).all().to_dict()
        return [
            "used" if any(row[-1] == "used" for row in rows) else "idle" if idle.get(feature) else "undecided"
            for feature, rows in enumerate(self._ablations)
        ]

    def index(self) -> dict[str, list[Any]]:
        """What the list of features shows, searches and filters by."""
        own = domain_features(self._run.domain_shares)
        promoted = self._grouped(self._run.promoted, ["token"])
        return {
            "tokens": [self._run.code.usual_tokens(feature) for feature in range(self._count)],
            "promotes": [[token for (token,) in rows] for rows in promoted],
            "domain": [next(iter(own.columns[row]), "") for row in own.to_numpy(bool)],
            "events": [list(dict.fromkeys(row[1] for row in rows)) for rows in self._events],
            "verdict": self._verdicts(),
            "rate": [float(f"{rate:.2g}") for rate in self._run.firing_rate],
        }

    def shards(self, room: int) -> dict[str, str]:
        starts = range(0, self._count, SHARD)
        tried = [starts[each] for each in spread_evenly(len(starts), _SHARDS_TRIED)]
        for detail in _DETAILS:
            if _MARGIN * len(starts) * np.mean([len(self._shard(start, detail)) for start in tried]) < room:
                break
        return {f"features-{start // SHARD}": self._shard(start, detail) for start in starts}

    def _shard(self, start: int, detail: Detail) -> str:
        from tdyn.plots import STRENGTH_OCTAVES

        features, rows = range(start, min(start + SHARD, self._count)), []
        presence, strength = (
            each.values[:, :, start : features.stop][self._shown].T for each in (self._run.presence, self._run.strength)
        )
        octaves = np.log2((strength / self._run.about["settings"]["threshold"]).clip(2.0**-STRENGTH_OCTAVES))
        levels = (octaves * _LEVELS_PER_OCTAVE).round() / _LEVELS_PER_OCTAVE
        for feature, held, level in zip(features, presence, levels.astype(float).round(1), strict=True):
            components = np.sort(np.lexsort((-level.max(1), -to_mask(held).any(1).astype(int)))[: detail.components])
            sizes = np.abs(self._effects[feature]).max(1)
            tasks = [task for task in np.argsort(-sizes)[: detail.tasks].tolist() if sizes[task]]
            rows.append(
                {
                    "components": components.tolist(),
                    "strength": level[components].tolist(),
                    "held": ["".join(map(str, row)) for row in to_mask(held[components]).astype(int).tolist()],
                    "presence": held.sum(0, float).round(1).tolist(),
                    "effects": {
                        task: [float(f"{each:.2g}") for each in self._effects[feature, task].round(4)] for task in tasks
                    },
                    "ablations": self._ablations[feature][: detail.events],
                    "events": sorted(self._events[feature][: detail.events], key=lambda row: row[0]),
                    "totals": [len(self._ablations[feature]), len(self._events[feature])],
                    "contexts": self._contexts(feature, detail.contexts),
                }
            )
        return pack_json(rows)

    def _contexts(self, feature: int, count: int) -> list[Any]:
        """Each has the peak's value, the tokens, and a digit for the feature's value on each. None repeats."""
        (peaks, values), text, context = (
            self._run.code.strongest(feature, _SPARE * count),
            self._run.code.text,
            self._context,
        )
        if text is None or not len(peaks):
            return []
        rows = peaks[:, None] + np.arange(-_BEFORE, _AFTER + 1)
        inside = rows // context == (peaks // context)[:, None]
        shades = np.ceil(self._run.code.values_at(rows, feature) / values[0] * _SHADES).clip(0, _SHADES).astype(int)
        found: dict[tuple[str, ...], Any] = {}
        for value, row, kept, shade in zip(values, rows, inside, shades, strict=True):
            if len(found) < count and (tokens := tuple(text[row[kept]])) not in found:
                found[tokens] = [float(f"{value:.3g}"), tokens, "".join(map(str, shade[kept].tolist()))]
        return list(found.values())
