"""Exact ablation: take something out of what components write, and run the rest of the model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from crosscoders.data import find_sinks
from crosscoders.dictionary import Readout
from crosscoders.tensors import reciprocal
from tdyn.causal.metrics import Examples
from tdyn.causal.significance import Estimate, estimate
from tdyn.config.tasks import Baseline
from tdyn.model.hooked import HookedCheckpoint, StreamPosition

Edge = tuple[int, int]
"""A component's index, and a feature."""


@dataclass(frozen=True)
class CheckpointDecoders:
    """One checkpoint's part of the fit, in the components' own coordinates, with its own readout of the code."""

    mean: Tensor
    """[width]"""
    inverse_scale: Tensor
    decoders: Tensor
    """[feature, width], masked."""
    mask: np.ndarray
    """[component, feature]"""
    readout: Readout


@dataclass(frozen=True)
class Removal:
    """What is taken out of one component."""

    amount: Callable[[Tensor], Tensor]
    """[row, position, coordinate] for the given rows."""
    whole: bool
    """Whether the component is set to its ablated value, whatever earlier edits have made of it."""


Edit = Mapping[int, Removal]
"""By component."""


class AblationRunner:
    """Some examples run through a checkpoint, ready to be ablated. Attention sinks are never edited."""

    def __init__(
        self, hooked: HookedCheckpoint, dictionary: CheckpointDecoders, examples: Examples, to: Baseline = "mean"
    ) -> None:
        self.hooked, self.dictionary, self.examples = hooked, dictionary, examples
        self._batches = torch.arange(len(examples.ids)).split(hooked.batch_rows(examples.ids))
        self.gradient_batches = torch.arange(len(examples.ids)).split(hooked.gradient_rows(examples.ids))
        self._writes, self._read, editable = self._look(examples.ids)
        if to == "counterfactual":
            assert examples.counterfactual is not None
            *baselines, also_editable = self._look(examples.counterfactual)
            editable = editable & also_editable
        elif to == "mean":
            weights = editable.flatten() / editable.sum().clamp_min(1)
            baselines = [weights @ each.flatten(0, 1) for each in (self._writes, self._read)]
        else:
            baselines = [each * (to == "probe_mean") for each in (dictionary.mean, dictionary.readout.mean)]
        self._editable = editable
        self.deviation = (self._writes - baselines[0]) * editable
        """[row, position, width]: what ablating a whole component takes away."""
        self.code = ((self._read - baselines[1]) * editable).permute(2, 0, 1).contiguous()
        """[feature, row, position]: â minus its baseline."""
        self.steady = np.zeros(len(self.code), bool)
        """[feature]: so even on this text that setting it to its mean leaves most of it in place."""
        if to == "mean":
            self.steady = (baselines[1].square() > self.code.square().flatten(1) @ weights).cpu().numpy()
        self._streams = hooked.streams(examples.ids)
        self._unedited = example_losses(hooked, examples)
        self.loss = self.estimate(self._unedited)

    def _look(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The writes, their code, and the tokens that may be edited."""
        writes, layout = self.hooked.read(ids), self.hooked.layout
        usable = self.examples.editable.flatten().to(writes.device)
        if usable.any():
            usable = usable & ~find_sinks(layout.energy(writes), layout, usable)
        code = self.dictionary.readout((writes - self.dictionary.mean) * self.dictionary.inverse_scale)
        return writes.unflatten(0, ids.shape), code.unflatten(0, ids.shape), usable.view(*ids.shape, 1)

    def estimate(self, changes: np.ndarray) -> Estimate:
        return estimate(changes, self.examples.sizes)

    def edges(self, edges: Iterable[Edge], generator: torch.Generator | None = None) -> Edit:
        """With a generator, each example has random directions of the same lengths in place of the v."""
        features = defaultdict(list)
        for component, feature in edges:
            features[int(component)].append(int(feature))
        edit = {}
        for component, held in features.items():
            directions = self.dictionary.decoders[held, self.hooked.layout.columns[component]]
            by_row = directions.expand(len(self.examples.ids), -1, -1)
            if generator is not None:
                random = torch.randn(len(self.examples.sizes), *directions.shape, generator=generator)
                by_row = normalize(random, dim=2)[self.examples.owners].to(directions) * by_row.norm(2, 2, keepdim=True)
            edit[component] = Removal(partial(self._written, torch.tensor(held), by_row), whole=False)
        return edit

    def _written(self, features: Tensor, directions: Tensor, rows: Tensor) -> Tensor:
        return self.code[features[:, None], rows].permute(1, 2, 0) @ directions[rows]

    def components(self, components: Iterable[int], amounts: Tensor | None = None) -> Edit:
        """By default to their baseline. `amounts` is [row, position, width]."""
        taken, columns = self.deviation if amounts is None else amounts, self.hooked.layout.columns
        return {each: Removal(taken[..., columns[each]].__getitem__, whole=True) for each in components}

    def reconstruction(self) -> Tensor:
        """[row, position, width]: the part of `deviation` that the present edges write."""
        return torch.einsum("krp,kw->rpw", self.code, self.dictionary.decoders)

    def splices(self) -> list[Edit]:
        """Every component replaced by its masked reconstruction, and by its mean."""
        centred, everything = (self._writes - self.dictionary.mean), range(len(self.hooked.layout.names))
        error = centred - (self._read - self.dictionary.readout.mean) @ self.dictionary.decoders
        return [self.components(everything, amounts * self._editable) for amounts in (error, centred)]

    def ablate(self, edits: Sequence[Edit]) -> np.ndarray:
        """[edit, example]: the rise in loss."""
        losses = torch.zeros(len(edits), len(self.examples.ids), dtype=torch.float64)
        with torch.no_grad():
            for group in self._groups(edits):
                for rows in self._batches:
                    stacked = rows.repeat(len(group))
                    changes = [self._changes(edits[index], rows) for index in group]
                    added = {place: torch.cat([each[place] for each, _ in changes]) for place in changes[0][0]}
                    runs = self.hooked.logit_runs(*self._pass(stacked, added, changes[0][1]))
                    found = self.examples.metric.of_runs(runs, stacked)
                    losses[torch.tensor(group)[:, None], rows] = found.view(len(group), -1).cpu()
        return self.examples.by_example(losses) - self._unedited

    def _groups(self, edits: Sequence[Edit]) -> Iterator[list[int]]:
        """Edits at one and the same place share a batch, as far as the text leaves room."""
        by_place = defaultdict(list)
        for index, edit in enumerate(edits):
            places = {self._place(component) for component in edit}
            if len(places) == 1:
                by_place[places.pop()].append(index)
            else:
                yield [index]
        copies = max(self.hooked.batch_rows(self.examples.ids) // len(self.examples.ids), 1)
        for indices in by_place.values():
            yield from (indices[start : start + copies] for start in range(0, len(indices), copies))

    def _place(self, component: int) -> StreamPosition:
        return self.hooked.places[self.hooked.layout.names[component]]

    def _changes(
        self, edit: Edit, rows: Tensor
    ) -> tuple[dict[StreamPosition, Tensor], dict[str, Callable[[Tensor], Tensor]]]:
        """What to add to the stream, and how later components are to allow for the earlier edits."""
        added: dict[StreamPosition, Tensor] = {}
        feedback: dict[str, Callable[[Tensor], Tensor]] = {}
        first = min(map(self._place, edit), default=None)
        for component, removal in edit.items():
            name, place = self.hooked.layout.names[component], self._place(component)
            amount = removal.amount(rows)
            change = amount @ -self.hooked.bases[name]
            added[place] = change.add_(added[place]) if place in added else change
            if place != first:
                feedback[name] = partial(self._restore, component, None if removal.whole else amount, rows)
        return added, feedback

    def _restore(self, component: int, amount: Tensor | None, rows: Tensor, write: Tensor) -> Tensor:
        """Earlier edits may already have taken some of the amount out of this write, and it must not go twice."""
        gone = (self._writes[rows, :, self.hooked.layout.columns[component]] - write) * self._editable[rows]
        if amount is None:
            return gone
        share = torch.linalg.vecdot(gone, amount) * reciprocal(amount.square().sum(2))
        return share.clamp(0, 1)[..., None] * amount

    def logits(self, rows: Tensor, added: Mapping[StreamPosition, Tensor]) -> Tensor:
        return self.hooked.logits(*self._pass(rows, added, {}))

    def _pass(
        self, rows: Tensor, added: Mapping[StreamPosition, Tensor], feedback: Mapping[str, Callable[..., Tensor]]
    ) -> tuple:
        ids, scored = self.examples.ids[rows], self.examples.metric.scored[rows]
        return ids, scored, added, feedback, lambda layer: self._streams[layer][rows]


@torch.no_grad()
def example_losses(hooked: HookedCheckpoint, examples: Examples) -> np.ndarray:
    """With nothing ablated."""
    ids, metric = examples.ids, examples.metric
    batches = torch.arange(len(ids)).split(hooked.batch_rows(ids))
    return examples.by_example(
        torch.cat([metric.of_runs(hooked.logit_runs(ids[r], metric.scored[r]), r) for r in batches])
    )
