"""Where activations come from: models run on the probe, or files made elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from crosscoders import InputError, Layout, Workspace
from crosscoders.folds import assign_folds
from crosscoders.source import cut_spans
from tdyn.cache import Cache, pack, unpack
from tdyn.config import Config
from tdyn.digest import digest, digest_table
from tdyn.probe import by_sequence, context_length, read_documents, token_table, tokenize_probe
from tdyn.series import Checkpoint, find_activation_files, find_series, find_tokenizer
from tdyn.subject import Subject, reading, studying

_SPAN_TOKENS = {"cpu": 4096, "cuda": 32768}
_USUAL_CONTEXT = 128
_BESIDE_COMPONENTS = frozenset({"mask", "tokens"})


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

    def inputs(self, indices: Sequence[int]) -> dict[str, str]:
        """What a result made from these checkpoints depends on."""
        chosen = (self.checkpoints[index] for index in indices)
        return self.recipe | {f"checkpoint {each.step}": each.fingerprint for each in chosen}

    @abstractmethod
    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]: ...

    @contextmanager
    def extracting(self, checkpoint: int) -> Iterator[tuple[Iterator[Tensor], dict[str, Tensor]]]:
        """A first reading of every span, and each component's basis in the residual stream where it is known."""
        yield self.read(checkpoint, self.spans), {}


class ModelActivations(Activations):
    def __init__(self, config: Config, cache: Cache, workspace: Workspace) -> None:
        assert config.series is not None
        assert config.probe is not None
        self.checkpoints, self.workspace = find_series(config.series), workspace
        self._components, self._cache = config.components, cache
        documents = read_documents(config.probe.path)
        self.limit = _longest_context(self.checkpoints[0], config.probe.context)
        self.tokenizer = _load_tokenizer(self.checkpoints[0], config.tokenizer)
        context = config.probe.context or min(_USUAL_CONTEXT, self.limit or _USUAL_CONTEXT)
        self.table = tokenize_probe(documents, self.tokenizer, config.probe.tokens, context, config.seed)
        self.ids = by_sequence(self.table, "token_id")
        self.recipe = {"probe": digest_table(self.table), "components": digest(config.components.model_dump())}
        with studying(self.checkpoints[0], self._components, workspace.device) as first:
            self.layout, self.vocabulary = first.layout, first.vocabulary
        self.check_ids(self.ids)

    def check_ids(self, ids: Tensor) -> None:
        if ids.max() >= self.vocabulary:
            raise InputError(
                f"the tokenizer gives id {ids.max()}, but {self.checkpoints[0]} has only {self.vocabulary} "
                "tokens: name the right one with `tokenizer:`"
            )

    @contextmanager
    def subject(self, checkpoint: int) -> Iterator[Subject]:
        with studying(self.checkpoints[checkpoint], self._components, self.workspace.device) as subject:
            if (subject.layout, subject.vocabulary) != (self.layout, self.vocabulary):
                raise InputError(
                    f"{self.checkpoints[checkpoint]} differs in shape or vocabulary from {self.checkpoints[0]}"
                )
            yield subject

    def _entry(self, checkpoint: int) -> str:
        each = self.checkpoints[checkpoint]
        return f"step-{each.step}-{digest([self.recipe, self.spans[0].stop])}-{each.fingerprint}"

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]:
        entry = self._entry(checkpoint)
        if self._cache.holds(entry, spans):
            yield from (unpack(self._cache.load(entry, span), self.workspace.device) for span in spans)
        else:
            with self.subject(checkpoint) as subject:
                yield from self._run(subject, checkpoint, spans)

    @contextmanager
    def extracting(self, checkpoint: int) -> Iterator[tuple[Iterator[Tensor], dict[str, Tensor]]]:
        with self.subject(checkpoint) as subject:
            yield self._run(subject, checkpoint, self.spans), subject.bases

    def _run(self, subject: Subject, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]:
        entry = self._entry(checkpoint)
        step, recipe = entry.split("-")[1:3]
        self._cache.remove(e for e in self._cache.entries() if e.split("-")[1] == step or e.split("-")[2] != recipe)
        keep = spans == self.spans and self._cache.admit(entry, 2 * self.ids.numel() * self.layout.width)
        for span in self.workspace.progress(spans, f"Running step {step}"):
            packed = pack(subject.read(self.ids[span.start // self.context : span.stop // self.context]))
            if keep:
                self._cache.save(entry, span, packed)
            yield unpack(packed, self.workspace.device)


def _longest_context(first: Checkpoint, wanted: int | None) -> int | None:
    from transformers import AutoConfig

    revision = first.fingerprint  # also gives the clearest error if there is no such checkpoint
    with reading(first):
        model = AutoConfig.from_pretrained(
            first.location, revision=revision if first.on_hub else None, trust_remote_code=False
        )
    limit = getattr(model, "max_position_embeddings", None)
    if wanted and limit and wanted > limit:
        raise InputError(f"probe.context is {wanted}, but {first} takes at most {limit} tokens")
    return limit


def _load_tokenizer(first: Checkpoint, named: str | None) -> Any:
    from transformers import AutoTokenizer

    location, tag = find_tokenizer(first, named)
    with reading(f"the tokenizer {location}"):
        return AutoTokenizer.from_pretrained(location, revision=tag, trust_remote_code=False)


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

    def read(self, checkpoint: int, spans: Sequence[slice]) -> Iterator[Tensor]:
        for span in spans:
            # Opened anew for each span, so that the pages already read leave memory.
            with self._open(checkpoint) as (file, shapes):
                if shapes != self._shapes:
                    raise InputError(
                        f"{self.checkpoints[checkpoint]} holds {shapes}, but the first file holds {self._shapes}"
                    )
                rows = slice(span.start // self.context, span.stop // self.context)
                parts = [file.get_slice(name)[rows].flatten(0, 1).float() for name in self.layout.names]
            chunk = torch.cat(parts, dim=1).to(self.workspace.device)
            yield chunk.masked_fill_(self.folds[span, None].to(chunk.device) < 0, 0)
