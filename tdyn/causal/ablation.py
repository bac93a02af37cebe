"""Exact ablation: take something out of what components write, and run the rest of the model.

An edge is a feature k in a component, and it writes â_k · v. Here â is the code as this checkpoint alone gives it, and
v is the feature's decoder in that component. Ablating the edge takes (â_k − its baseline) · v out of the write.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.data import ActivationStats, find_sinks
from crosscoders.dictionary import Readout
from crosscoders.tensors import reciprocal
from tdyn.causal.metrics import Examples
from tdyn.causal.significance import Estimate, estimate
from tdyn.config.tasks import Baseline
from tdyn.model.hooked import Feedback, HookedCheckpoint, StreamEdits, StreamPosition

Edge = tuple[int, int]
"""An edge is given as a component's index and a feature."""

_FIRING_SHARE = 0.5
"""A feature fires where â reaches this share of its usual value. A lower one would count the readout's noise."""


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
    code: Float[Tensor, "row position feature"]
    editable: Bool[Tensor, "row position 1"]


class AblationRunner:
    """Some examples run through a checkpoint, ready to be ablated. The code and means are of limited writes.

    `edges`, `components` and `splices` make edits, and `ablate` runs them. `to` is the baseline that an ablation sets
    its target to: by default the mean on these examples, or else the mean on the probe, zero, or the value on the
    counterfactual text.
    """

    deviation: Float[Tensor, "row position width"]
    """The writes less their baseline are what ablating whole components takes away."""
    code: Float[Tensor, "feature row position"]
    """This is â less its baseline. Like `deviation`, it is zero on tokens that may not be edited."""
    steady: Bool[np.ndarray, " feature"]
    """A steady feature varies so little on this text that setting it to its mean leaves most of it in place."""

    def __init__(
        self, hooked: HookedCheckpoint, dictionary: CheckpointDecoders, examples: Examples, to: Baseline = "mean"
    ) -> None:
        self.hooked = hooked
        self.dictionary = dictionary
        self.examples = examples
        rows = torch.arange(len(examples.ids))
        self._batches = rows.split(hooked.batch_rows(examples.ids))
        self.gradient_batches = rows.split(hooked.gradient_rows(examples.ids))
        self._writes, self._limited, self._raw_code, self._editable = self._read(examples.ids)
        self._subtract_baseline(to)
        self._streams = hooked.streams(examples.ids)
        self._unedited = example_losses(hooked, examples)
        self.loss = self.estimate(self._unedited)

    def _read(self, ids: Int[Tensor, "row position"]) -> _Reading:
        layout = self.hooked.layout
        writes = self.hooked.read(ids)
        usable = self.examples.editable.flatten().to(writes.device)
        stats, limited = self.dictionary.stats, writes
        if stats and stats.usual_norm is not None:
            limited = stats.limit(writes.clone(), layout)
        elif usable.any():
            usable = usable & ~find_sinks(layout.energy(writes), layout, usable)
        code = self.dictionary.readout((limited - self.dictionary.mean) * self.dictionary.inverse_scale)
        by_row = partial(rearrange, pattern="(row position) column -> row position column", row=len(ids))
        return _Reading(by_row(writes), by_row(limited), by_row(code), by_row(usable[:, None]))

    def _subtract_baseline(self, to: Baseline) -> None:
        """Set `deviation`, `code` and `steady`."""
        if to == "counterfactual":
            assert self.examples.counterfactual is not None
            write_baseline, _, code_baseline, also_editable = self._read(self.examples.counterfactual)
            self._editable = self._editable & also_editable
        elif to == "mean":
            weights = self._editable.flatten() / self._editable.sum().clamp_min(1)
            write_baseline = weights @ rearrange(self._limited, "row position width -> (row position) width")
            code_baseline = weights @ rearrange(self._raw_code, "row position feature -> (row position) feature")
        else:
            kept = to == "probe_mean"  # the other choice is zero
            write_baseline = self.dictionary.mean * kept
            code_baseline = self.dictionary.readout.mean * kept
        self.deviation = (self._writes - write_baseline) * self._editable
        by_feature = "row position feature -> feature row position"
        self.code = rearrange((self._raw_code - code_baseline) * self._editable, by_feature).contiguous()
        self.steady = np.zeros(len(self.code), bool)
        if to == "mean":
            variance = rearrange(self.code.square(), "feature row position -> feature (row position)") @ weights
            self.steady = (code_baseline.square() > variance).cpu().numpy()

    @cached_property
    def fires(self) -> Bool[np.ndarray, "feature example"]:
        """Say in which examples each feature fires, or lies as far below its baseline, on an editable token."""
        raw = rearrange(self._raw_code * self._editable, "row position feature -> feature row position")
        peaks = torch.maximum(raw.amax(2), self.code.amin(2).neg())
        by_row = peaks > _FIRING_SHARE * self.dictionary.readout.usual[:, None]
        return self.examples.by_example(by_row.float()) > 0

    def estimate(self, changes: Float[np.ndarray, "*batch example"]) -> Estimate:
        return estimate(changes, self.examples.sizes)

    def edges(self, edges: Iterable[Edge], generator: torch.Generator | None = None) -> Edit:
        """Make the edit that ablates these edges together.

        With a generator it is a control, in which each example has random directions of the same lengths as the v.
        """
        by_component = defaultdict(list)
        for component, feature in edges:
            by_component[int(component)].append(int(feature))
        edit = {}
        for component, features in by_component.items():
            decoders = self.dictionary.decoders[features, self.hooked.layout.columns[component]]
            directions = repeat(decoders, "edge coordinate -> row edge coordinate", row=len(self.examples.ids))
            if generator is not None:
                random = normalize(torch.randn(len(self.examples.sizes), *decoders.shape, generator=generator), dim=2)
                directions = random[self.examples.owners].to(decoders) * directions.norm(dim=2, p=2, keepdim=True)
            edit[component] = Removal(partial(self._written, torch.tensor(features), directions), whole=False)
        return edit

    def _written(
        self,
        features: Int[Tensor, " edge"],
        directions: Float[Tensor, "all_rows edge coordinate"],
        rows: Int[Tensor, " row"],
    ) -> Float[Tensor, "row position coordinate"]:
        code = rearrange(self.code[features[:, None], rows], "edge row position -> row position edge")
        return code @ directions[rows]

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
        losses = torch.zeros(len(edits), len(self.examples.ids), dtype=torch.float64)
        for group in self._groups(edits):
            for rows in self._batches:
                group_losses = self._losses([edits[index] for index in group], rows)
                losses[torch.tensor(group)[:, None], rows] = group_losses.cpu()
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
        copies = max(self.hooked.batch_rows(self.examples.ids) // len(self.examples.ids), 1)
        for indices in by_point.values():
            yield from (indices[start : start + copies] for start in range(0, len(indices), copies))

    def _losses(self, group: list[Edit], rows: Int[Tensor, " row"]) -> Float[Tensor, "edit row"]:
        """Run one batch that has a copy of the rows for each edit of the group."""
        stacked = repeat(rows, "row -> (edit row)", edit=len(group))
        changes = [self._stream_edits(edit, rows) for edit in group]
        added = {point: torch.cat([change.added[point] for change in changes]) for point in changes[0].added}
        # Only an edit at several points has feedback, and that is alone in its group.
        edits = StreamEdits(added, changes[0].feedback, partial(self._stream_after, stacked))
        metric = self.examples.metric
        runs = self.hooked.logit_runs(self.examples.ids[stacked], metric.scored[stacked], edits)
        return rearrange(metric.of_runs(runs, stacked), "(edit row) -> edit row", edit=len(group))

    def _stream_position(self, component: int) -> StreamPosition:
        return self.hooked.stream_positions[self.hooked.layout.names[component]]

    def _stream_after(self, rows: Int[Tensor, " row"], layer: int) -> Float[Tensor, "row position d_model"]:
        return self._streams[layer][rows]

    def _stream_edits(self, edit: Edit, rows: Int[Tensor, " row"]) -> StreamEdits:
        """Work out what to add to the stream, and how later components are to allow for the earlier removals."""
        added: dict[StreamPosition, Tensor] = {}
        feedback: dict[str, Feedback] = {}
        first = min(map(self._stream_position, edit), default=None)
        for component, removal in edit.items():
            name = self.hooked.layout.names[component]
            point = self._stream_position(component)
            amount = removal.amount(rows)
            change = amount @ -self.hooked.bases[name]
            added[point] = change.add_(added[point]) if point in added else change
            if point != first:
                feedback[name] = partial(self._restore, component, None if removal.whole else amount, rows)
        return StreamEdits(added, feedback)

    def _restore(
        self,
        component: int,
        amount: Float[Tensor, "row position coordinate"] | None,
        rows: Int[Tensor, " row"],
        write: Float[Tensor, "row position coordinate"],
    ) -> Float[Tensor, "row position coordinate"]:
        """Give back as much of `amount` as earlier edits have taken out of this write, so that it does not go twice.

        Without an amount, all that they changed is given back.
        """
        gone = (self._writes[rows, :, self.hooked.layout.columns[component]] - write) * self._editable[rows]
        if amount is None:
            return gone
        share = torch.linalg.vecdot(gone, amount) * reciprocal(amount.square().sum(2))
        return share.clamp(0, 1)[..., None] * amount

    def logits(
        self, rows: Int[Tensor, " row"], added: Mapping[StreamPosition, Float[Tensor, "row position d_model"]]
    ) -> Float[Tensor, "token vocabulary"]:
        """Give the logits at these rows' scored positions, with tensors added to the stream."""
        edits = StreamEdits(added, stream_after=partial(self._stream_after, rows))
        return self.hooked.logits(self.examples.ids[rows], self.examples.metric.scored[rows], edits)


@torch.no_grad()
def example_losses(hooked: HookedCheckpoint, examples: Examples) -> Float[np.ndarray, " example"]:
    """Give each example's loss with nothing ablated."""
    ids, metric = examples.ids, examples.metric
    batches = torch.arange(len(ids)).split(hooked.batch_rows(ids))
    losses = [metric.of_runs(hooked.logit_runs(ids[rows], metric.scored[rows]), rows) for rows in batches]
    return examples.by_example(torch.cat(losses))
