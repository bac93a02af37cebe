"""Naming what happened to each feature: a birth, a split, a move, or the reverse of one. See docs/lineage.md."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float

from crosscoders.lineage.directions import ALIKE, APART, Pairs
from crosscoders.lineage.measure import Traces
from crosscoders.lineage.switches import find_switches

_LEAST_READABLE = 0.05
"""A birth must bring readability to this, because the doubling of a share near 0 may be noise."""
_WELL_READABLE = 0.3
"""A feature that is held from the start has no switch to show for its birth, so it must become this readable."""
_CANCELLING = -0.7
"""At this cosine or below, a part mostly undoes its parent's write, and is not taken for a feature of its own."""
_GIVEN_BY_OTHERS = 0.5
"""A feature is not new if those already held give this share of its variance. Less would leave more undecided."""
_CONSERVED = 2
"""A split or merge may change the pair's summed write by up to this factor, which is the least that makes a switch."""
_MOVED = 0.5
"""A feature migrates if it leaves this share of its components as it reaches others."""
_RIDGE = 1e-3
"""This share is added to the diagonal of AᵀA, so that collinear features can be regressed on."""


@dataclass(frozen=True)
class Event:
    """One thing that happened to a feature between two checkpoints. Components are given by their indices."""

    step: int
    """The index of the first checkpoint after it."""
    feature: int
    kind: str
    """It is innate, birth, death, split, merge, spread, retreat, migration or undecided."""
    components: tuple[int, ...]
    """Those that gained or lost the feature; where none did, those that hold it."""
    gained: tuple[int, ...]
    lost: tuple[int, ...]
    related: tuple[int, ...]
    """The other features that take part, such as the parent in a split."""
    evidence: str
    """The measurements behind the verdict, in words."""


class _Verdict(NamedTuple):
    kind: str
    reason: str
    related: tuple[int, ...] = ()


class _PairChange(NamedTuple):
    """A feature's direction has parted from another's, or joined it."""

    kind: str
    other: int
    cosine_before: float
    cosine_after: float
    write_ratio: float


def name_events(traces: Traces, threshold: float, device: torch.device) -> list[Event]:
    """Name at most one event for each feature and step, in the order of step and then of feature.

    The `device` solves the regressions among features.
    """
    namer = _Namer(traces, threshold, device)
    events: dict[tuple[int, int], Event] = {}
    # Later ones explain, and so replace, earlier ones.
    for event in (*namer.of_edges(), *namer.of_first_features(), *namer.of_parallel_pairs()):
        events[event.step, event.feature] = event
    return [events[key] for key in sorted(events)]


class _Namer:
    def __init__(self, traces: Traces, threshold: float, device: torch.device) -> None:
        self._traces = traces
        self._switches = find_switches(traces, threshold)
        self._edges = self._switches.held
        self._held: Bool[np.ndarray, "step feature"] = np.asarray(self._edges.any(1))
        self._readable = traces.readable.numpy()
        self._gram = traces.gram.to(device)
        self._given_by_held: dict[int, dict[int, float]] = {}

    def _event(self, step: int, feature: int, kind: str, evidence: str, related: tuple[int, ...] = ()) -> Event:
        before, after = self._edges[max(step - 1, 0), :, feature], self._edges[step, :, feature]
        gained, lost = _indices(after & ~before), _indices(before & ~after)
        components = tuple(sorted(gained + lost)) or _indices(after)
        return Event(step, feature, kind, components, gained, lost, related, evidence)

    def of_edges(self) -> Iterator[Event]:
        """Yield an event for each step at which some of a feature's edges switch."""
        for previous, feature in np.argwhere((self._edges[1:] != self._edges[:-1]).any(1)).tolist():
            step = previous + 1
            event = self._event(step, feature, "spread", self._describe_switches(step, feature))
            if not self._held[previous, feature]:
                yield self._from_or_to_nothing(event, absent=previous, present=step)
            elif not self._held[step, feature] and not self._switches.above[step, :, feature].any():
                yield self._from_or_to_nothing(event, absent=step, present=previous)
            elif event.lost:
                yield replace(event, kind=self._name_exchange(event) if event.gained else "retreat")
            else:
                yield event

    def _name_exchange(self, event: Event) -> str:
        """A feature of many edges often gains one as it loses another, by chance. That goes by the larger change."""
        step, feature = event.step, event.feature
        if len(event.lost) >= _MOVED * self._edges[step - 1, :, feature].sum():
            return "migration"
        change = self._switches.after[step, :, feature] - self._switches.before[step, :, feature]
        return "spread" if change.sum() >= 0 else "retreat"

    def _describe_switches(self, step: int, feature: int) -> str:
        before, after = self._switches.before[step, :, feature], self._switches.after[step, :, feature]
        parts = []
        for verb, change in ("rises", after - before), ("falls", before - after):
            if change.max() > 0:
                component = change.argmax()
                parts.append(f"strength {verb} from {max(before[component], 0):.3f} to {max(after[component], 0):.3f}")
        return "; ".join(parts)

    def _from_or_to_nothing(self, event: Event, absent: int, present: int) -> Event:
        """Name a birth or a death, unless it rests on a few tokens or other features account for it.

        The feature is held at the step `present`, and not at the step `absent`.
        """
        feature = event.feature
        verdict = (
            self._judge_by_support(feature, present)
            or self._judge_by_others(feature, absent, present)
            or self._judge_by_readability(feature, absent, present)
        )
        return replace(
            event, kind=verdict.kind, related=verdict.related, evidence=f"{event.evidence}; {verdict.reason}"
        )

    def _judge_by_support(self, feature: int, present: int) -> _Verdict | None:
        """Return None if some edge that holds the feature rests on more than a few tokens and documents."""
        if (self._edges[present, :, feature] & self._traces.supported[present, :, feature].numpy()).any():
            return None
        return _Verdict("undecided", "it rests on a few tokens or documents")

    def _judge_by_others(self, feature: int, absent: int, present: int) -> _Verdict | None:
        """Return None unless the features that are held at both steps account for this one."""
        nested, parallel = self._traces.nested, self._traces.parallel
        parents = self._partners(nested, feature, sides=(0,), steps=[absent, present])
        for parent, pair in parents.items():
            if nested.cosine[present, :, pair].mean() <= _CANCELLING:
                return _Verdict("undecided", f"it cancels feature {parent} on some of its tokens", (parent,))
        alike = self._partners(parallel, feature, sides=(0, 1), steps=[absent, present])
        for other, pair in alike.items():
            if parallel.cosine[present, :, pair].mean() >= ALIKE:
                return _Verdict("undecided", f"it is written just as feature {other} is", (other,))

        # A faint write that lay along a held feature's shows a parent too, where the code has blurred the nesting.
        before, after = sorted((absent, present))
        ratios = {
            other: _write_ratio(parallel, pair, before, after)
            for other, pair in alike.items()
            if parallel.cosine[absent, :, pair].min() >= ALIKE
        }
        ratios |= {parent: _write_ratio(nested, pair, before, after) for parent, pair in parents.items()}
        if ratios:
            parent = min(ratios, key=lambda candidate: abs(np.log(ratios[candidate])))
            reason = f"it is a part of feature {parent}, and their summed write changes ×{ratios[parent]:.2f}"
            return _Verdict(_if_conserved("split" if present > absent else "merge", ratios[parent]), reason, (parent,))
        if absent not in self._given_by_held:
            self._given_by_held[absent] = self._explain_by_held(absent)
        if (given := self._given_by_held[absent][feature]) >= _GIVEN_BY_OTHERS:
            return _Verdict("undecided", f"the other features held give {given:.0%} of it")
        return None

    def _judge_by_readability(self, feature: int, absent: int, present: int) -> _Verdict:
        """On both halves, the best readability while the feature is held must be twice the worst while it is not."""
        arriving = present > absent
        while_absent = self._readable[self._run_about(absent, feature), :, feature]
        while_present = self._readable[self._run_about(present, feature), :, feature]
        worst = while_absent[while_absent.mean(1).argmin()]
        best = while_present[while_present.mean(1).argmax()]
        if not (best >= np.maximum(2 * worst, _LEAST_READABLE)).all():
            return _Verdict("undecided", "too little of it is newly readable" if arriving else "it stays as readable")
        if arriving:
            return _Verdict("birth", self._describe_readable(worst, best))
        return _Verdict("death", self._describe_readable(best, worst))

    def _describe_readable(self, before: Float[np.ndarray, " half"], after: Float[np.ndarray, " half"]) -> str:
        beyond = "beyond token identity" if self._traces.knows_tokens else "(token identity included)"
        return f"the share readable {beyond} goes from {max(before.mean(), 0):.0%} to {max(after.mean(), 0):.0%}"

    def _partners(self, pairs: Pairs, feature: int, sides: tuple[int, ...], steps: list[int]) -> dict[int, int]:
        """Map each partner that is held at the steps to its pair. `sides` says which member the feature may be."""
        members = pairs.members.numpy()
        pair_of = {
            int(members[pair, 1 - side]): pair for side in sides for pair in _indices(members[:, side] == feature)
        }
        return {partner: pair for partner, pair in pair_of.items() if self._held[steps, partner].all()}

    def _run_about(self, step: int, feature: int) -> Bool[np.ndarray, " step"]:
        """Mark the unbroken run of steps at which the feature is held, or is not, as at this one."""
        held = self._held[:, feature]
        runs = np.cumsum(np.diff(held, prepend=held[0]))
        return runs == runs[step]

    def _explain_by_held(self, step: int) -> dict[int, float]:
        """Give the share of a feature's variance that is a linear function of those held at the step.

        It is found for the features that are not held there, but are at the step before or after.
        """
        nearby = np.flatnonzero(self._held[max(step - 1, 0) : step + 2].any(0) & ~self._held[step])
        gram = self._gram
        held, asked = (torch.from_numpy(each).to(gram.device) for each in (np.flatnonzero(self._held[step]), nearby))
        among_held = gram[held[:, None], held].double()
        among_held.diagonal().mul_(1 + _RIDGE)
        factor = torch.linalg.cholesky(among_held)
        whitened = torch.linalg.solve_triangular(factor, gram[held[:, None], asked].double(), upper=False)
        shares = whitened.square_().sum(0) / gram.diagonal()[asked].clamp_min(1e-30)
        return dict(zip(nearby.tolist(), shares.tolist(), strict=True))

    def of_first_features(self) -> Iterator[Event]:
        """Those held at the first checkpoint are innate, unless they were held only through token identity."""
        for feature in _indices(self._held[0]):
            readable = self._readable[self._run_about(0, feature), :, feature]
            mean = readable.mean(1)
            best = readable[mean.argmax()]
            if (readable[0] < _LEAST_READABLE).all() and (best >= _WELL_READABLE).all():
                step = int(np.argmax(mean >= mean.max() / 2))
                birth = _Verdict("birth", self._describe_readable(readable[0], best))
                verdict = self._judge_by_support(feature, step) or birth
                yield self._event(step, feature, verdict.kind, verdict.reason)
            else:
                yield self._event(0, feature, "innate", "held from the first checkpoint")

    def of_parallel_pairs(self) -> Iterator[Event]:
        """A feature that parts from or joins several others at once has one event, which names them all."""
        for (step, feature), changes in self._find_pair_changes().items():
            clearest = min(
                changes,
                key=lambda change: (change.kind == "undecided", -max(change.cosine_before, change.cosine_after)),
            )
            evidence = (
                f"its cosine with feature {clearest.other} goes from {clearest.cosine_before:.2f} "
                f"to {clearest.cosine_after:.2f}, and their summed write changes ×{clearest.write_ratio:.2f}"
            )
            related = tuple(sorted(change.other for change in changes if change.kind == clearest.kind))
            yield self._event(step, feature, clearest.kind, evidence, related)

    def _find_pair_changes(self) -> dict[tuple[int, int], list[_PairChange]]:
        """Find where pairs that stay held go from alike to apart or back, on both halves. Keys are (step, feature)."""
        pairs = self._traces.parallel
        cosine = pairs.cosine.numpy()
        members = pairs.members.numpy()
        both_held = np.asarray(self._held[:, members].all(2))
        states = (cosine >= ALIKE).all(1).astype(int) - (cosine <= APART).all(1)  # 1 alike, −1 apart, 0 between
        last_settled = np.full(len(members), -1)  # the latest step at which the pair was alike or apart, if any
        changes: dict[tuple[int, int], list[_PairChange]] = {}
        for step, state in enumerate(states):
            last_settled[~both_held[step]] = -1
            flipped = (last_settled >= 0) & (state * states[last_settled, np.arange(len(members))] < 0)
            for pair in _indices(flipped):
                ratio = _write_ratio(pairs, pair, last_settled[pair], step)
                before, after = cosine[[last_settled[pair], step], :, pair].mean(1)
                kind = _if_conserved("merge" if state[pair] > 0 else "split", ratio)
                for feature, other in (members[pair].tolist(), members[pair, ::-1].tolist()):
                    changes.setdefault((step, feature), []).append(_PairChange(kind, other, before, after, ratio))
            last_settled[both_held[step] & (state != 0)] = step
        return changes


def _indices(chosen: Bool[np.ndarray, " item"]) -> tuple[int, ...]:
    return tuple(np.flatnonzero(chosen).tolist())


def _write_ratio(pairs: Pairs, pair: int, before: int, after: int) -> float:
    """Return the factor by which the pair's summed write changes between two steps."""
    return (pairs.summed_write(after, pair) + 1e-30) / (pairs.summed_write(before, pair) + 1e-30)


def _if_conserved(kind: str, ratio: float) -> str:
    return kind if 1 / _CONSERVED <= ratio <= _CONSERVED else "undecided"
