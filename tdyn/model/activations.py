"""Where activations come from: models run on the probe, or files made elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from crosscoders import InputError, Layout, Workspace
from crosscoders.data import EXCLUDED, PackedActivations, assign_folds
from crosscoders.runtime import computing_in
from crosscoders.tensors import cut_spans
from tdyn.config.schema import Config
from tdyn.digest import digest, digest_table
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.tokenization import by_sequence, choose_context, context_length, token_table, tokenize_probe
from tdyn.inputs.series.checkpoints import Checkpoint, find_activation_files, find_series
from tdyn.inputs.series.hub import Downloads
from tdyn.model.cache import Cache, Entry, pack
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.loading import load_tokenizer
from tdyn.model.precision import choose_precision
from tdyn.model.series import ModelSeries
from tdyn.model.weights import Digests

_SPAN_TOKENS = {"cpu": 4096, "cuda": 32768}
_BESIDE_COMPONENTS = frozenset({"mask", "tokens"})


class Extraction(NamedTuple):
    chunks: Iterator[Tensor]
    """A first reading of every span."""
    bases: dict[str, Tensor]
    """Each component's basis in the residual stream, where it is known."""
    precision: str | None


class Activations(ABC):
    """A `crosscoders` source over a series. Only the first checkpoint is opened to set it up."""

    checkpoints: list[Checkpoint]
    table: pd.DataFrame
    """See `tdyn.probe`."""
    layout: Layout
    workspace: Workspace
    recipe: dict[str, str]
    """Digests of all that the activations depend on, apart from the checkpoints."""

    @property
    def steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.checkpoints]

    @cached_property
    def folds(self) -> Tensor:
        return torch.tensor(self.table["fold"].to_numpy())

    @property
    def token_ids(self) -> Tensor | None:
        return torch.tensor(self.table["token_id"].to_numpy()) if "token_id" in self.table else None

    @cached_property
    def context(self) -> int:
        return context_length(self.table)

    @cached_property
    def spans(self) -> Sequence[slice]:
        affordable = self.workspace.budget // (32 * self.layout.width)
        tokens = min(_SPAN_TOKENS[self.workspace.device.type], affordable)
        return cut_spans(len(self.table), max(tokens // self.context, 1) * self.context)

    @abstractmethod
    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]: ...

    @contextmanager
    def extracting(self, checkpoint: int) -> Iterator[Extraction]:
        yield Extraction(self.read(checkpoint, self.spans), {}, None)

    def each(self, indices: Sequence[int], label: str) -> Iterable[int]:
        """Checkpoints that are about to be opened in this order."""
        return self.workspace.progress(indices, label)

    @abstractmethod
    def describe(self, indices: Sequence[int]) -> None:
        """Refuse what is wrong with them, as far as that shows without reading their tensors."""

    def digests(self, checkpoint: int) -> Digests:
        """Of its weights, which are read and checked."""
        return {}

    @abstractmethod
    def try_out(self, checkpoint: int) -> None:
        """Refuse it if extraction would."""


class ModelActivations(Activations):
    def __init__(self, config: Config, cache: Cache, downloads: Downloads, workspace: Workspace) -> None:
        assert config.series is not None
        assert config.probe is not None
        self.checkpoints = find_series(config.series, base_model=config.base_model, trusted=config.trust_remote_code)
        self.workspace, self._exact = workspace, config.precision == "fp32"
        self._cache: Cache | None = cache
        self._precisions: dict[int, str] = {}
        self.models = ModelSeries(self.checkpoints, config.components, downloads, workspace.device)
        self.layout, self.vocabulary, self.limit = (
            self.models.layout,
            self.models.vocabulary,
            self.models.longest_context,
        )
        self.tokenizer = load_tokenizer(self.checkpoints[0], config.tokenizer)
        self.models.check_context(0, config.probe.context or 0)
        documents = read_documents(config.probe, self.tokenizer)
        context = config.probe.context or choose_context(documents, self.tokenizer, self.limit)
        self.table = tokenize_probe(documents, self.tokenizer, config.probe.tokens, context, config.seed)
        self.ids = by_sequence(self.table, "token_id")
        components = config.components.model_dump() | ({"precision": "fp32"} if self._exact else {})
        self.recipe = {"probe": digest_table(self.table), "components": digest(components)}
        self.check_ids(self.ids)

    def check_ids(self, ids: Tensor) -> None:
        if ids.max() >= self.vocabulary:
            raise InputError(
                f"the tokenizer gives id {ids.max()}, but {self.checkpoints[0]} has only {self.vocabulary} "
                "tokens: name the right one with `tokenizer:`"
            )

    def each(self, indices: Sequence[int], label: str) -> Iterable[int]:
        self.models.expect(indices)
        return super().each(indices, label)

    def describe(self, indices: Sequence[int]) -> None:
        self.models.check_descriptions(indices, self.ids, self.tokenizer)

    def digests(self, checkpoint: int) -> Digests:
        return {name: each["digest"] for name, each in self.models.inventory(checkpoint).items()}

    def try_out(self, checkpoint: int) -> None:
        with self.hooked(checkpoint) as hooked:
            if not hooked.read(self.ids[:1]).isfinite().all():
                raise InputError(f"the activations of {self.checkpoints[checkpoint]} hold NaN or infinite values")

    @contextmanager
    def hooked(self, checkpoint: int) -> Iterator[HookedCheckpoint]:
        with computing_in("fp32", self.workspace.device), self.models.hooked(checkpoint) as hooked:
            yield hooked

    def on_text(self, table: pd.DataFrame) -> "ModelActivations":
        """The same series on other tokens, of which nothing is cached."""
        other = copy(self)
        for name in "folds", "context", "spans":
            vars(other).pop(name, None)
        other.table, other.ids, other._precisions = table, by_sequence(table, "token_id"), {}
        other.recipe, other._cache = self.recipe | {"probe": digest_table(table)}, None
        other.check_ids(other.ids)
        return other

    def _entry(self, checkpoint: int) -> Entry:
        each = self.checkpoints[checkpoint]
        return Entry(each.step, digest([self.recipe, self.spans[0].stop, version("tdyn")]), each.fingerprint)

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]:
        device = self.workspace.device
        return (
            PackedActivations(*(part.to(device) for part in each)).restored()
            for each in self.read_packed(checkpoint, spans)
        )

    def read_packed(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[PackedActivations]:
        entry = self._entry(checkpoint)
        if self._cache and self._cache.holds(entry, spans):
            yield from (self._cache.load(entry, span) for span in spans)
        else:
            with self.hooked(checkpoint) as hooked:
                yield from self._run(hooked, checkpoint, spans)

    @contextmanager
    def extracting(self, checkpoint: int) -> Iterator[Extraction]:
        room = torch.empty(self.spans[0].stop, self.layout.width, device=self.workspace.device)
        with self.hooked(checkpoint) as hooked:
            chunks = (each.restored(room) for each in self._run(hooked, checkpoint, self.spans))
            yield Extraction(chunks, hooked.bases, self._precision(hooked, checkpoint))

    def _precision(self, hooked: HookedCheckpoint, checkpoint: int) -> str:
        if not self._exact and checkpoint not in self._precisions:
            usable = self.folds.view_as(self.ids) != EXCLUDED
            self._precisions[checkpoint] = choose_precision(hooked, self.ids, usable, self.workspace)
        return self._precisions.get(checkpoint, "fp32")

    def _run(self, hooked: HookedCheckpoint, checkpoint: int, spans: Sequence[slice]) -> Iterator[PackedActivations]:
        entry, precision = self._entry(checkpoint), self._precision(hooked, checkpoint)
        size = 2 * self.ids.numel() * self.layout.width
        cache = self._cache if self._cache and spans == self.spans and self._cache.admit(entry, size) else None
        for span in self.workspace.progress(spans, f"Running step {entry.step}"):
            with computing_in(precision, hooked.device):
                writes = hooked.read(self.ids[span.start // self.context : span.stop // self.context])
            packed = pack(writes)
            if cache and not cache.save(entry, span, packed):
                cache = None
            yield packed


class FileActivations(Activations):
    """`step-N.safetensors` files of [sequence, position, width] tensors. Each sequence is a document.

    The first file may also hold two of [sequence, position]: `mask`, false on padding, and `tokens`, their ids.
    """

    def __init__(self, folder: Path, seed: int, workspace: Workspace) -> None:
        self.checkpoints, self.workspace = find_activation_files(folder), workspace
        with self._open(0) as (file, self._shapes):
            extras = {name: file.get_tensor(name) for name in _BESIDE_COMPONENTS.intersection(file.keys())}
        grids = {tuple(shape[:-1]) for shape in self._shapes.values()} | {tuple(e.shape) for e in extras.values()}
        if not self._shapes or len(grids) != 1 or len(grid := grids.pop()) != 2 or 0 in grid:
            raise InputError(
                f"{self.checkpoints[0]} must hold a [sequence, position, width] tensor for each component, "
                f"all (and any mask or tokens) over the same tokens; it holds {self._shapes}"
            )
        self.layout = Layout.of({name: shape[-1] for name, shape in self._shapes.items()})
        usable = extras.get("mask", torch.ones(grid)).bool().numpy().copy()
        if grid[1] > 1:
            usable[np.arange(grid[0]), usable.argmax(1)] = False
        documents = np.arange(grid[0])
        self.table = token_table(documents, assign_folds(torch.from_numpy(documents), seed).numpy(), usable)
        if "tokens" in extras:
            self.table["token_id"] = extras["tokens"].flatten().long().numpy()
        self.recipe = {"probe": digest_table(self.table), "components": digest(self.layout.names)}

    @contextmanager
    def _open(self, checkpoint: int) -> Iterator[tuple[Any, dict[str, list[int]]]]:
        try:
            with safe_open(self.checkpoints[checkpoint].location, "pt") as file:
                names = sorted(set(file.keys()) - _BESIDE_COMPONENTS)
                yield file, {name: file.get_slice(name).get_shape() for name in names}
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {self.checkpoints[checkpoint]}: {error}") from error

    def describe(self, indices: Sequence[int]) -> None:
        for index in indices:
            with self._open(index) as (_, shapes):
                if shapes != self._shapes:
                    raise InputError(
                        f"{self.checkpoints[index]} holds {shapes}, but the first file holds {self._shapes}"
                    )

    def try_out(self, checkpoint: int) -> None:
        if not all(chunk.isfinite().all() for chunk in self.read(checkpoint, self.spans)):
            raise InputError(f"the activations of {self.checkpoints[checkpoint]} hold NaN or infinite values")

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]:
        for span in spans:
            # Opened anew for each span, so that the pages already read leave memory.
            with self._open(checkpoint) as (file, _):
                rows = slice(span.start // self.context, span.stop // self.context)
                parts = [file.get_slice(name)[rows].flatten(0, 1).float() for name in self.layout.names]
            chunk = torch.cat(parts, dim=1).to(self.workspace.device)
            yield chunk.masked_fill_(self.folds[span, None].to(chunk.device) < 0, 0)
