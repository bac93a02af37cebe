"""One checkpoint under study: reading and editing what its components write. The only user of TransformerLens.

A component is kept in coordinates that have the lengths and angles of its write to the residual
stream. Its basis, which has orthonormal rows, takes them back to the stream.
"""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from crosscoders import InputError, Layout
from tdyn.config import ComponentsConfig
from tdyn.series import Checkpoint

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_SUM_TOLERANCE = 1e-3
_AFTER_ATTENTION, _AFTER_MLP, _AFTER_LAYER = range(3)
_Hook = Callable[..., Tensor | None]


class Place(NamedTuple):
    """A point in the residual stream. Places sort in the order of the forward pass."""

    layer: int
    stage: int

    @property
    def hook(self) -> str:
        return f"blocks.{self.layer}.{('hook_attn_out', 'hook_mlp_out', 'hook_resid_post')[self.stage]}"


@dataclass(frozen=True)
class _Tap:
    """Components of one size that are read at one hook."""

    names: list[str]
    read_at: str
    transform: Tensor | None
    """[component, input, coordinate]; None where the hook's values are the coordinates."""
    bases: Tensor
    """[component, coordinate, d_model]"""

    @classmethod
    def projected(cls, names: list[str], read_at: str, weights: Tensor) -> "_Tap":
        """For inputs that reach the stream through [component, input, d_model] weights W."""
        count, inputs, d_model = weights.shape
        if inputs >= d_model:
            return cls(names, read_at, weights, torch.eye(d_model).to(weights).expand(count, -1, -1))
        left, singular, right = torch.linalg.svd(weights.double(), full_matrices=False)
        root = left * singular[:, None] @ left.mT  # (W Wᵀ)^½
        return cls(names, read_at, root.float(), (left @ right).float())

    def coordinates(self, values: Tensor) -> Tensor:
        """[token, component, coordinate] from the hook's [sequence, position, …] values."""
        inputs = values.reshape(values.shape[0] * values.shape[1], len(self.names), -1)
        return inputs if self.transform is None else (inputs.transpose(0, 1) @ self.transform).transpose(0, 1)


class Subject:
    """Token ids are [sequence, position], padded on the right. Results have a row per position."""

    def __init__(self, checkpoint: Checkpoint, components: ComponentsConfig, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        self._bridge = _load(checkpoint, device)
        if not all(hasattr(block, "attn") and hasattr(block, "mlp") for block in self._bridge.blocks):
            raise InputError(f"{checkpoint} is not a transformer with attention and an MLP in every layer")
        depth = self._bridge.cfg.n_layers
        self._layers = sorted(set(components.layers or range(depth)))
        if self._layers[-1] >= depth:
            raise InputError(f"components.layers names {self._layers[-1]}, but the layers are 0 to {depth - 1}")
        parts = {layer: self._parts(layer, components.mlp_groups) for layer in self._layers}
        wanted = components.heads, components.mlp, components.residual
        self._taps = [tap for taps in parts.values() for tap in compress(taps, wanted)]
        self.bases = {name: basis for tap in self._taps for name, basis in zip(tap.names, tap.bases, strict=True)}
        self.layout = Layout.of({name: len(basis) for name, basis in self.bases.items()})
        self.vocabulary: int = self._bridge.cfg.d_vocab
        self.d_model: int = self._bridge.cfg.d_model
        if components.heads or components.mlp:
            self._check_sums(parts)

    def _parts(self, layer: int, groups: int) -> list[_Tap]:
        """The layer's heads, its MLP and the stream after it, which is the layout's order."""
        block, at = self._bridge.blocks[layer], f"blocks.{layer}."
        identity = torch.eye(self._bridge.cfg.d_model, device=self._device)[None]
        names = [f"L{layer}.H{head}" for head in range(len(block.attn.W_O))]
        heads = _Tap.projected(names, at + "attn.hook_z", block.attn.W_O.detach())
        mlp = _Tap([f"L{layer}.MLP"], at + "hook_mlp_out", None, identity)
        if groups > 1:
            weights = block.mlp.W_out.detach()
            if len(weights) % groups:
                raise InputError(f"components.mlp_groups ({groups}) must divide the MLP's {len(weights)} channels")
            names = [f"L{layer}.MLP{group}" for group in range(groups)]
            mlp = _Tap.projected(names, at + "mlp.hook_post", weights.unflatten(0, (groups, -1)))
        return [heads, mlp, _Tap([f"L{layer}.RESID"], at + "hook_resid_post", None, identity)]

    def _check_sums(self, parts: dict[int, list[_Tap]]) -> None:
        """Up to a constant bias, a layer's heads and MLP must add up to its change in the stream."""
        entries = {layer: f"blocks.{layer}.hook_resid_pre" for layer in parts}
        places = [*entries.values(), *(tap.read_at for taps in parts.values() for tap in taps)]
        seen = self._capture(torch.linspace(0, self.vocabulary - 1, 4).long()[None], places)
        for layer, taps in parts.items():
            heads, mlp, after = (torch.einsum("tci,cid->td", t.coordinates(seen[t.read_at]), t.bases) for t in taps)
            change = after - seen[entries[layer]][0]
            rest = change - heads - mlp
            if (rest - rest[-1]).norm() > _SUM_TOLERANCE * (change.norm() + 1e-2 * after.norm()):
                raise InputError(
                    f"{self._checkpoint}: in layer {layer} the heads and MLP do not add up to the residual stream, "
                    f"so this architecture ({self._bridge.cfg.architecture}) cannot be split into components"
                )

    def batch_rows(self, ids: Tensor) -> int:
        """Sequences of this length in a batch."""
        return max(_BATCH_TOKENS[self._device.type] // ids.shape[1], 1)

    def _forward(self, ids: Tensor, hooks: list[tuple[str, _Hook]], **options: int) -> Tensor:
        with self._bridge.hooks(fwd_hooks=hooks):
            return self._bridge(ids.clamp_min(0).to(self._device), **options)

    @torch.no_grad()
    def _capture(self, ids: Tensor, places: list[str], edits: Sequence[tuple[str, _Hook]] = ()) -> dict[str, Tensor]:
        seen: dict[str, Tensor] = {}
        hooks: list[tuple[str, _Hook]] = [*edits, *((place, partial(_record, seen, place)) for place in places)]
        self._forward(ids, hooks, stop_at_layer=self._layers[-1] + 1)
        return seen

    def read(self, ids: Tensor) -> Tensor:
        """[token, width]: every component's write."""
        writes = torch.empty(ids.numel(), self.layout.width, device=self._device)
        batches = ids.split(self.batch_rows(ids))
        for batch, rows in zip(batches, writes.split([batch.numel() for batch in batches]), strict=True):
            seen = self._capture(batch, [tap.read_at for tap in self._taps])
            for tap, columns in zip(self._taps, rows.split(self._tap_widths, dim=1), strict=True):
                columns.unflatten(1, (len(tap.names), -1)).copy_(tap.coordinates(seen[tap.read_at]))
        return writes

    @property
    def _tap_widths(self) -> list[int]:
        return [tap.bases.shape[0] * tap.bases.shape[1] for tap in self._taps]

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where each component's write enters the stream."""
        heads = {layer: _AFTER_ATTENTION if self._mlp_reads_heads(layer) else _AFTER_MLP for layer in self._layers}
        stages = {"mlp": _AFTER_MLP, "residual": _AFTER_LAYER}
        return {c.name: Place(c.layer, stages.get(c.kind, heads[c.layer])) for c in self.layout.components}

    def _mlp_reads_heads(self, layer: int) -> bool:
        """Where it does not, the heads can be edited after it, which spares running that layer."""
        ids, nudge = torch.arange(4)[None], torch.linspace(-1, 1, self.d_model, device=self._device)
        mlp, attention = (Place(layer, stage).hook for stage in (_AFTER_MLP, _AFTER_ATTENTION))
        nudged = self._capture(ids, [mlp], [(attention, lambda values, hook: values + nudge)])
        return not torch.equal(nudged[mlp], self._capture(ids, [mlp])[mlp])

    @cached_property
    def _blocks_give_tuples(self) -> bool:
        outputs = []
        with self._bridge.blocks[0].register_forward_hook(lambda _, inputs, output: outputs.append(output)):
            self._capture(torch.arange(4)[None], [])
        return not isinstance(outputs[0], Tensor)

    def streams(self, ids: Tensor) -> dict[int, Tensor]:
        """The [sequence, position, d_model] stream after each layer from which an edited pass may resume."""
        layers = {layer - before for layer in self._layers for before in (0, 1)} - {-1}
        places = {layer: Place(layer, _AFTER_LAYER).hook for layer in layers}
        seen = [self._capture(batch, list(places.values())) for batch in ids.split(self.batch_rows(ids))]
        return {layer: torch.cat([each[place] for each in seen]) for layer, place in places.items()}

    def logits(
        self,
        ids: Tensor,
        scored: Tensor,
        added: Mapping[Place, Tensor] | None = None,
        feedback: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        stream_after: Callable[[int], Tensor] | None = None,
    ) -> Tensor:
        """[token, vocabulary] at the scored positions of one batch, with tensors added to the stream.

        `feedback` turns a component's [sequence, position, coordinate] write in this pass into a further change to it.
        Given `stream_after`, which looks up the unedited stream, the pass starts at the first edit.
        """
        added, feedback = dict(added or {}), feedback or {}
        seen: dict[str, Tensor] = {}
        reactive = {self.places[name] for name in feedback}
        taps = [tap for tap in self._taps if not feedback.keys().isdisjoint(tap.names)]

        def edit(values: Tensor, hook: Any, place: Place) -> Tensor:
            values = values + added.get(place, 0)
            for tap in (each for each in taps if self.places[each.names[0]] == place):
                writes = tap.coordinates(seen[tap.read_at]).unflatten(0, ids.shape).unbind(2)
                for name, write in zip(tap.names, writes, strict=True):
                    if name in feedback:
                        values = values + feedback[name](write) @ self.bases[name]
            return values

        with ExitStack() as stack:
            if stream_after and added:
                first = min(added.keys() | reactive)
                spared = first.stage != _AFTER_ATTENTION and all(place.layer > first.layer for place in reactive)
                if (skipped := first.layer + spared) > 0:
                    inside = [added.pop(place) for place in list(added) if place.layer < skipped]
                    stack.enter_context(self._skipping(skipped, sum(inside, stream_after(skipped - 1))))
            hooks: list[tuple[str, _Hook]] = [(tap.read_at, partial(_record, seen, tap.read_at)) for tap in taps]
            hooks += [(place.hook, partial(edit, place=place)) for place in added.keys() | reactive]
            chosen = scored.to(self._device)
            stack.enter_context(self._bridge.unembed.register_forward_pre_hook(lambda _, given: given[0][chosen][None]))
            return self._forward(ids, hooks)[0]

    @contextmanager
    def _skipping(self, layers: int, stream: Tensor) -> Iterator[None]:
        """TransformerLens's `start_at_layer` still computes the layers below it, so they are stood in for."""
        blocks = list(self._bridge.blocks)[:layers]
        output = (stream, None) if self._blocks_give_tuples else stream
        for block in blocks:
            block.__dict__["forward"] = lambda *_, **__: output
        try:
            yield
        finally:
            for block in blocks:
                del block.__dict__["forward"]

    def release(self) -> None:
        # A bridge is full of reference cycles, so dropping it does not free its weights.
        del self._bridge
        gc.collect()


def _record(seen: dict[str, Tensor], name: str, values: Tensor, hook: Any) -> None:
    seen[name] = values


@contextmanager
def studying(checkpoint: Checkpoint, components: ComponentsConfig, device: torch.device) -> Iterator[Subject]:
    """Hold a checkpoint in memory for the length of a `with` block."""
    subject = Subject(checkpoint, components, device)
    try:
        yield subject
    finally:
        subject.release()


def _load(checkpoint: Checkpoint, device: torch.device) -> Any:
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformers import AutoModelForCausalLM

    with reading(checkpoint):
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.location,
            revision=checkpoint.fingerprint if checkpoint.on_hub else None,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
        model.eval().requires_grad_(False).to(device)
        model.config.use_cache = False
        broken = [name for name, weights in model.named_parameters() if not weights.sum().isfinite()]
        for fault, names in ("missing", sorted(report["missing_keys"])), ("NaN or infinite", broken):
            if names:
                raise ValueError(f"{len(names)} tensor(s) are {fault}, such as {names[0]}")
        return build_bridge_from_module(model, type(model).__name__, hf_config=model.config)


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Name what transformers could not read."""
    try:
        with quiet_transformers():
            yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"cannot load {what}: {error}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its bars would break up ours."""
    from transformers.utils import logging

    showing = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if showing:
            logging.enable_progress_bar()
