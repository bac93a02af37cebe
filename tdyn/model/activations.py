"""What the stages ask of a source of activations, and the source that runs the models on the probe."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from crosscoders import InputError, Layout, Workspace
from crosscoders.data import EXCLUDED, PackedActivations
from crosscoders.runtime import computing_in
from crosscoders.tensors import cut_spans
from tdyn.config.schema import Config
from tdyn.digest import digest, digest_table
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.tokenization import by_sequence, choose_context, context_length, tokenize_probe
from tdyn.inputs.series.catalog import Catalog
from tdyn.inputs.series.checkpoints import Checkpoint, find_series
from tdyn.inputs.series.hub import Downloads
from tdyn.model.cache import FORMAT, Cache, Entry, pack
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.loading import load_tokenizer
from tdyn.model.precision import choose_precision
from tdyn.model.series import ModelSeries
from tdyn.model.weights import Digests

_SPAN_TOKENS = {"cpu": 4096, "cuda": 32768}
"""A longer span has less overhead for each token, and takes more memory."""
_BUDGET_BYTES_PER_VALUE = 32
"""This holds a span in fp32 to an eighth of the memory budget, which leaves room for what is computed from it."""


class Extraction(NamedTuple):
    """The first reading of a checkpoint."""

    chunks: Iterator[Float[Tensor, "token width"]]
    """There is one for each span, and it may overwrite the one before."""
    bases: dict[str, Float[Tensor, "_coordinate d_model"]]
    """Each component's basis takes its coordinates to the residual stream. Files of activations have none."""
    precision: str | None
    """The model ran in this number type, if a model ran."""


class Activations(ABC):
    """A `crosscoders` source over a series. Only the first checkpoint is opened to set it up.

    The methods take a checkpoint by its index in the series, and not by its step.
    """

    checkpoints: list[Checkpoint]
    table: pd.DataFrame
    """It has a row for each token. `tdyn.inputs.probe.tokenization` lists the columns."""
    layout: Layout
    workspace: Workspace
    recipe: dict[str, str]
    """These digests cover all that the activations depend on, apart from the checkpoints."""
    documents: Sequence[Document] = ()
    """The table's `document` numbers these. It has a sample of them, and no activation depends on the others."""

    @property
    def steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.checkpoints]

    @cached_property
    def folds(self) -> Int[Tensor, " token"]:
        return torch.tensor(self.table["fold"].to_numpy())

    @property
    def token_ids(self) -> Int[Tensor, " token"] | None:
        return torch.tensor(self.table["token_id"].to_numpy()) if "token_id" in self.table else None

    @cached_property
    def context(self) -> int:
        return context_length(self.table)

    @cached_property
    def spans(self) -> Sequence[slice]:
        """Cut the tokens into runs of whole sequences, each small enough for the memory budget."""
        affordable = self.workspace.budget // (_BUDGET_BYTES_PER_VALUE * self.layout.width)
        tokens = min(_SPAN_TOKENS[self.workspace.device.type], affordable)
        return cut_spans(len(self.table), max(tokens // self.context, 1) * self.context)

    def _sequences_in(self, span: slice) -> slice:
        return slice(span.start // self.context, span.stop // self.context)

    @abstractmethod
    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Float[Tensor, "token width"]]:
        """Yield the activations of each span in fp32, on the workspace's device."""

    @contextmanager
    def extracting(self, checkpoint: int) -> Iterator[Extraction]:
        yield Extraction(self.read(checkpoint, self.spans), bases={}, precision=None)

    def each(self, indices: Sequence[int], label: str) -> Iterable[int]:
        """Go through checkpoints that are about to be opened in this order, with a progress bar."""
        return self.workspace.progress(indices, label)

    @abstractmethod
    def describe(self, indices: Sequence[int]) -> None:
        """Refuse any of these checkpoints that shows a fault before its tensors are read."""

    def digests(self, checkpoint: int) -> Digests:
        """Read and check the checkpoint's weights, if it has any, and give a digest of each tensor."""
        return {}

    @abstractmethod
    def try_out(self, checkpoint: int) -> None:
        """Refuse the checkpoint if extraction would."""


class ModelActivations(Activations):
    """The activations of a series of models on the tokens in `table`.

    Without a `cache`, every reading runs the model. With `always_fp32`, no faster number type is tried.
    """

    def __init__(
        self,
        models: ModelSeries,
        tokenizer: Any,
        table: pd.DataFrame,
        workspace: Workspace,
        *,
        cache: Cache | None,
        always_fp32: bool,
    ) -> None:
        self.models = models
        self.tokenizer = tokenizer
        self.table = table
        self.workspace = workspace
        self._cache = cache
        self._always_fp32 = always_fp32
        self._precisions: dict[int, str] = {}
        self.checkpoints = models.checkpoints
        self.layout = models.layout
        self.vocabulary = models.vocabulary
        self.ids: Int[Tensor, "sequence position"] = by_sequence(table, "token_id")
        components = models.components.model_dump() | ({"precision": "fp32"} if always_fp32 else {})
        self.recipe = {"probe": digest_table(table), "components": digest(components)}
        self.check_ids(self.ids)

    @classmethod
    def from_config(
        cls,
        config: Config,
        cache: Cache,
        downloads: Downloads,
        workspace: Workspace,
        also: Collection[int] = (),
        catalog: Catalog | None = None,
    ) -> Self:
        """Find the config's series and its tokenizer, and tokenize the probe.

        `series.count` does not leave out the steps in `also`. All the processes of the catalog's group must call this.
        """
        assert config.series is not None
        assert config.probe is not None
        catalog = catalog or Catalog()
        with catalog.leader_first():
            checkpoints = find_series(
                config.series,
                base_model=config.base_model,
                trusted=config.trust_remote_code,
                until=config.forecast.until,
                also=also,
                catalog=catalog,
            )
            for part in checkpoints[0], checkpoints[0].base:
                if part and part.on_hub:
                    part.snapshot.look_up()
        models = ModelSeries(
            checkpoints,
            config.components,
            downloads,
            workspace.device,
            one_run=config.one_run,
            config_may_differ=config.config_may_differ,
        )
        until = config.forecast.until
        later = [checkpoint for checkpoint in checkpoints[1:] if until is None or checkpoint.step <= until]
        tokenizer = load_tokenizer(checkpoints[0], config.tokenizer, later)
        models.check_context(0, config.probe.context or 0)
        documents = read_documents(config.probe, tokenizer, config.view_columns.values())
        context = config.probe.context or choose_context(documents, tokenizer, models.longest_context)
        table = tokenize_probe(documents, tokenizer, config.probe.tokens, context, config.seed)
        source = cls(models, tokenizer, table, workspace, cache=cache, always_fp32=config.precision == "fp32")
        source.documents = documents
        return source

    def on_text(self, table: pd.DataFrame) -> Self:
        """Make a source of the same series on other tokens, of which nothing is cached."""
        return type(self)(self.models, self.tokenizer, table, self.workspace, cache=None, always_fp32=self._always_fp32)

    def check_ids(self, ids: Int[Tensor, "*batch"]) -> None:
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
        return {name: summary.digest for name, summary in self.models.inventory(checkpoint).items()}

    def try_out(self, checkpoint: int) -> None:
        with self.hooked(checkpoint) as hooked:
            if not hooked.read(self.ids[:1]).isfinite().all():
                raise InputError(f"the activations of {self.checkpoints[checkpoint]} hold NaN or infinite values")

    def hooked(self, checkpoint: int) -> AbstractContextManager[HookedCheckpoint]:
        """Hold the checkpoint in memory for the length of a `with` block."""
        return self.models.hooked(checkpoint)

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Float[Tensor, "token width"]]:
        device = self.workspace.device
        return (
            PackedActivations(values.to(device), origin.to(device)).restored()
            for values, origin in self.read_packed(checkpoint, spans)
        )

    def read_packed(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[PackedActivations]:
        """Take the spans from the cache if it holds them all, and otherwise run the model."""
        entry = self._cache_entry(checkpoint)
        if self._cache and self._cache.holds(entry, spans):
            yield from self._read_cached(self._cache, checkpoint, spans)
        else:
            with self.hooked(checkpoint) as hooked:
                yield from self._run(hooked, checkpoint, spans)

    def _read_cached(self, cache: Cache, checkpoint: int, spans: Sequence[slice]) -> Iterator[PackedActivations]:
        """A span whose file turns out to be damaged is made again, and saved in its place."""
        entry = self._cache_entry(checkpoint)
        hooked = None
        with ExitStack() as held:
            for span in spans:
                if (packed := cache.load(entry, span)) is None:
                    hooked = hooked or held.enter_context(self.hooked(checkpoint))
                    packed = self._run_span(hooked, self._precision(hooked, checkpoint), span)
                    cache.save(entry, span, packed)
                yield packed

    @contextmanager
    def extracting(self, checkpoint: int) -> Iterator[Extraction]:
        buffer = torch.empty(self.spans[0].stop, self.layout.width, device=self.workspace.device)
        with self.hooked(checkpoint) as hooked:
            chunks = (packed.restored(buffer) for packed in self._run(hooked, checkpoint, self.spans))
            yield Extraction(chunks, hooked.bases, self._precision(hooked, checkpoint))

    def _cache_entry(self, index: int) -> Entry:
        checkpoint = self.checkpoints[index]
        recipe = digest([self.recipe, self.spans[0].stop, FORMAT])
        return Entry(checkpoint.step, recipe, checkpoint.fingerprint)

    def _precision(self, hooked: HookedCheckpoint, checkpoint: int) -> str:
        if not self._always_fp32 and checkpoint not in self._precisions:
            usable = self.folds.view_as(self.ids) != EXCLUDED
            self._precisions[checkpoint] = choose_precision(hooked, self.ids, usable, self.workspace)
        return self._precisions.get(checkpoint, "fp32")

    def _run(self, hooked: HookedCheckpoint, checkpoint: int, spans: Sequence[slice]) -> Iterator[PackedActivations]:
        """Run the model on each span. A reading of all the spans is also cached, if there is room."""
        entry = self._cache_entry(checkpoint)
        precision = self._precision(hooked, checkpoint)
        size = torch.bfloat16.itemsize * self.ids.numel() * self.layout.width
        cache = self._cache if self._cache and spans == self.spans and self._cache.admit(entry, size) else None
        for span in self.workspace.progress(spans, f"Running step {entry.step}"):
            packed = self._run_span(hooked, precision, span)
            if cache and not cache.save(entry, span, packed):
                cache = None
            yield packed

    def _run_span(self, hooked: HookedCheckpoint, precision: str, span: slice) -> PackedActivations:
        with computing_in(precision, hooked.device):
            writes = hooked.read(self.ids[self._sequences_in(span)])
        return pack(writes)
