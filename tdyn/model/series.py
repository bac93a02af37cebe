"""A series as models: opening each checkpoint, and refusing one that does not belong with the first."""

import json
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from crosscoders import InputError
from tdyn.config.schema import ComponentsConfig
from tdyn.digest import digest_files
from tdyn.inputs.series.checkpoints import ADAPTER_CONFIG, Checkpoint
from tdyn.inputs.series.hub import Downloads, Snapshot
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.loading.adapters import adapter_vocabulary
from tdyn.model.loading.configs import computing_settings
from tdyn.model.loading.faults import reading
from tdyn.model.loading.models import load_model, load_outline, local_folder
from tdyn.model.loading.tensor_names import read_tensors, unwrapped
from tdyn.model.loading.tokenizer import has_tokenizer, tokenizer_in
from tdyn.model.loading.tokenizer_check import compare_tokenizers, tokenizer_digest
from tdyn.model.onednn import use_faster_products
from tdyn.model.weights.inventory import Inventory, TensorSummary, take_inventory
from tdyn.model.weights.repeats import Digests, refuse_repeats
from tdyn.model.weights.signature import Signature

_LOOKUP_THREADS = 8
"""Looking up a revision is mostly waiting for the hub, so several are looked up at once."""


class ModelSeries:
    """The checkpoints of a series, opened one at a time. Setting up reads only the first one's config.

    An outline is a model without its weights, which is enough to compare shapes and settings. `one_run` and
    `config_may_differ` are the config's keys of those names.
    """

    def __init__(
        self,
        checkpoints: list[Checkpoint],
        components: ComponentsConfig,
        downloads: Downloads,
        device: torch.device,
        *,
        one_run: bool = True,
        config_may_differ: Collection[str] = (),
    ) -> None:
        self.checkpoints = checkpoints
        self.components = components
        self.one_run = one_run
        self._config_may_differ = config_may_differ
        self._downloads = downloads
        self._device = device
        self._outlines: dict[str, Any] = {}
        self._vocabularies_checked: set[str] = set()
        self._inventories: dict[Checkpoint, Inventory] = {}
        self._forms_loaded: list[object] = []
        self._described: set[int] = set()
        self._next: dict[int, int] = {}
        first = self._outline(checkpoints[0])
        with reading(checkpoints[0]):
            self._hooked_outline = HookedCheckpoint(first, components)
        self.layout = self._hooked_outline.layout
        self.vocabulary = self._vocabulary_of(checkpoints[0])
        self.d_model = self._hooked_outline.d_model
        self.parameters: int = first.num_parameters()
        self.longest_context = _longest_context(first)

    def operations(self, context: int) -> int:
        """Count the multiplications for each token, up to the last layer that has components."""
        return self._hooked_outline.operations(context)

    def _outline(self, checkpoint: Checkpoint) -> Any:
        whole = checkpoint.base or checkpoint
        config = digest_files([whole.small_file("config.json")])
        if config not in self._outlines:
            self._outlines[config] = load_outline(checkpoint)
        return self._outlines[config]

    def _vocabulary_of(self, checkpoint: Checkpoint) -> int:
        """Count the rows of its embeddings. An adapter's file may hold another number than its base has."""
        outline = self._outline(checkpoint)
        rows = len(outline.get_input_embeddings().weight)
        if not checkpoint.base:
            return rows
        with reading(checkpoint):
            # An adapter on the hub is fetched this early only if its tokenizer shows that it has added tokens.
            if checkpoint.on_hub and not (
                has_tokenizer(checkpoint) and len(tokenizer_in(checkpoint, checkpoint)) > rows
            ):
                return rows
            saved = read_tensors(map(checkpoint.small_file, checkpoint.weight_files), "meta")
        return adapter_vocabulary(outline, unwrapped(saved))

    def shared_vocabulary(self) -> int:
        """Count the ids that every checkpoint has. This opens the config of each."""
        return min(map(self._vocabulary_of, self.checkpoints))

    def expect(self, indices: Sequence[int]) -> None:
        """Note the order in which checkpoints will be opened, so that each can be downloaded during the one before."""
        self._next = dict(pairwise(indices))

    @contextmanager
    def hooked(self, index: int) -> Iterator[HookedCheckpoint]:
        """Hold a checkpoint in memory for the length of a `with` block."""
        checkpoint = self.checkpoints[index]
        self._refuse_other_model(checkpoint)
        model = load_model(checkpoint, self._downloads).to(self._device)
        use_faster_products(model)
        self._download_next(index)
        with reading(f"{checkpoint} as a {type(model).__name__}"):
            hooked = HookedCheckpoint(model, self.components)
            hooked.verify()
        del model
        try:
            yield hooked
        finally:
            hooked.release()

    def _download_next(self, index: int) -> None:
        if index in self._next and (following := self.checkpoints[self._next.pop(index)]).on_hub:
            current = self.checkpoints[index]
            in_use = {part.snapshot.commit: part.size for part in (current, current.base) if part and part.on_hub}
            self._downloads.fetch_ahead(following.snapshot, following.needed_files, in_use)

    def check_descriptions(self, indices: Sequence[int], ids: Int[Tensor, "sequence position"], tokenizer: Any) -> None:
        """Refuse every fault that shows without reading weights. `ids` are the probe's, as `tokenizer` gave them."""
        if self._described.issuperset(indices):
            return
        chosen = [self.checkpoints[index] for index in sorted({0, *indices})]
        remote = [checkpoint for checkpoint in chosen if checkpoint.on_hub]
        with ThreadPoolExecutor(_LOOKUP_THREADS) as pool:
            list(pool.map(Snapshot.look_up, [checkpoint.snapshot for checkpoint in remote]))
        for index in indices:
            self.check_context(index, ids.shape[1])
        for checkpoint in chosen:
            self._refuse_other_model(checkpoint)
            self._refuse_other_vocabulary(checkpoint, ids, tokenizer)
        refuse_repeats({checkpoint: _file_digests(checkpoint) for checkpoint in remote}, "files")
        self._described.update(indices)

    def check_context(self, index: int, context: int) -> None:
        checkpoint = self.checkpoints[index]
        if (limit := _longest_context(self._outline(checkpoint))) and context > limit:
            raise InputError(f"probe.context is {context}, but {checkpoint} takes at most {limit} tokens")

    def _refuse_other_model(self, checkpoint: Checkpoint) -> None:
        first = self.checkpoints[0]
        outline, original = self._outline(checkpoint), self._outline(first)
        if outline is original:
            return
        for change in _changes(_shapes(outline), _shapes(original)).values():
            raise InputError(f"{checkpoint} differs in shape from {first}: {change}")
        changes = _changes(computing_settings(outline.config), computing_settings(original.config))
        if names := [name for name in changes if {name, *name.split(".")}.isdisjoint(self._config_may_differ)]:
            raise InputError(
                f"{checkpoint} computes another function than {first}: in its config, "
                f"{'; '.join(changes[name] for name in names)}. Correct the config.json that is wrong. If training "
                f"did change this, set `config_may_differ: [{', '.join(names)}]`"
            )

    def _refuse_other_vocabulary(
        self, checkpoint: Checkpoint, ids: Int[Tensor, "sequence position"], tokenizer: Any
    ) -> None:
        """Tokens may be added, and padding cut off, as long as the probe's ids keep their meaning."""
        if (rows := self._vocabulary_of(checkpoint)) <= ids.max():
            raise InputError(
                f"{checkpoint} differs in shape or vocabulary from {self.checkpoints[0]}: it has only {rows} tokens, "
                f"and the probe has id {ids.max()}"
            )
        if has_tokenizer(checkpoint) and (files := tokenizer_digest(checkpoint)) not in self._vocabularies_checked:
            compare_tokenizers(checkpoint, ids, tokenizer)
            self._vocabularies_checked.add(files)

    def inventory(self, index: int) -> dict[str, TensorSummary]:
        """Read every tensor, and refuse a checkpoint whose weights are faulty."""
        return self._inventory(self.checkpoints[index]).tensors

    def signature(self, index: int) -> Signature:
        """It comes from the same reading as `inventory`."""
        return self._inventory(self.checkpoints[index]).signature

    def _inventory(self, checkpoint: Checkpoint) -> Inventory:
        """Files may rightly differ in buffers and tied weights, so each new form is judged by loading it."""
        if checkpoint not in self._inventories:
            inventory = self._take_inventory(checkpoint)
            if (form := self._form(checkpoint, inventory)) not in self._forms_loaded:
                load_model(checkpoint, self._downloads)
                self._forms_loaded.append(form)
            self._inventories[checkpoint] = inventory
        return self._inventories[checkpoint]

    def _take_inventory(self, checkpoint: Checkpoint) -> Inventory:
        base = checkpoint.base and replace(checkpoint.base, step=-1)  # all the adapters of one base share a reading
        if checkpoint.base and base and base not in self._inventories:
            self._inventories[base] = self._take_inventory(checkpoint.base)
        beneath = self._inventories[base].signature if base else None
        return take_inventory(checkpoint, local_folder(checkpoint, self._downloads), beneath)

    def _form(self, checkpoint: Checkpoint, inventory: Inventory) -> object:
        """Give all that decides whether a checkpoint loads."""
        tensors = {name: (summary.shape, summary.finite) for name, summary in inventory.tensors.items()}
        adapter = checkpoint.base and json.loads(checkpoint.small_file(ADAPTER_CONFIG).read_bytes())
        return self._outline(checkpoint), adapter, tensors


def _file_digests(checkpoint: Checkpoint) -> Digests:
    return {name: checkpoint.snapshot.files[name].digest for name in checkpoint.weight_files}


def _changes(now: dict[str, Any], before: dict[str, Any]) -> dict[str, str]:
    """Put each difference into words."""
    names = [name for name in sorted(now.keys() | before.keys()) if now.get(name) != before.get(name)]
    return {name: f"{name} is {now.get(name, 'absent')}, and was {before.get(name, 'absent')}" for name in names}


def _shapes(model: Any) -> dict[str, Any]:
    """Give the sizes that all checkpoints must share. The numbers of tokens and of positions may change."""
    by_token = {
        id(weights)
        for table in (model.get_input_embeddings(), model.get_output_embeddings())
        for weights in table.parameters()
    }
    shapes = {
        name: list(weights.shape[1:] if id(weights) in by_token else weights.shape)
        for name, weights in model.named_parameters(remove_duplicate=False)
        if "wpe" not in name and "embed_positions" not in name
    }
    return shapes | {"the number of heads": getattr(model.config, "num_attention_heads", None)}


def _longest_context(model: Any) -> int | None:
    return getattr(model.config, "max_position_embeddings", None) or getattr(model.config, "max_seq_len", None)
