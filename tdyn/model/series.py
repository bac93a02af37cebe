"""A series as models: opening each checkpoint, and refusing one that does not belong with the first."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from crosscoders import InputError
from tdyn.config.schema import ComponentsConfig
from tdyn.digest import digest_files
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.series.hub import Downloads, Snapshot
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.loading import (
    TOKENIZER_FILES,
    has_tokenizer,
    load_model,
    load_outline,
    local_folder,
    reading,
    tokenizer_in,
)
from tdyn.model.onednn import use_faster_products
from tdyn.model.weights import Digests, Inventory, refuse_repeats, take_inventory

_LOOKUP_THREADS = 8
"""Looking up a revision is mostly waiting for the hub, so several are looked up at once."""


class ModelSeries:
    """The checkpoints of a series, opened one at a time. Setting up reads only the first one's config.

    An outline is a model without its weights, which is enough to compare shapes.
    """

    def __init__(
        self, checkpoints: list[Checkpoint], components: ComponentsConfig, downloads: Downloads, device: torch.device
    ) -> None:
        self.checkpoints = checkpoints
        self.components = components
        self._downloads = downloads
        self._device = device
        self._outlines: dict[str, Any] = {}
        self._vocabularies_checked: set[str] = set()
        self._inventories: dict[int, Inventory] = {}
        self._described: set[int] = set()
        self._next: dict[int, int] = {}
        first = self._outline(checkpoints[0])
        with reading(checkpoints[0]):
            self._hooked_outline = HookedCheckpoint(first, components)
        self.layout = self._hooked_outline.layout
        self.vocabulary = self._hooked_outline.vocabulary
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

    def expect(self, indices: Sequence[int]) -> None:
        """Note the order in which checkpoints will be opened, so that each can be downloaded during the one before."""
        self._next = dict(pairwise(indices))

    @contextmanager
    def hooked(self, index: int) -> Iterator[HookedCheckpoint]:
        """Hold a checkpoint in memory for the length of a `with` block."""
        checkpoint = self.checkpoints[index]
        self._refuse_other_shape(checkpoint)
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
            self._refuse_other_shape(checkpoint)
            if has_tokenizer(checkpoint):
                self._refuse_other_vocabulary(checkpoint, ids, tokenizer)
        refuse_repeats({checkpoint: _file_digests(checkpoint) for checkpoint in remote}, "files")
        self._described.update(indices)

    def check_context(self, index: int, context: int) -> None:
        checkpoint = self.checkpoints[index]
        if (limit := _longest_context(self._outline(checkpoint))) and context > limit:
            raise InputError(f"probe.context is {context}, but {checkpoint} takes at most {limit} tokens")

    def _refuse_other_shape(self, checkpoint: Checkpoint) -> None:
        outline = self._outline(checkpoint)
        if outline is self._outline(self.checkpoints[0]):
            return
        shapes = _shapes(outline)
        for name in sorted(shapes.keys() | self._first_shapes.keys()):
            if shapes.get(name) != self._first_shapes.get(name):
                raise InputError(
                    f"{checkpoint} differs in shape or vocabulary from {self.checkpoints[0]}: {name} is "
                    f"{shapes.get(name, 'absent')}, and was {self._first_shapes.get(name, 'absent')}"
                )

    @cached_property
    def _first_shapes(self) -> dict[str, Any]:
        return _shapes(self._outline(self.checkpoints[0]))

    def _refuse_other_vocabulary(
        self, checkpoint: Checkpoint, ids: Int[Tensor, "sequence position"], tokenizer: Any
    ) -> None:
        """Only the probe's ids are compared, because tuning often renames reserved tokens."""
        name = next(name for name in TOKENIZER_FILES if name in checkpoint.files)
        if (files := digest_files([checkpoint.small_file(name)])) in self._vocabularies_checked:
            return
        try:
            spellings = {token: text for text, token in tokenizer_in(checkpoint).get_vocab().items()}
        except InputError:  # it is not the one in use
            spellings = {}
        tokens = ids[ids >= 0].unique().tolist()
        for token, used in zip(tokens, tokenizer.convert_ids_to_tokens(tokens), strict=True):
            if spellings.get(token, used) != used:
                raise InputError(
                    f"{checkpoint} has another vocabulary than the tokenizer {tokenizer.name_or_path}: "
                    f"id {token} is {spellings[token]!r}, and not {used!r}"
                )
        self._vocabularies_checked.add(files)

    def inventory(self, index: int) -> Inventory:
        """Read every tensor, and refuse a checkpoint whose weights are faulty.

        Files may rightly differ in buffers and tied weights, so one of a form not yet seen is judged by loading it.
        """
        if index not in self._inventories:
            checkpoint = self.checkpoints[index]
            inventory = take_inventory(checkpoint, local_folder(checkpoint, self._downloads))
            if _form(inventory) not in map(_form, self._inventories.values()):
                load_model(checkpoint, self._downloads)
            self._inventories[index] = inventory
        return self._inventories[index]


def _file_digests(checkpoint: Checkpoint) -> Digests:
    return {name: checkpoint.snapshot.files[name].digest for name in checkpoint.weight_files}


def _form(inventory: Inventory) -> dict[str, tuple[list[int], bool]]:
    return {name: (summary.shape, summary.finite) for name, summary in inventory.items()}


def _shapes(model: Any) -> dict[str, Any]:
    """Give the sizes that all checkpoints must share. A table of positions is left out, since it may grow."""
    shapes = {name: list(tensor.shape) for name, tensor in model.named_parameters(remove_duplicate=False)}
    shapes = {name: shape for name, shape in shapes.items() if "wpe" not in name and "embed_positions" not in name}
    return shapes | {"the number of heads": getattr(model.config, "num_attention_heads", None)}


def _longest_context(model: Any) -> int | None:
    return getattr(model.config, "max_position_embeddings", None) or getattr(model.config, "max_seq_len", None)
