"""Naming what happened to each feature: a birth, a split, a move, or the reverse of one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from crosscoders.lineage.measure import ALIKE, APART, Pairs, Traces
from crosscoders.lineage.switches import find_switches

_LEAST_READABLE, _WELL_READABLE = 0.05, 0.3
_CANCELLING = -0.7
_GIVEN_BY_OTHERS = 0.5


@dataclass(frozen=True)
class Event:
    step: int
    """The index of the first checkpoint after it."""
    feature: int
    kind: str
    components: tuple[int, ...]
    """Those that gained or lost the feature; where none did, those that hold it."""
    gained: tuple[int, ...]
    lost: tuple[int, ...]
    related: tuple[int, ...]
    evidence: str


def name_events(traces: Traces, threshold: float) -> list[Event]:
    """At most one for each feature and step."""
    namer = _Namer(traces, threshold)
    events: dict[tuple[int, int], Event] = {}
    # Later ones explain, and so replace, earlier ones.
    for event in (*namer.of_edges(), *namer.of_first_features(), *namer.of_parallel_pairs()):
        events[event.step, event.feature] = event
    return [events[key] for key in sorted(events)]


class _Namer:
    def __init__(self, traces: Traces, threshold: float) -> None:
        self._traces, self._switches = traces, find_switches(traces, threshold)
        self._edges, self._readable = self._switches.held, traces.readable.numpy()
        self._held = np.asarray(self._edges.any(1))
        self._given_by_held = cache(self._explain_by_held)

    def _event(self, step: int, feature: int, kind: str, evidence: str, related: tuple[int, ...] = ()) -> Event:
        was, now = self._edges[max(step - 1, 0), :, feature], self._edges[step, :, feature]
        gained, lost, holders = (tuple(np.flatnonzero(each).tolist()) for each in (now & ~was, was & ~now, now))
        return Event(step, feature, kind, tuple(sorted(gained + lost)) or holders, gained, lost, related, evidence)

    def of_edges(self) -> Iterator[Event]:
        for previous, feature in np.argwhere((self._edges[1:] != self._edges[:-1]).any(1)).tolist():
            step = previous + 1
            event = self._event(step, feature, "spread", self._describe_switches(step, feature))
            if not self._held[previous, feature]:
                yield self._from_or_to_nothing(event, without=previous, within=step)
            elif not self._held[step, feature] and not self._switches.above[step, :, feature].any():
                yield self._from_or_to_nothing(event, without=step, within=previous)
            elif event.lost:
                yield replace(event, kind="migration" if event.gained else "retreat")
            else:
                yield event

    def _describe_switches(self, step: int, feature: int) -> str:
        before, after = self._switches.before[step, :, feature], self._switches.after[step, :, feature]
        parts = []
        for verb, change in ("rises", after - before), ("falls", before - after):
            if change.max() > 0:
                was, now = (max(each[change.argmax()], 0) for each in (before, after))
                parts.append(f"strength {verb} from {was:.3f} to {now:.3f}")
        return "; ".join(parts)

    def _from_or_to_nothing(self, event: Event, without: int, within: int) -> Event:
        """A birth or a death, unless other features account for it. It is held at one of the two steps only."""
        feature, arriving = event.feature, within > without

        def named(kind: str, reason: str, related: tuple[int, ...] = ()) -> Event:
            return replace(event, kind=kind, related=related, evidence=f"{event.evidence}; {reason}")

        nested, parallel = self._traces.nested, self._traces.parallel
        parents = self._partners(nested, feature, sides=(0,), steps=[without, within])
        for parent, pair in parents.items():
            if nested.cosine[within, :, pair].mean() <= _CANCELLING:
                return named("undecided", f"it cancels feature {parent} on some of its tokens", (parent,))
        # A faint write that lay along a held feature's shows a parent too, where the code has blurred the nesting.
        alike = self._partners(parallel, feature, sides=(0, 1), steps=[without, within])
        for other, pair in alike.items():
            if parallel.cosine[within, :, pair].mean() >= ALIKE:
                return named("undecided", f"it is written just as feature {other} is", (other,))
        first, last = sorted((without, within))
        ratios = {
            o: _kept(parallel, p, first, last)
            for o, p in alike.items()
            if parallel.cosine[without, :, p].min() >= ALIKE
        }
        ratios |= {parent: _kept(nested, pair, first, last) for parent, pair in parents.items()}
        if ratios:
            parent = min(ratios, key=lambda each: abs(np.log(ratios[each])))
            reason = f"it is a part of feature {parent}, and their summed write changes ×{ratios[parent]:.2f}"
            return named(_if_conserved("split" if arriving else "merge", ratios[parent]), reason, (parent,))
        if (given := self._given_by_held(without)[feature]) >= _GIVEN_BY_OTHERS:
            return named("undecided", f"the other features held give {given:.0%} of it")

        low, high = (self._readable[self._run_about(step, feature), :, feature] for step in (without, within))
        low, high = low[low.mean(1).argmin()], high[high.mean(1).argmax()]
        if (high >= np.maximum(2 * low, _LEAST_READABLE)).all():
            kind, before, after = ("birth", low, high) if arriving else ("death", high, low)
            return named(kind, self._describe_readable(before, after))
        return named("undecided", "too little of it is newly readable" if arriving else "it stays as readable")

    def _describe_readable(self, before: np.ndarray, after: np.ndarray) -> str:
        was, now = (max(each.mean(), 0) for each in (before, after))
        beyond = "beyond token identity" if self._traces.knows_tokens else "(token identity included)"
        return f"the share readable {beyond} goes from {was:.0%} to {now:.0%}"

    def _partners(self, pairs: Pairs, feature: int, sides: tuple[int, ...], steps: list[int]) -> dict[int, int]:
        """The pair's index for each partner that is held at the steps."""
        members = pairs.members.numpy()
        found = {int(members[p, 1 - side]): p for side in sides for p in np.flatnonzero(members[:, side] == feature)}
        return {other: int(pair) for other, pair in found.items() if self._held[steps, other].all()}

    def _run_about(self, step: int, feature: int) -> np.ndarray:
        """The unbroken run of steps at which the feature is held, or is not, as at this one."""
        held = self._held[:, feature]
        runs = np.cumsum(np.diff(held, prepend=held[0]))
        return runs == runs[step]

    def _explain_by_held(self, step: int) -> np.ndarray:
        """[feature]: the share of its code that is a linear function of those held at the step."""
        gram, held = self._traces.gram.double(), torch.from_numpy(self._held[step])
        inner = gram[held][:, held]
        inner.diagonal().mul_(1 + 1e-3)
        weights = torch.cholesky_solve(gram[held], torch.linalg.cholesky(inner))
        return ((weights * gram[held]).sum(0) / gram.diagonal().clamp_min(1e-30)).numpy()

    def of_first_features(self) -> Iterator[Event]:
        """Those held at the first checkpoint are innate, unless they were held only through token identity."""
        for feature in np.flatnonzero(self._held[0]).tolist():
            readable = self._readable[self._run_about(0, feature), :, feature]
            mean = readable.mean(1)
            best = readable[mean.argmax()]
            if (readable[0] < _LEAST_READABLE).all() and (best >= _WELL_READABLE).all():
                step = int(np.argmax(mean >= mean.max() / 2))
                yield self._event(step, feature, "birth", self._describe_readable(readable[0], best))
            else:
                yield self._event(0, feature, "innate", "held from the first checkpoint")

    def of_parallel_pairs(self) -> Iterator[Event]:
        """A feature that parts from or joins several others at once has one event, which names them all."""
        pairs = self._traces.parallel
        found: dict[tuple[int, int], list[tuple]] = {}
        cosine, members = pairs.cosine.numpy(), pairs.members.numpy()
        both_held = np.asarray(self._held[:, members].all(2))
        states = (cosine >= ALIKE).all(1).astype(int) - (cosine <= APART).all(1)
        settled = np.full(len(members), -1)
        for step, state in enumerate(states):
            settled[~both_held[step]] = -1
            turned = (settled >= 0) & (state * states[settled, np.arange(len(members))] < 0)
            for pair in np.flatnonzero(turned).tolist():
                ratio = _kept(pairs, pair, settled[pair], step)
                cosines = cosine[[settled[pair], step], :, pair].mean(1)
                kind = _if_conserved("merge" if state[pair] > 0 else "split", ratio)
                for feature, other in (members[pair].tolist(), members[pair, ::-1].tolist()):
                    found.setdefault((step, feature), []).append((kind, other, *cosines, ratio))
            settled[both_held[step] & (state != 0)] = step
        for (step, feature), changes in found.items():
            kind, other, was, now, ratio = min(changes, key=lambda each: (each[0] == "undecided", -max(each[2:4])))
            evidence = f"its cosine with feature {other} goes from {was:.2f} to {now:.2f}"
            related = tuple(sorted(each[1] for each in changes if each[0] == kind))
            yield self._event(step, feature, kind, f"{evidence}, and their summed write changes ×{ratio:.2f}", related)


def _kept(pairs: Pairs, pair: int, before: int, after: int) -> float:
    return (pairs.summed_write(after, pair) + 1e-30) / (pairs.summed_write(before, pair) + 1e-30)


def _if_conserved(kind: str, ratio: float) -> str:
    return kind if 0.5 <= ratio <= 2 else "undecided"
