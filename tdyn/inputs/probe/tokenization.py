"""The probe: documents cut into sequences, as a table with a row for every position.

Columns: sequence, position, document, fold, token_id (PADDING after a short text), token, and domain.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from crosscoders import InputError
from crosscoders.data import EXCLUDED, HELD_OUT, assign_folds
from crosscoders.tensors import spread_evenly
from tdyn.inputs.probe.documents import Document

PADDING = -1
_USUAL_TOKENS, _USUAL_CONTEXT = 262_144, 128
_WELL_FILLED, _MOST_POSITIONS_PER_TOKEN = 0.75, 4
_POOL = 8
_LEAST_SHARED_OPENING, _LEAST_SHARERS, _LEAST_SHARE = 8, 16, 0.01
_TOKENIZE_BATCH = 256
_CHARACTERS_PER_TOKEN = 8
"""More than any usual text has."""


@dataclass(frozen=True)
class _Window:
    document: int
    ids: list[int]
    pieces: list[str]
    is_tail: bool


def choose_context(documents: list[Document], tokenizer: Any, limit: int | None) -> int:
    """No longer than nearly all of the documents, since padding costs as much as text."""
    usual, some = min(_USUAL_CONTEXT, limit or _USUAL_CONTEXT), spread_evenly(len(documents), _TOKENIZE_BATCH)
    starts = [documents[index].content[: _CHARACTERS_PER_TOKEN * usual] for index in some]
    lengths = [len(ids) + len(_prefix(tokenizer)) for ids, _ in _encode(starts, tokenizer)]
    needed = int(np.quantile(lengths, 0.95))
    return usual if 2 * needed > usual else max(needed, 4)


def _prefix(tokenizer: Any) -> list[int]:
    """The BOS, if the tokenizer adds one. It may share its id with the unknown token, or with an added EOS."""
    bos = [tokenizer.bos_token_id]
    return bos if all(tokenizer(text)["input_ids"][:1] == bos for text in ("", "a")) else []


def tokenize_probe(
    documents: list[Document], tokenizer: Any, tokens: int | None, context: int, seed: int
) -> pd.DataFrame:
    """A random sample of the documents' windows, in order of fold so that sums by fold are local."""
    rng, prefix = np.random.default_rng(seed), _prefix(tokenizer)
    wanted = -(-(tokens or _USUAL_TOKENS) // context)
    windows = _windows(documents, tokenizer, context - len(prefix), _POOL * wanted, rng)
    if tokens is not None and len(windows) < wanted:
        raise InputError(
            f"probe.tokens is {tokens:,}, but the probe fills only {len(windows) * context:,} "
            f"({len(windows):,} sequences of {context}): lower it, or leave it out to use all"
        )
    # A long document's short last window is mostly padding, so those are taken last.
    chosen = sorted((windows[i] for i in rng.permutation(len(windows))), key=lambda w: w.is_tail)
    filled = np.cumsum([len(prefix) + len(window.ids) for window in chosen])
    if tokens is None and len(chosen) > wanted and filled[wanted - 1] < _WELL_FILLED * _USUAL_TOKENS:
        wanted = min(int(np.searchsorted(filled, _USUAL_TOKENS)) + 1, _MOST_POSITIONS_PER_TOKEN * wanted)
    chosen = chosen[:wanted]
    folds = assign_folds(torch.tensor([window.document for window in chosen]), seed).numpy()
    order = np.argsort(folds, kind="stable")
    table = _tabulate([chosen[index] for index in order], folds[order], documents, tokenizer, context)
    shared = _shared_openings(by_sequence(table, "token_id").numpy(), table["document"].to_numpy()[::context])
    return table.assign(fold=table["fold"].mask(shared.ravel(), EXCLUDED))


def tokenize_whole(documents: list[Document], tokenizer: Any, context: int) -> pd.DataFrame:
    """All of each document, in order and held out."""
    prefix, encoded = _prefix(tokenizer), _encode([each.content for each in documents], tokenizer)
    windows = [w for index, each in enumerate(encoded) for w in _cut(index, *each, prefix, context - len(prefix), 1)]
    if not windows:
        raise InputError("there is no text to encode")
    longest = len(prefix) + max(len(window.ids) for window in windows)
    table = _tabulate(windows, np.full(len(windows), HELD_OUT), documents, tokenizer, longest)
    if (table["fold"] == EXCLUDED).all():
        raise InputError("there is no text to encode but first tokens and special ones, which have no code")
    return table


def _tabulate(
    windows: list[_Window], folds: np.ndarray, documents: list[Document], tokenizer: Any, context: int
) -> pd.DataFrame:
    ids, prefix = np.full((len(windows), context), PADDING), _prefix(tokenizer)
    pieces = np.full(ids.shape, "", dtype=object)
    for row, window in enumerate(windows):
        end = len(prefix) + len(window.ids)
        ids[row, :end], pieces[row, len(prefix) : end] = prefix + window.ids, window.pieces
    table = token_table(np.array([window.document for window in windows]), folds, is_usable(ids, tokenizer))
    table["token_id"], table["token"] = ids.ravel(), pd.Categorical(pieces.ravel())
    domains = [documents[window.document].domain for window in windows]
    if any(domains):
        table["domain"] = pd.Categorical(domains).repeat(context)
    return table


def _shared_openings(ids: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """True on a system prompt or the like. Its activations are the same in every document, held-out ones too."""
    shared, least = np.zeros(ids.shape, bool), max(_LEAST_SHARERS, _LEAST_SHARE * len(np.unique(documents)))
    alike = pd.DataFrame({"document": documents, "opening": 0})
    for position in range(ids.shape[1]):
        tokens = ids[alike.index, position]
        groups = alike.groupby(["opening", tokens])
        common = (groups["document"].transform("nunique") >= least) & (tokens != PADDING)
        if (alike := alike.assign(opening=groups.ngroup())[common]).empty:
            break
        shared[alike.index, : position + 1] = position + 1 >= _LEAST_SHARED_OPENING
    return shared


def is_usable(ids: np.ndarray, tokenizer: Any) -> np.ndarray:
    """False at position 0, and on padding and special tokens."""
    marked = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = marked.union(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    special |= {tokenizer.bos_token_id, tokenizer.eos_token_id, PADDING}
    usable = ~np.isin(ids, list(special - {None}))
    usable[:, 0] = False
    return usable


def _windows(
    documents: list[Document], tokenizer: Any, length: int, enough: int, rng: np.random.Generator
) -> list[_Window]:
    order, prefix = rng.permutation(len(documents)).tolist(), _prefix(tokenizer)
    longest = _CHARACTERS_PER_TOKEN * length * max(enough // min(len(documents), _TOKENIZE_BATCH), 64)
    while True:
        windows: list[_Window] = []
        for first in range(0, len(order), _TOKENIZE_BATCH):
            batch = order[first : first + _TOKENIZE_BATCH]
            excerpts = [_excerpt(documents[index].content, longest, rng) for index in batch]
            for index, (ids, pieces) in zip(batch, _encode(excerpts, tokenizer), strict=True):
                windows += _cut(index, ids, pieces, prefix, length, 2)
            if len(windows) >= enough:
                return windows
        if all(len(document.content) <= longest for document in documents):
            return windows
        longest *= 4  # a few long documents must make up for many short ones


def _cut(
    document: int, ids: list[int], pieces: list[str], prefix: list[int], length: int, least: int
) -> Iterator[_Window]:
    if prefix and ids[:1] == prefix:  # a chat template writes its own
        ids, pieces = ids[1:], pieces[1:]
    for start in range(0, len(ids) - least + 1, length):
        yield _Window(
            document, ids[start : start + length], pieces[start : start + length], 0 < start > len(ids) - length
        )


def _excerpt(content: Any, longest: int, rng: np.random.Generator) -> Any:
    """Tokenizing whole books would take far more time and memory than the sample needs."""
    start = int(rng.integers(len(content) - longest)) if len(content) > longest else 0
    return content[start : start + longest]


def _encode(contents: list[Any], tokenizer: Any) -> Iterator[tuple[list[int], list[str]]]:
    """The ids of each, and their text."""
    texts = [content if isinstance(content, str) else "" for content in contents]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
    spelled = cache(partial(spell, tokenizer))
    for index, content in enumerate(contents):
        ids = encoded["input_ids"][index] if isinstance(content, str) else list(content)
        if isinstance(content, str) and tokenizer.is_fast:
            yield ids, [content[a:b] for a, b in pairwise([0, *(end for _, end in encoded["offset_mapping"][index])])]
        else:
            yield ids, [spelled(each) for each in ids]


def spell(tokenizer: Any, token: int) -> str:
    """Its text in the middle of a sequence: alone, some tokenizers drop its space."""
    if token >= len(tokenizer):
        raise InputError(f"the probe has the token id {token}, but the tokenizer has only {len(tokenizer)} tokens")
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return decode([token, token]).removeprefix(decode([token]))


def token_table(documents: np.ndarray, folds: np.ndarray, usable: np.ndarray) -> pd.DataFrame:
    """From each sequence's document and fold, and a [sequence, position] mask."""
    sequence, position = np.indices(usable.shape).reshape(2, -1)
    return pd.DataFrame(
        {
            "sequence": sequence,
            "position": position,
            "document": documents[sequence],
            "fold": np.where(usable.ravel(), folds[sequence], EXCLUDED),
        }
    )


def context_length(table: pd.DataFrame) -> int:
    return int(table["position"].iloc[-1]) + 1


def by_sequence(table: pd.DataFrame, column: str) -> Tensor:
    """A column of integers as [sequence, position]."""
    return torch.tensor(table[column].to_numpy()).reshape(-1, context_length(table))
