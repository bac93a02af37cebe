"""One checkpoint under study: reading and editing what its components write.

A component is kept in coordinates that have the lengths and angles of its write to the residual
stream. Its basis, which has orthonormal rows, takes them back to the stream.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from crosscoders import InputError, Layout
from tdyn.config.schema import ComponentsConfig
from tdyn.model.architecture import HookOutput, Writer, find_layers

_BATCH_TOKENS = {"cpu": 4096, "cuda": 16384}
_LOGITS_IN_CACHE, _LOGITS_AT_ONCE = 2**22, {"cpu": 2**26, "cuda": 2**29}
_TOLERANCE = 1e-3
_AFTER_ATTENTION, _AFTER_MLP, _AFTER_LAYER = range(3)
_Hook = tuple[Writer, Callable[[HookOutput], Any]]


class StreamPosition(NamedTuple):
    """A point in the residual stream. Places sort in the order of the forward pass."""

    layer: int
    stage: int


class _Finished(Exception):
    """Ends a forward pass after the last layer that is read."""


@dataclass(frozen=True)
class _Tap:
    """Components of one size that share a writer."""

    names: list[str]
    writer: Writer
    transform: Tensor | None
    """[component, input, coordinate]; None where the writer's output is the coordinates."""
    bases: Tensor
    """[component, coordinate, d_model]"""

    @classmethod
    def projected(cls, names: list[str], writer: Writer) -> "_Tap":
        """Each takes an equal run of the writer's inputs, which reach the stream through weights W."""
        weights = writer.weights.unflatten(0, (len(names), -1))
        count, inputs, d_model = weights.shape
        if inputs >= d_model:
            return cls(names, writer, weights, torch.eye(d_model).to(weights).expand(count, -1, -1))
        left, singular, right = torch.linalg.svd(weights.double(), full_matrices=False)
        root = left * singular[:, None] @ left.mT  # (W Wᵀ)^½
        return cls(names, writer, root.float(), (left @ right).float())

    def coordinates(self, written: HookOutput) -> Tensor:
        """[token, component, coordinate]"""
        if self.transform is None:
            return written.output[:, None]
        return (written.inputs.unflatten(1, (len(self.names), -1)).transpose(0, 1) @ self.transform).transpose(0, 1)


class HookedCheckpoint:
    """Token ids are [sequence, position], padded on the right. Results have a row per position."""

    def __init__(self, model: Any, components: ComponentsConfig) -> None:
        self._model, self._architecture, self.device = model, find_layers(model), model.device
        self.vocabulary, self.d_model = (
            len(model.get_input_embeddings().weight),
            len(self._architecture[0].attention.gain),
        )
        depth = len(self._architecture)
        self._layers = sorted(set(components.layers or range(depth)))
        if self._layers[-1] >= depth:
            raise InputError(f"components.layers names {self._layers[-1]}, but the layers are 0 to {depth - 1}")
        self._parts = {layer: self._taps_of(layer, components.mlp_groups) for layer in self._layers}
        wanted = components.heads, components.mlp, components.residual
        self._splits = components.heads or components.mlp
        self._taps = [tap for taps in self._parts.values() for tap in compress(taps, wanted)]
        self.bases = {name: basis for tap in self._taps for name, basis in zip(tap.names, tap.bases, strict=True)}
        self.layout = Layout.of({name: len(basis) for name, basis in self.bases.items()})

    def _taps_of(self, layer: int, groups: int) -> list[_Tap]:
        """The layer's heads, its MLP and the stream after it, which is the layout's order."""
        attention, mlp, whole, heads = self._architecture[layer]
        identity = torch.eye(self.d_model, device=self.device)[None]
        channels = _Tap([f"L{layer}.MLP"], mlp, None, identity)
        if groups > 1:
            if mlp.projection is None:
                raise InputError("components.mlp_groups needs a dense MLP, and this model has a mixture of experts")
            if len(mlp.weights) % groups:
                raise InputError(f"components.mlp_groups ({groups}) must divide the MLP's {len(mlp.weights)} channels")
            channels = _Tap.projected([f"L{layer}.MLP{group}" for group in range(groups)], mlp)
        by_head = _Tap.projected([f"L{layer}.H{head}" for head in range(heads)], attention)
        return [by_head, channels, _Tap([f"L{layer}.RESID"], whole, None, identity)]

    @torch.no_grad()
    def verify(self) -> None:
        """Refuse an architecture whose components would be read or edited wrongly."""
        ids = torch.linspace(0, self.vocabulary - 1, 4).long()[None]
        if self._splits:
            self._verify_sums(ids)
            self._verify_ablation(ids, self._layers[-1])

    def _verify_sums(self, ids: Tensor) -> None:
        """Up to a constant bias, a layer's heads and MLP must add up to its change in the stream."""
        entering: dict[int, Tensor] = {}

        def enter(layer: int, _: Any, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
            entering[layer] = (given[0] if given else named["hidden_states"])[0].clone()

        with ExitStack() as hooks:
            for layer in self._layers:
                block = self._architecture[layer].whole.module
                hooks.enter_context(block.register_forward_pre_hook(partial(enter, layer), with_kwargs=True))
            seen = self._capture(ids, [tap for taps in self._parts.values() for tap in taps])
        for layer, taps in self._parts.items():
            heads, mlp, after = (torch.einsum("tci,cid->td", seen[tap.names[0]], tap.bases) for tap in taps)
            change = after - entering[layer]
            rest = change - heads - mlp
            if not (rest - rest[-1]).norm() <= _TOLERANCE * (change.norm() + 1e-2 * after.norm()):
                raise ValueError(f"in layer {layer} the heads and MLP do not add up to the residual stream")

    def _verify_ablation(self, ids: Tensor, layer: int) -> None:
        """Taking a head's write out of the stream must equal running the projection without it."""
        tap, everywhere = self._parts[layer][0], torch.ones_like(ids, dtype=torch.bool)
        write, streams = self._capture(ids, [tap])[tap.names[0]][:, 0] @ tap.bases[0], self.streams(ids)
        edited = self.logits(ids, everywhere, {self._place_of_heads(layer): -write[None]}, None, streams.__getitem__)

        def by_hand(written: HookOutput) -> Tensor:
            assert tap.writer.projection is not None
            others = written.inputs.clone()
            others[:, : others.shape[1] // len(tap.names)] = 0
            return (tap.writer.projection.forward(others) - tap.writer.projection.forward(written.inputs)) * gain

        gain = tap.writer.gain
        with tap.writer.watched(by_hand):
            wanted = self.logits(ids, everywhere)
        if not (edited - wanted).norm() <= _TOLERANCE * wanted.norm():
            raise ValueError(f"in layer {layer} a head's ablation differs from the same edit made by hand")

    def operations(self, context: int) -> int:
        """Multiplications for a token in `read`."""
        blocks = [layer.whole.module for layer in self._architecture[: self._layers[-1] + 1]]
        return sum(context * self.d_model + sum(each.numel() for each in block.parameters()) for block in blocks)

    def batch_rows(self, ids: Tensor) -> int:
        """Sequences of this length in a batch."""
        return max(_BATCH_TOKENS[self.device.type] // ids.shape[1], 1)

    def gradient_rows(self, ids: Tensor) -> int:
        """Likewise, where several arrays of all their logits are held."""
        affordable = _LOGITS_AT_ONCE[self.device.type] // (self.vocabulary * ids.shape[1])
        return min(self.batch_rows(ids), max(affordable, 1))

    def _forward(self, ids: Tensor, hooks: Iterable[_Hook]) -> Tensor:
        with ExitStack() as stack:
            for writer, react in hooks:
                stack.enter_context(writer.watched(react))
            if torch.is_grad_enabled():
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused kernels have no second derivative
            return self._model(ids.clamp_min(0).to(self.device), use_cache=False).logits

    @torch.no_grad()
    def _look(self, ids: Tensor, hooks: Iterable[_Hook]) -> None:
        """Run no further than the last layer under study."""

        def finish(_: HookOutput) -> None:
            raise _Finished

        with suppress(_Finished):
            self._forward(ids, [*hooks, (self._architecture[self._layers[-1]].whole, finish)])

    def _capture(self, ids: Tensor, taps: list[_Tap], edits: Iterable[_Hook] = ()) -> dict[str, Tensor]:
        """Each tap's coordinates, under its first name."""
        seen: dict[str, Tensor] = {}
        self._look(ids, [*((tap.writer, partial(_record, seen, tap)) for tap in taps), *edits])
        return seen

    def read(self, ids: Tensor) -> Tensor:
        """[token, width]: every component's write."""
        writes = torch.empty(ids.numel(), self.layout.width, device=self.device)
        widths = [tap.bases.shape[0] * tap.bases.shape[1] for tap in self._taps]

        def fill(tap: _Tap, columns: Tensor, written: HookOutput) -> None:
            columns.unflatten(1, (len(tap.names), -1)).copy_(tap.coordinates(written))

        batches = ids.split(self.batch_rows(ids))
        for batch, rows in zip(batches, writes.split([batch.numel() for batch in batches]), strict=True):
            taps = zip(self._taps, rows.split(widths, dim=1), strict=True)
            self._look(batch, [(tap.writer, partial(fill, tap, columns)) for tap, columns in taps])
        return writes

    @cached_property
    def places(self) -> dict[str, StreamPosition]:
        """Where each component's write enters the stream."""
        heads = {layer: self._place_of_heads(layer).stage for layer in self._layers}
        stages = {"mlp": _AFTER_MLP, "residual": _AFTER_LAYER}
        return {c.name: StreamPosition(c.layer, stages.get(c.kind, heads[c.layer])) for c in self.layout.components}

    def _place_of_heads(self, layer: int) -> StreamPosition:
        """Where the MLP does not read them, they can be edited after it, which spares running that layer."""
        ids, (heads, mlp, _) = torch.arange(4)[None], self._parts[layer]
        nudge = torch.linspace(-1, 1, self.d_model, device=self.device).expand(4, -1)
        nudged, plain = (self._capture(ids, [mlp], edits) for edits in ([(heads.writer, lambda _: nudge)], []))
        return StreamPosition(
            layer, _AFTER_MLP if nudged[mlp.names[0]].equal(plain[mlp.names[0]]) else _AFTER_ATTENTION
        )

    @cached_property
    def _blocks_give_tuples(self) -> bool:
        outputs = []
        with self._architecture[0].whole.module.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
            self._look(torch.arange(4)[None], [])
        return not isinstance(outputs[0], Tensor)

    def streams(self, ids: Tensor) -> dict[int, Tensor]:
        """The [sequence, position, d_model] stream after each layer from which an edited pass may resume."""
        layers = {layer - before for layer in self._layers for before in (0, 1)} - {-1}
        taps = [_Tap([str(layer)], self._architecture[layer].whole, None, torch.empty(0)) for layer in layers]
        seen = [self._capture(batch, taps) for batch in ids.split(self.batch_rows(ids))]
        return {layer: torch.cat([each[str(layer)] for each in seen]).view(*ids.shape, -1) for layer in layers}

    def logits(self, ids: Tensor, scored: Tensor, *edits: Any) -> Tensor:
        """[token, vocabulary] at the scored positions of one batch. `edits` are those of `_edited`."""
        return self._edited(ids, lambda states: states[scored.to(self.device)], *edits)

    def logit_runs(self, ids: Tensor, scored: Tensor, *edits: Any) -> Iterator[Tensor]:
        """The same, a run of tokens at a time: all at once would not stay in a CPU's cache."""
        size = max(_LOGITS_IN_CACHE // self.vocabulary, self.d_model) if self.device.type == "cpu" else ids.numel()
        runs: list[Tensor] = []

        def first_run(states: Tensor) -> Tensor:
            runs.extend(states[scored.to(self.device)].split(size))
            return runs[0]

        yield self._edited(ids, first_run, *edits)
        for run in runs[1:]:
            with self._head_given(lambda _, states=run: states):  # type: ignore[misc]
                logits = self.unembed(run.new_zeros(1, self.d_model))
            yield logits

    def _head_given(self, choose: Callable[[Tensor], Tensor]) -> Any:
        """While it is open, the LM head takes the [token, …] states that `choose` makes of its input."""
        return self._model.get_output_embeddings().register_forward_pre_hook(lambda _, given: choose(given[0])[None])

    def _edited(
        self,
        ids: Tensor,
        choose: Callable[[Tensor], Tensor],
        added: Mapping[StreamPosition, Tensor] | None = None,
        feedback: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        stream_after: Callable[[int], Tensor] | None = None,
    ) -> Tensor:
        """The logits of the chosen final states, with tensors added to the stream.

        `feedback` turns a component's [sequence, position, coordinate] write in this pass into a further change to it.
        Given `stream_after`, which looks up the unedited stream, the pass starts at the first edit.
        """
        added, feedback = dict(added or {}), feedback or {}
        seen: dict[str, Tensor] = {}
        reactive = {self.places[name] for name in feedback}
        taps = [tap for tap in self._taps if not feedback.keys().isdisjoint(tap.names)]

        def edit(place: StreamPosition, _: HookOutput) -> Tensor:
            changes = [added[place]] if place in added else []
            for tap in (each for each in taps if self.places[each.names[0]] == place):
                writes = zip(tap.names, seen[tap.names[0]].unflatten(0, ids.shape).unbind(2), strict=True)
                changes += [feedback[name](write) @ self.bases[name] for name, write in writes if name in feedback]
            return sum(changes[1:], changes[0])

        with ExitStack() as stack:
            if stream_after and added:
                first = min(added.keys() | reactive)
                spared = first.stage != _AFTER_ATTENTION and all(place.layer > first.layer for place in reactive)
                if (skipped := first.layer + spared) > 0:
                    inside = [added.pop(place) for place in list(added) if place.layer < skipped]
                    stack.enter_context(self._skipping(skipped, sum(inside, stream_after(skipped - 1))))
            hooks: list[_Hook] = [(tap.writer, partial(_record, seen, tap)) for tap in taps]
            hooks += [(self._parts[at.layer][at.stage].writer, partial(edit, at)) for at in added.keys() | reactive]
            stack.enter_context(self._head_given(choose))
            return self._forward(ids, hooks)[0]

    @torch.no_grad()
    def unembed(self, stream: Tensor) -> Tensor:
        """[row, vocabulary]: the logits of [row, d_model] final streams."""
        ids = torch.zeros(len(stream), 1, dtype=torch.long)
        with self._skipping(len(self._architecture), stream[:, None].to(self.device)):
            return (
                self._forward(ids, []).flatten(0, 1)
                if len(stream)
                else stream.new_zeros(0, self.vocabulary).to(self.device)
            )

    @contextmanager
    def _skipping(self, layers: int, stream: Tensor) -> Iterator[None]:
        """Stand in for the first blocks."""
        blocks = [layer.whole.module for layer in self._architecture[:layers]]
        output = (stream, None) if self._blocks_give_tuples else stream
        for block in blocks:
            block.__dict__["forward"] = lambda *_, **__: output
        try:
            yield
        finally:
            for block in blocks:
                del block.__dict__["forward"]

    def release(self) -> None:
        """Free the weights, whoever still refers to this."""
        del self._model, self._architecture, self._parts, self._taps


def _record(seen: dict[str, Tensor], tap: _Tap, written: HookOutput) -> None:
    seen[tap.names[0]] = tap.coordinates(written).clone()
