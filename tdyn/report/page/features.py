"""The report's data on each feature, in as much detail as fits."""

from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float

from crosscoders.presence import to_mask
from crosscoders.tensors import spread_evenly
from tdyn.config.views import NO_VIEW
from tdyn.files import json_records
from tdyn.inputs.probe.domains import domain_features
from tdyn.inputs.probe.tokenization import context_length
from tdyn.report.page.packing import pack_json, with_bytes_named
from tdyn.report.page.verdicts import feature_fates, feature_verdicts
from tdyn.results.run import Run
from tdyn.run_folder import names
from tdyn.run_folder.token_latents import TokenLatents

SHARD = 128
"""This many features are packed together. More would compress better, and take longer to open."""
_BEFORE, _AFTER = 10, 4
"""A context shows this many tokens before its peak, and after it."""
_SHADES = 9
"""A token's shade is stored as one digit."""
_SPARE = 4
"""This many times the wanted contexts are looked at, because repeats are dropped."""
_LEVELS_PER_OCTAVE = 3
"""Strengths are rounded to this many levels per doubling. More would give finer colours, and compress worse."""
_SHARDS_TRIED, _MARGIN = 4, 1.15
"""The size of all the shards is estimated from this many, and multiplied by the margin in case the rest are larger."""
_WHOLE_FEATURE_KINDS = ["birth", "split", "merge", "death"]


class Detail(NamedTuple):
    """The most that is shown of one feature."""

    components: int
    contexts: int
    events: int
    tasks: int


_DETAILS = [Detail(32, 10, 32, 8), Detail(12, 6, 8, 3), Detail(8, 4, 4, 2), Detail(5, 3, 3, 1), Detail(3, 2, 1, 1)]


class FeatureData:
    """The page's list of features, and each one's details. `shown` indexes the checkpoints that the page has."""

    def __init__(self, run: Run, shown: list[int]) -> None:
        self._run = run
        self._shown = shown
        self._count = run.presence.sizes["feature"]
        self.tasks: list[str] = run.losses["task"].unique().tolist() if run.has("intervene") else []
        self._code = TokenLatents(with_bytes_named(run.code.table), run.code.values)
        self._verdicts = feature_verdicts(run)
        self._fates = feature_fates(run)
        self._context = context_length(run.code.table)
        self._attention = cache(run.attention)

    def _grouped(self, table: pd.DataFrame, columns: list[str]) -> list[list[Any]]:
        """Group the table's rows by feature, each as a list of the columns' values."""
        groups: list[list[Any]] = [[] for _ in range(self._count)]
        for feature, row in zip(table["feature"], json_records(table[columns]), strict=True):
            groups[feature].append(list(row.values()))
        return groups

    @cached_property
    def _events(self) -> list[list[Any]]:
        """The events that concern the whole feature come first."""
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
        whole_features = self._run.feature_effects.assign(component="all")
        exact = pd.concat([edges, whole_features]).sort_values("effect", ascending=False)
        return self._grouped(exact.round(4), ["task", "step", "component", "effect", "low", "high", "verdict"])

    @cached_property
    def _effects(self) -> Float[np.ndarray, "feature task step"]:
        """Give the effect of each feature's largest edge, and zero on a task where that never reaches the floor."""
        if not self.tasks:
            return np.zeros((self._count, 0, len(self._shown)))
        largest = self._run.removals["largest_edge"].sel(task=self.tasks)
        floor = self._run.effects.groupby("task")["floor"].max().reindex(self.tasks).to_xarray()
        shown = largest.where(abs(largest).max("step") >= floor, 0).isel(step=self._shown)
        return shown.transpose("feature", "task", "step").values

    @cached_property
    def _labels(self) -> dict[int, str]:
        if not self._run.has(names.LABELS):
            return {}
        described = self._run.labels[self._run.labels["view"] != NO_VIEW]
        return {
            row.feature: f"It fires where {row.label} (held-out R² {row.score:.2f})." for row in described.itertuples()
        }

    @cached_property
    def _heads(self) -> dict[int, str]:
        return self._run.labels["head"].dropna().to_dict() if self._run.has(names.LABELS) else {}

    def index(self) -> dict[str, list[Any]]:
        """Give what the list of features shows, searches and filters by."""
        in_domain = domain_features(self._run.domain_shares)
        promoted = self._grouped(with_bytes_named(self._run.promoted), ["token"])
        return {
            "tokens": [self._code.usual_tokens(feature) for feature in range(self._count)],
            "promotes": [[token for (token,) in rows] for rows in promoted],
            "domain": [next(iter(in_domain.columns[row]), "") for row in in_domain.to_numpy(bool)],
            "events": [list(dict.fromkeys(row[1] for row in rows)) for rows in self._events],
            "verdict": [verdict.word for verdict in self._verdicts],
            "rate": [float(f"{rate:.2g}") for rate in self._run.firing_rate],
        }

    def shards(self, room: int) -> dict[str, str]:
        """Pack all the features in the most detail that fits in `room` bytes, or else in the least."""
        starts = range(0, self._count, SHARD)
        tried = [starts[index] for index in spread_evenly(len(starts), _SHARDS_TRIED)]
        for detail in _DETAILS:
            if _MARGIN * len(starts) * np.mean([len(self._shard(start, detail)) for start in tried]) < room:
                break
        return {f"features-{start // SHARD}": self._shard(start, detail) for start in starts}

    def _shard(self, start: int, detail: Detail) -> str:
        from tdyn.plots.features import STRENGTH_OCTAVES

        features = range(start, min(start + SHARD, self._count))
        part = np.s_[self._shown, :, start : features.stop]
        presence, strength = (
            rearrange(array.values[part], "step component feature -> feature component step")
            for array in (self._run.presence, self._run.strength)
        )
        octaves = np.log2((strength / self._run.about["settings"]["threshold"]).clip(2.0**-STRENGTH_OCTAVES))
        octaves = ((octaves * _LEVELS_PER_OCTAVE).round() / _LEVELS_PER_OCTAVE).astype(float).round(1)
        return pack_json([self._describe(*row, detail) for row in zip(features, presence, octaves, strict=True)])

    def _describe(
        self,
        feature: int,
        presence: Float[np.ndarray, "component step"],
        octaves: Float[np.ndarray, "component step"],
        detail: Detail,
    ) -> dict[str, Any]:
        """Describe one feature. Of its components, those that ever hold it are kept first, and then the strongest."""
        held = to_mask(presence).astype(int)
        components = np.sort(np.lexsort((-octaves.max(1), -held.max(1)))[: detail.components])
        effects = self._effects[feature]
        sizes = np.nan_to_num(np.abs(effects)).max(1)
        tasks = [task for task in np.argsort(-sizes)[: detail.tasks].tolist() if sizes[task]]
        return {
            "components": components.tolist(),
            "strength": octaves[components].tolist(),
            "held": ["".join(map(str, row)) for row in held[components].tolist()],
            "presence": presence.sum(0, float).round(1).tolist(),
            "effects": {task: [_rounded(effect) for effect in effects[task]] for task in tasks},
            "ablations": self._ablations[feature][: detail.events],
            "events": sorted(self._events[feature][: detail.events], key=lambda row: row[0]),
            "totals": [len(self._ablations[feature]), len(self._events[feature])],
            "contexts": self._contexts(feature, detail.contexts),
            "label": self._labels.get(feature),
            "verdict": self._verdicts[feature].reason,
            "fate": self._fates.get(feature),
        }

    def _contexts(self, feature: int, count: int) -> list[Any]:
        """Each context has the peak's value, the tokens, and a digit for the feature's value on each. None repeats.

        That of a head's feature ends with the head, how far back it attends from the peak, and the token there.
        """
        code = self._code
        peaks, values = code.strongest(feature, _SPARE * count)
        if code.text is None or not len(peaks):
            return []
        rows = peaks[:, None] + np.arange(-_BEFORE, _AFTER + 1)
        in_sequence = rows // self._context == (peaks // self._context)[:, None]
        shades = np.ceil(code.values_at(rows, feature) / values[0] * _SHADES).clip(0, _SHADES).astype(int)
        contexts: dict[tuple[str, ...], Any] = {}
        for peak, value, row, kept, shade in zip(peaks, values, rows, in_sequence, shades, strict=True):
            if len(contexts) < count and (tokens := tuple(code.text[row[kept]])) not in contexts:
                contexts[tokens] = [float(f"{value:.3g}"), tokens, "".join(map(str, shade[kept].tolist()))]
                if head := self._heads.get(feature):
                    distance = int(self._attention(head)[peak])
                    contexts[tokens].append([head, distance, code.text[peak - distance]])
        return list(contexts.values())


def _rounded(effect: float) -> float | None:
    """A step that was not measured is a gap in the plot."""
    return None if np.isnan(effect) else float(f"{round(effect, 4):.2g}")
