"""Exact ablation: take something out of what components write, and run the rest of the model.

An edge is a feature k in a component, and it writes â_k · v. Here â is the code as this checkpoint alone gives it, and
v is the feature's decoder in that component. Ablating the edge takes (â_k − its baseline) · v out of the write.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders import Layout
from crosscoders.data import ActivationStats, find_sinks
from crosscoders.dictionary import Readout
from tdyn.causal.significance import Estimate, estimate
from tdyn.causal.tasks.metrics import Examples
from tdyn.causal.tasks.scoring import Scorer, choose_scorer
from tdyn.causal.tasks.task import Task
from tdyn.config.tasks import Baseline
from tdyn.model.hooked import Feedback, HookedCheckpoint, StreamEdits, StreamPosition

Edge = tuple[int, int]
"""An edge is given as a component's index and a feature."""

_FIRING_SHARE = 0.5
"""A feature fires where â reaches this share of its usual value. A lower one would count the readout's noise."""
_GRADIENTS_SHARE = 0.5
"""Backward passes may take this share of the memory budget. The rest is for the dictionary and the examples' writes."""
_NEGLIGIBLE = 1e-18
"""A square norm is at least this when it divides, so that the quotient and its gradient stay finite."""


@dataclass(frozen=True)
class CheckpointDecoders:
    """One checkpoint's part of the fit, in the components' own coordinates, with its own readout of the code."""

    mean: Float[Tensor, " width"]
    inverse_scale: Float[Tensor, " width"]
    decoders: Float[Tensor, "feature width"]
    """They are zero where the edge is absent."""
    mask: Bool[np.ndarray, "component feature"]
    readout: Readout
    """It gives â from (limited writes − mean) · inverse_scale."""
    stats: ActivationStats | None = None
    """They limit outlying writes as the fit did. Where they have no limit, the fit left attention sinks out."""

    def limit(self, writes: Float[Tensor, "token width"], layout: Layout) -> Float[Tensor, "token width"]:
        return self.stats.limit(writes.clone(), layout) if self.stats else writes

    def read_code(self, limited: Float[Tensor, "*token width"]) -> Float[Tensor, "*token feature"]:
        scaled = rearrange((limited - self.mean) * self.inverse_scale, "... width -> (...) width")
        return self.readout(scaled).unflatten(0, limited.shape[:-1])


@dataclass(frozen=True)
class Removal:
    """What is taken out of one component."""

    amount: Callable[[Int[Tensor, " row"]], Float[Tensor, "row position coordinate"]]
    """It gives what to take out on the given rows of the examples."""
    whole: bool
    """If true, the component is set to its ablated value, whatever earlier edits have made of it."""


Edit = Mapping[int, Removal]
"""An edit holds the removals that are made together, each under its component's index."""


class _Reading(NamedTuple):
    writes: Float[Tensor, "row position width"]
    limited: Float[Tensor, "row position width"]
    editable: Bool[Tensor, "row position 1"]


class AblationRunner:
    """Some examples run through a checkpoint, ready to be ablated. The code and means are of limited writes.

    `edges`, `components` and `splices` make edits, and `ablate` runs them. `to` is the baseline that an ablation sets
    its target to: by default the mean on these examples, or else the mean on the probe, zero, or the value on the
    counterfactual text. Batches that are differentiated take about `memory` bytes. With `shortlist`, a large
    vocabulary is scored as `ShortlistScorer` says.
    """

    deviation: Float[Tensor, "row position width"]
    """The writes less their baseline are what ablating whole components takes away."""

    def __init__(
        self,
        hooked: HookedCheckpoint,
        dictionary: CheckpointDecoders,
        examples: Examples,
        to: Baseline = "mean",
        memory: float = math.inf,
        shortlist: bool = False,
    ) -> None:
        self.hooked = hooked
        self.dictionary = dictionary
        self.examples = examples
        self._to = to
        self._memory = memory
        self.batches = torch.arange(len(examples.ids)).split(hooked.batch_rows(examples.ids))
        writes, self._streams, states = hooked.clean_pass(examples.ids)
        self.scorer = (choose_scorer if shortlist else Scorer)(hooked, examples.metric, states)
        self.writes, self._limited, self._editable = self._read(writes)
        if to == "counterfactual":
            assert examples.counterfactual is not None
            baseline, self._counterfactual, also_editable = self._read(hooked.read(examples.counterfactual))
            self._editable = self._editable & also_editable
        else:
            baseline = self._mean(self._limited) if to == "mean" else dictionary.mean * (to == "probe_mean")
        self.deviation = (self.writes - baseline).mul_(self._editable)

    @cached_property
    def gradient_batches(self) -> tuple[Int[Tensor, " _row"], ...]:
        ids = self.examples.ids
        return torch.arange(len(ids)).split(self.hooked.gradient_rows(ids, self._memory))

    def _read(self, writes: Float[Tensor, "token width"]) -> _Reading:
        layout, stats = self.hooked.layout, self.dictionary.stats
        usable = self.examples.editable.flatten().to(writes.device)
        if (not stats or stats.usual_norm is None) and usable.any():
            usable = usable & ~find_sinks(layout.energy(writes), layout, usable)
        by_row = partial(rearrange, pattern="(row position) column -> row position column", row=len(self.examples.ids))
        return _Reading(by_row(writes), by_row(self.dictionary.limit(writes, layout)), by_row(usable[:, None]))

    def _mean(self, values: Float[Tensor, "row position column"]) -> Float[Tensor, " column"]:
        """Average over the editable tokens."""
        weights = self._editable.flatten() / self._editable.sum().clamp_min(1)
        return weights @ rearrange(values, "row position column -> (row position) column")

    @cached_property
    def _raw_code(self) -> Float[Tensor, "row position feature"]:
        return self.dictionary.read_code(self._limited)

    @cached_property
    def _code_baseline(self) -> Float[Tensor, "*token feature"]:
        if self._to == "counterfactual":
            return self.dictionary.read_code(self._counterfactual)
        if self._to == "mean":
            return self._mean(self._raw_code)
        return self.dictionary.readout.mean * (self._to == "probe_mean")

    @cached_property
    def code(self) -> Float[Tensor, "feature row position"]:
        """This is â less its baseline. Like `deviation`, it is zero on tokens that may not be edited."""
        centred = (self._raw_code - self._code_baseline).mul_(self._editable)
        return rearrange(centred, "row position feature -> feature row position").contiguous()

    @cached_property
    def steady(self) -> Bool[np.ndarray, " feature"]:
        """A steady feature varies so little on this text that setting it to its mean leaves most of it in place."""
        if self._to != "mean":
            return np.zeros(len(self.code), bool)
        variance = self._mean((self._raw_code - self._code_baseline).square_())
        return (self._code_baseline.square() > variance).cpu().numpy()

    @cached_property
    def _unedited(self) -> Float[np.ndarray, " example"]:
        return self.examples.by_example(self.scorer.unedited)

    @cached_property
    def loss(self) -> Estimate:
        return self.estimate(self._unedited)

    @cached_property
    def fires(self) -> Bool[np.ndarray, "feature example"]:
        """Say in which examples each feature fires, or lies as far below its baseline, on an editable token."""
        peaks = torch.maximum((self._raw_code * self._editable).amax(1).T, self.code.amin(2).neg())
        by_row = peaks > _FIRING_SHARE * self.dictionary.readout.usual[:, None]
        return self.examples.by_example(by_row.float()) > 0

    def estimate(self, changes: Float[np.ndarray, "*batch example"]) -> Estimate:
        return estimate(changes, self.examples.sizes)

    def edges(
        self,
        edges: Iterable[Edge],
        generator: torch.Generator | None = None,
        shares: Float[Tensor, " edge"] | None = None,
    ) -> Edit:
        """Make the edit that ablates these edges together, each in full or by its one of the `shares`.

        With a generator it is a control, in which each example has random directions of the same lengths as the v.
        """
        by_component = defaultdict(list)
        for index, (component, feature) in enumerate(edges):
            by_component[int(component)].append((index, int(feature)))
        edit = {}
        for component, members in by_component.items():
            indices, features = torch.tensor(members).T
            decoders = self.dictionary.decoders[features, self.hooked.layout.columns[component]]
            decoders = decoders if shares is None else decoders * shares[indices, None]
            directions = decoders[None]
            if generator is not None:
                random = normalize(torch.randn(len(self.examples.sizes), *decoders.shape, generator=generator), dim=2)
                directions = random[self.examples.owners].to(decoders) * directions.norm(dim=2, p=2, keepdim=True)
            edit[component] = Removal(partial(self._written, features, directions), whole=False)
        return edit

    def _written(
        self,
        features: Int[Tensor, " edge"],
        directions: Float[Tensor, "all_rows edge coordinate"],
        rows: Int[Tensor, " row"],
    ) -> Float[Tensor, "row position coordinate"]:
        code = rearrange(self.code[features[:, None], rows], "edge row position -> row position edge")
        return code @ (directions[0] if len(directions) == 1 else directions[rows])

    def components(self, components: Iterable[int], amounts: Float[Tensor, "row position width"] | None = None) -> Edit:
        """Make the edit that takes `amounts` out of these components. By default it sets them to their baseline."""
        taken = self.deviation if amounts is None else amounts
        columns = self.hooked.layout.columns
        return {component: Removal(taken[..., columns[component]].__getitem__, whole=True) for component in components}

    def reconstruction(self) -> Float[Tensor, "row position width"]:
        """Give the part of `deviation` that the present edges write."""
        return einsum(self.code, self.dictionary.decoders, "feature row position, feature width -> row position width")

    def splices(self) -> list[Edit]:
        """Make two edits, which replace every component by its masked reconstruction and by its mean on the probe."""
        centred = self._limited - self.dictionary.mean
        error = centred - (self._raw_code - self.dictionary.readout.mean) @ self.dictionary.decoders
        everything = range(len(self.hooked.layout.names))
        return [self.components(everything, amounts * self._editable) for amounts in (error, centred)]

    @torch.no_grad()
    def ablate(self, edits: Sequence[Edit]) -> Float[np.ndarray, "edit example"]:
        """Make each edit alone, and give the rise in each example's loss."""
        losses = self.writes.new_zeros(len(edits), len(self.examples.ids), dtype=torch.float64)
        for group in self._groups(edits):
            members = [edits[index] for index in group]
            together = torch.cat([self.losses_under(members, rows) for rows in self.batches], dim=1)
            for index, own in zip(group, together, strict=True):
                losses[index] = own
        return self.rises(losses)

    def rises(self, losses: Float[Tensor, "edit row"]) -> Float[np.ndarray, "edit example"]:
        return self.examples.by_example(losses) - self._unedited

    def _groups(self, edits: Sequence[Edit]) -> Iterator[list[int]]:
        """Edits at one and the same point in the stream share a batch, as far as the text leaves room."""
        by_point = defaultdict(list)
        for index, edit in enumerate(edits):
            points = {self._stream_position(component) for component in edit}
            if len(points) == 1:
                by_point[points.pop()].append(index)
            else:
                yield [index]
        room = self.hooked.batch_rows(self.examples.ids) // len(self.examples.ids)
        copies = max(room, 1) if self.scorer.takes_copies else 1
        for indices in by_point.values():
            yield from (indices[start : start + copies] for start in range(0, len(indices), copies))

    def losses_under(self, group: list[Edit], rows: Int[Tensor, " row"]) -> Float[Tensor, "edit row"]:
        """Run one batch that has a copy of the rows for each edit of the group."""
        stacked = repeat(rows, "row -> (edit row)", edit=len(group))
        changes = [self.stream_edits(edit, rows) for edit in group]
        added = {point: torch.cat([change.added[point] for change in changes]) for point in changes[0].added}
        # Only an edit at several points has feedback, and that is alone in its group.
        losses = self.scorer.losses(self.final_states(stacked, StreamEdits(added, changes[0].feedback)), stacked)
        return rearrange(losses, "(edit row) -> edit row", edit=len(group))

    def _stream_position(self, component: int) -> StreamPosition:
        return self.hooked.stream_positions[self.hooked.layout.names[component]]

    def stream_edits(self, edit: Edit, rows: Int[Tensor, " row"]) -> StreamEdits:
        amounts = {component: removal.amount(rows) for component, removal in edit.items()}
        whole = [component for component, removal in edit.items() if removal.whole]
        return stream_edits(self.hooked, amounts, whole, cache(lambda: (self.writes[rows], self._editable[rows])))

    def losses_with(
        self, rows: Int[Tensor, " row"], added: Mapping[StreamPosition, Float[Tensor, "row position d_model"]]
    ) -> Float[Tensor, " row"]:
        """Give these rows' losses, with tensors added to the stream."""
        return self.scorer.losses(self.final_states(rows, StreamEdits(added)), rows)

    def final_states(self, rows: Int[Tensor, " row"], edits: StreamEdits) -> Float[Tensor, "row position state"]:
        """Run these rows from the first edit on, as far as the LM head."""
        resuming = replace(edits, stream_after=lambda layer: self._streams[layer][rows])
        return self.hooked.final_states(self.examples.ids[rows], resuming)


@dataclass(frozen=True)
class TaskRunners:
    """A task's three texts at one checkpoint. Each is run when it is first needed, and then serves every measure."""

    hooked: HookedCheckpoint
    dictionary: CheckpointDecoders
    task: Task
    budget: int
    """This is `budget.memory` in bytes."""
    shortlist: bool = False

    def _runner(self, examples: Examples) -> AblationRunner:
        memory = _GRADIENTS_SHARE * self.budget
        return AblationRunner(self.hooked, self.dictionary, examples, self.task.config.to, memory, self.shortlist)

    @cached_property
    def screen(self) -> AblationRunner:
        return self._runner(self.task.screen)

    @cached_property
    def test(self) -> AblationRunner:
        return self._runner(self.task.test)

    @cached_property
    def reserve(self) -> AblationRunner:
        assert self.task.reserve is not None
        return self._runner(self.task.reserve)


def stream_edits(
    hooked: HookedCheckpoint,
    amounts: Mapping[int, Float[Tensor, "row position _coordinate"]],
    whole: Collection[int],
    unedited: Callable[[], tuple[Float[Tensor, "row position width"], Bool[Tensor, "row position 1"]]],
) -> StreamEdits:
    """Work out what to add to the stream to take these amounts out, and how later components allow for earlier ones.

    A later component gets back as much of its amount as earlier edits have taken out of its write, so that nothing
    goes twice. One that is to go `whole` gets back all that they changed. `unedited` gives the writes with no edit, and
    the tokens that may be edited.
    """

    def restore(
        component: int, write: Float[Tensor, "row position coordinate"]
    ) -> Float[Tensor, "row position coordinate"]:
        (writes, editable), amount = unedited(), amounts[component]
        gone = (writes[..., hooked.layout.columns[component]] - write) * editable
        if component in whole:
            return gone
        share = torch.linalg.vecdot(gone, amount) / amount.square().sum(2).clamp_min(_NEGLIGIBLE)
        return share.clamp(0, 1)[..., None] * amount

    added: dict[StreamPosition, Tensor] = {}
    feedback: dict[str, Feedback] = {}
    names = {component: hooked.layout.names[component] for component in amounts}
    first = min((hooked.stream_positions[name] for name in names.values()), default=None)
    for component, name in names.items():
        point, change = hooked.stream_positions[name], amounts[component] @ -hooked.bases[name]
        added[point] = change.add_(added[point]) if point in added else change
        if point != first:
            feedback[name] = partial(restore, component)
    return StreamEdits(added, feedback)


@torch.no_grad()
def example_losses(hooked: HookedCheckpoint, examples: Examples) -> Float[np.ndarray, " example"]:
    """Give each example's loss with nothing ablated."""
    ids, metric = examples.ids, examples.metric
    batches = torch.arange(len(ids)).split(hooked.batch_rows(ids))
    losses = [metric.of_runs(hooked.logit_runs(ids[rows], metric.scored[rows]), rows) for rows in batches]
    return examples.by_example(torch.cat(losses))
