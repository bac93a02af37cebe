"""One checkpoint as a running model: reading and editing what its components write.

A component is kept in coordinates that have the lengths and angles of its write to the residual
stream. Its basis, which has orthonormal rows, takes them back to the stream.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Bool, Float, Int, Integer
from torch import Tensor
from torch.nn import Linear
from torch.nn.attention import SDPBackend, sdpa_kernel

from crosscoders import InputError, Layout
from tdyn.config.schema import ComponentsConfig
from tdyn.model.hooks.architecture import HookOutput, Writer, find_layers
from tdyn.model.hooks.attention import AttentionRecorder
from tdyn.model.hooks.graph_size import saved_bytes
from tdyn.model.hooks.replay import BlockCall, Finished, label_columns, replaced
from tdyn.model.hooks.taps import LayerTaps, Tap, fill, record

_BATCH_TOKENS = {"cpu": 4096, "cuda": 16384}
"""A larger batch has less overhead for each token, and takes more memory."""
_LOGITS_IN_CACHE = 2**19
"""On a CPU, logits are made in runs of this many (2 MB), so that they are scored while still in its cache."""
_LOGITS_AT_ONCE = {"cpu": 2**26, "cuda": 2**29}
"""A batch that is differentiated holds several arrays of logits, and this keeps each to 256 MB, or 2 GB on a GPU."""
_PEAK_OVER_SAVED = 5
"""A Hessian-vector product holds up to this many times what a forward pass saves for the backward one."""
_TOLERANCE = 1e-3
"""A relative error up to this is put down to rounding when an architecture is verified."""
_STREAM_ALLOWANCE = 1e-2
"""This share of the stream counts with a layer's change, as rounding grows with the stream however small the change."""
_CHECK_TOKENS = 4
"""A few tokens are enough to see how a model is wired."""

_AFTER_ATTENTION, _AFTER_MLP, _AFTER_LAYER = range(3)

type Feedback = Callable[[Float[Tensor, "sequence position coordinate"]], Float[Tensor, "sequence position coordinate"]]
_Hook = tuple[Writer, Callable[[HookOutput], Any]]


class StreamPosition(NamedTuple):
    """A point in the residual stream. Points sort in the order of the forward pass."""

    layer: int
    stage: int
    """It is 0 after the layer's attention, 1 after its MLP, and 2 after the whole layer."""


@dataclass(frozen=True)
class StreamEdits:
    """The changes to make to the residual stream in one forward pass."""

    added: Mapping[StreamPosition, Float[Tensor, "sequence position d_model"]] = field(default_factory=dict)
    """Each tensor is added to the stream at its point."""
    feedback: Mapping[str, Feedback] = field(default_factory=dict)
    """Each function turns what the named component writes in this very pass into a further change to that write."""
    stream_after: Callable[[int], Float[Tensor, "sequence position d_model"]] | None = None
    """It looks up the unedited stream after a layer. If it is given, the pass starts at the first edit."""


_UNEDITED = StreamEdits()


class CleanPass(NamedTuple):
    """All that edited passes need to know of the unedited one."""

    writes: Float[Tensor, "token width"]
    streams: dict[int, Float[Tensor, "sequence position d_model"]]
    """The stream is kept after each layer from which an edited pass may resume."""
    states: Float[Tensor, "sequence position state"]
    """The LM head takes these."""


class HookedCheckpoint:
    """A model whose chosen components can be read and edited.

    Token ids are padded on the right. A `token` axis runs through the positions of each sequence in turn.
    """

    def __init__(self, model: Any, components: ComponentsConfig) -> None:
        self.model = model
        self._saved_bytes: dict[int, int] = {}
        self.layers = find_layers(model)
        self.device = model.device
        self.vocabulary = len(model.get_input_embeddings().weight)
        self.d_model = len(self.layers[0].attention.gain)
        depth = len(self.layers)
        self._chosen = sorted(set(components.layers or range(depth)))
        if self._chosen[-1] >= depth:
            raise InputError(f"components.layers names {self._chosen[-1]}, but the layers are 0 to {depth - 1}")
        self._layer_taps = {layer: self._taps_of(layer, components.mlp_groups) for layer in self._chosen}
        self._splits_layers = components.heads or components.mlp
        wanted = components.heads, components.mlp, components.residual
        self._taps = [tap for taps in self._layer_taps.values() for tap in compress(taps, wanted)]
        self.bases = {name: basis for tap in self._taps for name, basis in zip(tap.names, tap.bases, strict=True)}
        self.layout = Layout.of({name: len(basis) for name, basis in self.bases.items()})

    def _taps_of(self, layer: int, groups: int) -> LayerTaps:
        attention, mlp, whole, heads, *_ = self.layers[layer]
        identity = torch.eye(self.d_model, device=self.device)[None]
        channels = Tap([f"L{layer}.MLP"], mlp, None, identity)
        if groups > 1:
            if mlp.projection is None:
                raise InputError("components.mlp_groups needs a dense MLP, and this model has a mixture of experts")
            if len(mlp.weights) % groups:
                raise InputError(f"components.mlp_groups ({groups}) must divide the MLP's {len(mlp.weights)} channels")
            channels = Tap.projected([f"L{layer}.MLP{group}" for group in range(groups)], mlp)
        by_head = Tap.projected([f"L{layer}.H{head}" for head in range(heads)], attention)
        return LayerTaps(by_head, channels, Tap([f"L{layer}.RESID"], whole, None, identity))

    @torch.no_grad()
    def verify(self) -> None:
        """Refuse an architecture whose components would be read or edited wrongly."""
        ids = torch.linspace(0, self.vocabulary - 1, _CHECK_TOKENS).long()[None]
        if self._splits_layers:
            self._verify_sums(ids)
            self._verify_ablation(ids, self._chosen[-1])

    def _verify_sums(self, ids: Int[Tensor, "1 position"]) -> None:
        """Up to a constant bias, a layer's heads and MLP must add up to its change in the stream."""
        calls = self.block_calls(ids)
        seen = self._capture(ids, [tap for taps in self._layer_taps.values() for tap in taps])
        into_stream = "token component coordinate, component coordinate d_model -> token d_model"
        for layer, taps in self._layer_taps.items():
            heads, mlp, leaving = (einsum(seen[tap.names[0]], tap.bases, into_stream) for tap in taps)
            change = leaving - calls[layer].stream[0]
            rest = change - heads - mlp
            if not (rest - rest[-1]).norm() <= _TOLERANCE * (change.norm() + _STREAM_ALLOWANCE * leaving.norm()):
                raise ValueError(f"in layer {layer} the heads and MLP do not add up to the residual stream")

    def _verify_ablation(self, ids: Int[Tensor, "1 position"], layer: int) -> None:
        """Taking a head's write out of the stream must equal running the projection without it."""
        tap = self._layer_taps[layer].heads
        everywhere = torch.ones_like(ids, dtype=torch.bool)
        write = self._capture(ids, [tap])[tap.names[0]][:, 0] @ tap.bases[0]
        streams = self.clean_pass(ids).streams
        edits = StreamEdits({self._position_of_heads(layer): -write[None]}, stream_after=streams.__getitem__)
        edited = self.logits(ids, everywhere, edits)
        projection, gain = tap.writer.projection, tap.writer.gain

        def by_hand(written: HookOutput) -> Float[Tensor, "token d_model"]:
            assert projection is not None
            others = written.inputs.clone()
            others[:, : others.shape[1] // len(tap.names)] = 0
            return (projection.forward(others) - projection.forward(written.inputs)) * gain

        with tap.writer.watched(by_hand):
            wanted = self.logits(ids, everywhere)
        if not (edited - wanted).norm() <= _TOLERANCE * wanted.norm():
            raise ValueError(f"in layer {layer} a head's ablation differs from the same edit made by hand")

    def operations(self, context: int) -> int:
        """Count the multiplications that `read` makes for each token."""
        blocks = [layer.whole.module for layer in self.layers[: self._chosen[-1] + 1]]
        return sum(context * self.d_model + sum(weights.numel() for weights in block.parameters()) for block in blocks)

    def batch_rows(self, ids: Int[Tensor, "sequence position"]) -> int:
        """Say how many sequences of this length make a batch."""
        return max(_BATCH_TOKENS[self.device.type] // ids.shape[1], 1)

    def gradient_rows(self, ids: Int[Tensor, "sequence position"], memory: float) -> int:
        """Say how many sequences of this length can be differentiated twice in this many bytes. It is at least one."""
        if (length := ids.shape[1]) not in self._saved_bytes:
            nothing = torch.zeros(1, length, self.d_model, device=self.device, requires_grad=True)
            run = partial(self.final_states, ids[:1], StreamEdits({min(self.stream_positions.values()): nothing}))
            self._saved_bytes[length] = saved_bytes(run)
        by_graph = memory / max(_PEAK_OVER_SAVED * self._saved_bytes[length], 1)
        by_logits = _LOGITS_AT_ONCE[self.device.type] // (self.vocabulary * length)
        return max(int(min(self.batch_rows(ids), by_graph, by_logits)), 1)

    def _forward(
        self, ids: Int[Tensor, "sequence position"], hooks: Iterable[_Hook]
    ) -> Float[Tensor, "*batch vocabulary"]:
        """The logits have the axes of what the LM head takes, which a hook may change."""
        with ExitStack() as stack:
            stack.enter_context(_watching(hooks))
            if torch.is_grad_enabled():
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused kernels have no second derivative
            return self.model(ids.clamp_min(0).to(self.device), use_cache=False).logits

    @torch.no_grad()
    def _run_layers(self, ids: Int[Tensor, "sequence position"], hooks: Iterable[_Hook]) -> None:
        """Run no further than the last layer that has components."""

        def finish(_: HookOutput) -> None:
            raise Finished

        with suppress(Finished):
            self._forward(ids, [*hooks, (self.layers[self._chosen[-1]].whole, finish)])

    def _capture(
        self, ids: Int[Tensor, "sequence position"], taps: list[Tap], edits: Iterable[_Hook] = ()
    ) -> dict[str, Float[Tensor, "token _component _coordinate"]]:
        """Give each tap's coordinates, under the name of its first component."""
        seen: dict[str, Tensor] = {}
        self._run_layers(ids, [*((tap.writer, partial(record, seen, tap)) for tap in taps), *edits])
        return seen

    def read(self, ids: Int[Tensor, "sequence position"]) -> Float[Tensor, "token width"]:
        """Give every component's write, in its own coordinates."""
        return self._read(ids, self._run_layers)

    def _read(
        self, ids: Int[Tensor, "sequence position"], run: Callable[[Tensor, list[_Hook]], None]
    ) -> Float[Tensor, "token width"]:
        writes = torch.empty(ids.numel(), self.layout.width, device=self.device)
        batches = ids.split(self.batch_rows(ids))
        for batch, rows in zip(batches, writes.split([batch.numel() for batch in batches]), strict=True):
            taps = zip(self._taps, rows.split([tap.width for tap in self._taps], dim=1), strict=True)
            run(batch, [(tap.writer, partial(fill, columns, tap)) for tap, columns in taps])
        return writes

    def writes_in(self, run: Callable[[], Any]) -> Float[Tensor, "token width"]:
        """Give what `read` does, for the one pass that `run` makes, and without the edits that it adds to them."""
        seen: dict[str, Tensor] = {}
        with _watching((tap.writer, partial(record, seen, tap)) for tap in self._taps):
            run()
        return torch.cat([seen[tap.names[0]].flatten(1) for tap in self._taps], dim=1)

    def block_calls(self, ids: Int[Tensor, "sequence position"]) -> dict[int, BlockCall]:
        """Run one batch, and note how each layer that has components is called."""
        calls = {}

        def enter(layer: int, _: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
            calls[layer] = BlockCall(positional, named)

        with ExitStack() as hooks:
            for layer in self._chosen:
                block = self.layers[layer].whole.module
                hooks.enter_context(block.register_forward_pre_hook(partial(enter, layer), with_kwargs=True))
            self._run_layers(ids, [])
        return calls

    @cached_property
    def qkv_columns(self) -> list[Int[Tensor, " _column"]]:
        """See `label_columns`. All layers are alike in this."""
        layer = self._chosen[0]
        return label_columns(self.layers[layer], self.block_calls(torch.arange(_CHECK_TOKENS)[None])[layer])

    def attended(self, ids: Int[Tensor, "sequence position"]) -> dict[str, Integer[Tensor, " token"]]:
        """Say how many positions back each head attends most, from each token. See `AttentionRecorder`."""
        layers = {layer: self.layers[layer] for layer in self._chosen if f"L{layer}.H0" in self.bases}
        recorder = AttentionRecorder(layers, ids.shape[1])
        with recorder.watching(self.model):
            for batch in ids.split(min(self.batch_rows(ids), recorder.rows)) if recorder.rows else ():
                self._run_layers(batch, [])
        return recorder.distances()

    @cached_property
    def stream_positions(self) -> dict[str, StreamPosition]:
        """Say where in the stream each component's write is edited."""
        heads = {layer: self._position_of_heads(layer).stage for layer in self._chosen}
        stages = {"mlp": _AFTER_MLP, "residual": _AFTER_LAYER}
        return {
            component.name: StreamPosition(component.layer, stages.get(component.kind, heads[component.layer]))
            for component in self.layout.components
        }

    def _position_of_heads(self, layer: int) -> StreamPosition:
        """Where the MLP does not read the heads, they can be edited after it, which spares running that layer."""
        heads, mlp, _ = self._layer_taps[layer]
        ids = torch.arange(_CHECK_TOKENS)[None]
        nudge = repeat(
            torch.linspace(-1, 1, self.d_model, device=self.device), "d_model -> token d_model", token=_CHECK_TOKENS
        )
        nudged = self._capture(ids, [mlp], [(heads.writer, lambda _: nudge)])[mlp.names[0]]
        plain = self._capture(ids, [mlp])[mlp.names[0]]
        return StreamPosition(layer, _AFTER_MLP if nudged.equal(plain) else _AFTER_ATTENTION)

    @torch.no_grad()
    def clean_pass(self, ids: Int[Tensor, "sequence position"]) -> CleanPass:
        """Run the model once, with no edits."""
        layers = {layer - before for layer in self._chosen for before in (0, 1)} - {-1}
        outputs: dict[int, list[Tensor]] = {layer: [] for layer in layers}
        states: list[Tensor] = []

        def keep(layer: int, written: HookOutput) -> None:
            outputs[layer].append(written.output.clone())

        def run(batch: Int[Tensor, "row position"], hooks: list[_Hook]) -> None:
            with _watching([*hooks, *((self.layers[layer].whole, partial(keep, layer)) for layer in layers)]):
                states.append(self.final_states(batch))

        writes = self._read(ids, run)
        streams = {layer: torch.cat(outputs.pop(layer)).unflatten(0, ids.shape) for layer in layers}
        return CleanPass(writes, streams, torch.cat(states))

    def final_states(
        self, ids: Int[Tensor, "sequence position"], edits: StreamEdits = _UNEDITED
    ) -> Float[Tensor, "sequence position state"]:
        """Run one batch with these edits, by default none, and give what the LM head would take."""
        added, reactive = dict(edits.added), {self.stream_positions[name] for name in edits.feedback}
        states: list[Tensor] = []

        def finish(_: Any, given: tuple[Any, ...]) -> None:
            states.append(given[0])
            raise Finished

        with suppress(Finished), ExitStack() as stack:
            if edits.stream_after and added and (skipped := _layers_to_skip(set(added), reactive)):
                early = [added.pop(point) for point in list(added) if point.layer < skipped]
                stack.enter_context(self._skipping(skipped, sum(early, edits.stream_after(skipped - 1))))
            stack.enter_context(self.editing(StreamEdits(added, edits.feedback), len(ids)))
            stack.enter_context(self.head.register_forward_pre_hook(finish))
            self._forward(ids, [])
        return states.pop()

    def logits(
        self,
        ids: Int[Tensor, "sequence position"],
        scored: Bool[Tensor, "sequence position"],
        edits: StreamEdits = _UNEDITED,
    ) -> Float[Tensor, "token vocabulary"]:
        """Run one batch with these edits, by default none, and give the logits at its scored positions."""
        return self.logits_of(at_scored(self.final_states(ids, edits), scored))

    def logit_runs(
        self, ids: Int[Tensor, "sequence position"], scored: Bool[Tensor, "sequence position"]
    ) -> Iterator[Float[Tensor, "_token vocabulary"]]:
        """Yield what `logits` gives with no edits, a run of tokens at a time."""
        return self.runs_of(at_scored(self.final_states(ids), scored))

    def runs_of(self, states: Float[Tensor, "token state"]) -> Iterator[Float[Tensor, "_token vocabulary"]]:
        """Yield the logits a run of tokens at a time: all at once would not stay in a CPU's cache."""
        in_cache = max(_LOGITS_IN_CACHE // self.vocabulary, self.d_model)
        return map(self.logits_of, states.split(in_cache) if states.is_cpu else [states])

    def logits_of(self, states: Float[Tensor, "token state"]) -> Float[Tensor, "token vocabulary"]:
        return self.head(states) if self.head_is_linear else self._through_model(states)

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    @cached_property
    def head_is_linear(self) -> bool:
        """It is false where the model goes on to cap or scale the logits."""
        if not isinstance(self.head, Linear):
            return False
        states = self.head.weight[:_CHECK_TOKENS].detach().sign()  # these give large logits, on which a cap shows
        return self._through_model(states).equal(self.head(states[None])[0])

    def _through_model(self, states: Float[Tensor, "token state"]) -> Float[Tensor, "token vocabulary"]:
        with self.head.register_forward_pre_hook(lambda *_: states[None]):
            return self._run_head(states.new_zeros(1, self.d_model))

    def editing(self, edits: StreamEdits, sequences: int) -> AbstractContextManager[None]:
        """In a `with` block, a pass of this many sequences through all the layers has these edits."""
        added, feedback = edits.added, edits.feedback
        taps = [tap for tap in self._taps if not feedback.keys().isdisjoint(tap.names)]
        seen: dict[str, Tensor] = {}

        def change_at(point: StreamPosition, _: HookOutput) -> Float[Tensor, "sequence position d_model"]:
            changes = [added[point]] if point in added else []
            for tap in taps:
                if self.stream_positions[tap.names[0]] == point:
                    by_component = "(sequence position) component coordinate -> component sequence position coordinate"
                    writes = zip(
                        tap.names, rearrange(seen[tap.names[0]], by_component, sequence=sequences), strict=True
                    )
                    changes += [feedback[name](write) @ self.bases[name] for name, write in writes if name in feedback]
            return sum(changes[1:], changes[0])

        hooks: list[_Hook] = [(tap.writer, partial(record, seen, tap)) for tap in taps]
        for point in added.keys() | {self.stream_positions[name] for name in feedback}:
            hooks.append((self._layer_taps[point.layer][point.stage].writer, partial(change_at, point)))
        return _watching(hooks)

    @torch.no_grad()
    def unembed(self, stream: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocabulary"]:
        """Take states of the stream after the last layer through the final norm and the LM head."""
        return self._run_head(stream) if len(stream) else stream.new_zeros(0, self.vocabulary).to(self.device)

    def _run_head(self, stream: Float[Tensor, "row d_model"]) -> Float[Tensor, "token vocabulary"]:
        """There is a token for each row, unless a hook gives the LM head other states."""
        with self._skipping(len(self.layers), stream[:, None].to(self.device)):
            logits = self._forward(torch.zeros(len(stream), 1, dtype=torch.long), [])
        return rearrange(logits, "sequence position vocabulary -> (sequence position) vocabulary")

    @contextmanager
    def _skipping(self, layers: int, stream: Float[Tensor, "sequence position d_model"]) -> Iterator[None]:
        """In a `with` block, this many of the first layers do no work, and return `stream`."""
        output = (stream, None) if self._blocks_give_tuples else stream
        with ExitStack() as stack:
            for layer in self.layers[:layers]:
                stack.enter_context(replaced(layer.whole.module, lambda *_, **__: output))
            yield

    @cached_property
    def _blocks_give_tuples(self) -> bool:
        outputs = []
        with self.layers[0].whole.module.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
            self._run_layers(torch.arange(_CHECK_TOKENS)[None], [])
        return not isinstance(outputs[0], Tensor)

    def release(self) -> None:
        """Free the weights, even if something still refers to this object."""
        del self.model, self.layers, self._layer_taps, self._taps


def at_scored(
    values: Float[Tensor, "sequence position column"], scored: Bool[Tensor, "sequence position"]
) -> Float[Tensor, "token column"]:
    """Take the scored positions. They are found on the host, since indexing by a mask would wait for a GPU."""
    return values.flatten(0, 1).index_select(0, scored.flatten().nonzero()[:, 0].to(values.device))


@contextmanager
def _watching(hooks: Iterable[_Hook]) -> Iterator[None]:
    with ExitStack() as stack:
        for writer, react in hooks:
            stack.enter_context(writer.watched(react))
        yield


def _layers_to_skip(added: set[StreamPosition], reactive: set[StreamPosition]) -> int:
    """The layer of the first edit can be skipped too, if its MLP does not read the edit and no feedback reads it."""
    first = min(added | reactive)
    spared = first.stage != _AFTER_ATTENTION and all(point.layer > first.layer for point in reactive)
    return first.layer + spared
