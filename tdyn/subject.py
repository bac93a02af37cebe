"""One checkpoint under study: reading and editing what its components write. The only user of TransformerLens.

A component is kept in coordinates that have the lengths and angles of its write to the residual
stream. Its basis, which has orthonormal rows, takes them back to the stream.
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import cross_entropy

from crosscoders import InputError, Layout
from tdyn.config import ComponentsConfig
from tdyn.probe import PADDING
from tdyn.series import Checkpoint

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_SUM_TOLERANCE = 1e-3
_Hook = Callable[..., Tensor | None]


@dataclass(frozen=True)
class _Tap:
    """Components of one size that are read at one hook, and whose writes enter the stream at another."""

    names: list[str]
    read_at: str
    write_at: str
    transform: Tensor | None
    """[component, input, coordinate]; None where the hook's values are the coordinates."""
    bases: Tensor
    """[component, coordinate, d_model]"""

    @classmethod
    def projected(cls, names: list[str], read_at: str, write_at: str, weights: Tensor) -> "_Tap":
        """For inputs that reach the stream through [component, input, d_model] weights W."""
        count, inputs, d_model = weights.shape
        if inputs >= d_model:
            return cls(names, read_at, write_at, weights, torch.eye(d_model).to(weights).expand(count, -1, -1))
        left, singular, right = torch.linalg.svd(weights.double(), full_matrices=False)
        root = left * singular[:, None] @ left.mT  # (W Wᵀ)^½
        return cls(names, read_at, write_at, root.float(), (left @ right).float())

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
        if components.heads or components.mlp:
            self._check_sums(parts)

    def _parts(self, layer: int, groups: int) -> list[_Tap]:
        """The layer's heads, its MLP and the stream after it, which is the layout's order."""
        block, at = self._bridge.blocks[layer], f"blocks.{layer}."
        identity = torch.eye(self._bridge.cfg.d_model, device=self._device)[None]
        names = [f"L{layer}.H{head}" for head in range(len(block.attn.W_O))]
        heads = _Tap.projected(names, at + "attn.hook_z", at + "hook_attn_out", block.attn.W_O.detach())
        mlp = _Tap([f"L{layer}.MLP"], at + "hook_mlp_out", at + "hook_mlp_out", None, identity)
        if groups > 1:
            weights = block.mlp.W_out.detach()
            if len(weights) % groups:
                raise InputError(f"components.mlp_groups ({groups}) must divide the MLP's {len(weights)} channels")
            names = [f"L{layer}.MLP{group}" for group in range(groups)]
            mlp = _Tap.projected(names, at + "mlp.hook_post", mlp.write_at, weights.unflatten(0, (groups, -1)))
        return [heads, mlp, _Tap([f"L{layer}.RESID"], at + "hook_resid_post", at + "hook_resid_post", None, identity)]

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

    def _batches(self, ids: Tensor) -> list[Tensor]:
        return list(ids.split(max(_BATCH_TOKENS[self._device.type] // ids.shape[1], 1)))

    def _forward(self, ids: Tensor, hooks: list[tuple[str, _Hook]], **options: int) -> Tensor:
        with self._bridge.hooks(fwd_hooks=hooks):
            return self._bridge(ids.clamp_min(0).to(self._device), **options)

    @torch.no_grad()
    def _capture(self, ids: Tensor, places: list[str]) -> dict[str, Tensor]:
        seen: dict[str, Tensor] = {}

        def record(values: Tensor, hook: Any, place: str) -> None:
            seen[place] = values

        hooks: list[tuple[str, _Hook]] = [(place, partial(record, place=place)) for place in places]
        self._forward(ids, hooks, stop_at_layer=self._layers[-1] + 1)
        return seen

    def read(self, ids: Tensor) -> Tensor:
        """[token, width]: every component's write."""
        writes = torch.empty(ids.numel(), self.layout.width, device=self._device)
        batches = self._batches(ids)
        for batch, rows in zip(batches, writes.split([batch.numel() for batch in batches]), strict=True):
            seen = self._capture(batch, [tap.read_at for tap in self._taps])
            for tap, columns in zip(self._taps, rows.split(self._tap_widths, dim=1), strict=True):
                columns.unflatten(1, (len(tap.names), -1)).copy_(tap.coordinates(seen[tap.read_at]))
        return writes

    @property
    def _tap_widths(self) -> list[int]:
        return [tap.bases.shape[0] * tap.bases.shape[1] for tap in self._taps]

    def _token_losses(self, ids: Tensor, added: Mapping[str, Tensor]) -> Tensor:
        def add(values: Tensor, hook: Any, change: Tensor) -> Tensor:
            return values + change.view_as(values)

        logits = self._forward(ids, [(place, partial(add, change=change)) for place, change in added.items()])
        following = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=PADDING).to(self._device)
        return cross_entropy(logits.flatten(0, 1), following.flatten(), ignore_index=PADDING, reduction="none")

    @torch.no_grad()
    def losses(self, ids: Tensor, removed: Mapping[str, Tensor] | None = None) -> Tensor:
        """[token] next-token losses (0 where none follows), with [token, coordinate] taken out of components."""
        added: dict[str, Tensor] = {}
        for name, amount in (removed or {}).items():
            place = next(tap.write_at for tap in self._taps if name in tap.names)
            added[place] = added.get(place, 0) - amount @ self.bases[name]
        losses, start = [], 0
        for batch in self._batches(ids):
            rows = slice(start, start := start + batch.numel())
            losses.append(self._token_losses(batch, {place: change[rows] for place, change in added.items()}))
        return torch.cat(losses)

    @torch.enable_grad()
    def gradients(self, ids: Tensor) -> Tensor:
        """[token, width]: of the summed loss, with respect to every component's write."""
        results = []
        for batch in self._batches(ids):
            shape = batch.numel(), self._bridge.cfg.d_model
            zeros = {t.write_at: torch.zeros(shape, device=self._device, requires_grad=True) for t in self._taps}
            slopes = torch.autograd.grad(self._token_losses(batch, zeros).sum(), list(zeros.values()))
            at = dict(zip(zeros, slopes, strict=True))
            results.append(torch.cat([at[tap.write_at] @ tap.bases.flatten(0, 1).T for tap in self._taps], dim=1))
        return torch.cat(results)

    def release(self) -> None:
        # A bridge is full of reference cycles, so dropping it does not free its weights.
        del self._bridge
        gc.collect()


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
