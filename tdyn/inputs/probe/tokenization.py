"""The probe: documents cut into sequences, as a table with a row for every position.

Its columns are sequence, position, document, fold, token_id (PADDING after a short text), token, and domain.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Integer
from torch import Tensor

from crosscoders import InputError
from crosscoders.data import EXCLUDED, HELD_OUT, assign_folds
from crosscoders.tensors import spread_evenly
from tdyn.inputs.probe.conversion import Content, Document

PADDING = -1
_USUAL_TOKENS = 262_144
"""The default `probe.tokens` trades the time of a fit against the 128 tokens a feature that docs/probes.md advises."""
_USUAL_CONTEXT = 128
"""The default `probe.context` trades the text before each token against the number of separate sequences."""
_LEAST_CONTEXT = 4
"""This is the least `probe.context` that the config takes."""
_LENGTH_QUANTILE = 0.95
"""A shortened context holds this share of the documents whole, so that a few long ones do not pad all the rest."""
_WELL_FILLED = 0.75
"""If less than this share of a default probe is text, more sequences are taken to make up for the padding."""
_MOST_POSITIONS_PER_TOKEN = 4
"""Making up for padding stops at this many times the default size, since padding costs as much as text."""
_WINDOWS_CUT_PER_KEPT = 8
"""Cutting more windows than are kept spreads the sample over more documents, and costs time in the tokenizer."""
_LEAST_EXCERPT_WINDOWS = 64
"""An excerpt of a long document has room for this many windows or more, so that usual documents stay whole."""
_LEAST_SHARED_OPENING = 8
"""Documents often share a shorter opening by chance."""
_LEAST_SHARERS, _LEAST_SHARE = 16, 0.01
"""An opening is boilerplate if it starts this many documents and this share of them. Fewer would matter little."""
_TOKENIZE_BATCH = 256
"""Larger batches of documents suit the tokenizer, and overshoot further when few windows are needed."""
_CHARACTERS_PER_TOKEN = 8
"""This is more than any usual text has."""


@dataclass(frozen=True)
class _Window:
    """A window is the part of a document that fills one sequence, apart from any BOS."""

    document: int
    ids: list[int]
    pieces: list[str]
    """Each id stands for one of these pieces of text."""
    is_tail: bool
    """This is true of the short last window of a longer document."""


def choose_context(documents: list[Document], tokenizer: Any, limit: int | None) -> int:
    """Return the default context: 128, or the model's `limit` if that is less.

    Padding costs as much as text, so where 95% of the documents fit in half of that, their length is taken instead.
    """
    usual = min(_USUAL_CONTEXT, limit or _USUAL_CONTEXT)
    sampled = spread_evenly(len(documents), _TOKENIZE_BATCH)
    openings = [documents[index].content[: _CHARACTERS_PER_TOKEN * usual] for index in sampled]
    lengths = [len(ids) + len(_prefix(tokenizer)) for ids, _ in _encode(openings, tokenizer)]
    needed = int(np.quantile(lengths, _LENGTH_QUANTILE))
    return usual if 2 * needed > usual else max(needed, _LEAST_CONTEXT)


def _prefix(tokenizer: Any) -> list[int]:
    """Return the BOS, if the tokenizer adds one. It may share its id with the unknown token, or with an added EOS."""
    bos = [tokenizer.bos_token_id]
    return bos if all(tokenizer(text)["input_ids"][:1] == bos for text in ("", "a")) else []


def tokenize_probe(
    documents: list[Document], tokenizer: Any, tokens: int | None, context: int, seed: int
) -> pd.DataFrame:
    """Return the table of a random sample of the documents' windows, each a sequence of `context` positions.

    `tokens` is the number of positions wanted, padding included. With None it is 262,144, or all there are if that is
    fewer, or more if the sequences are poorly filled. A document lies wholly in one fold, and the sequences are in
    order of fold, so that sums by fold are local. Positions that must not reach the dictionary have the fold EXCLUDED.
    """
    rng = np.random.default_rng(seed)
    prefix = _prefix(tokenizer)
    wanted = math.ceil((tokens or _USUAL_TOKENS) / context)
    windows = _windows(documents, tokenizer, context - len(prefix), _WINDOWS_CUT_PER_KEPT * wanted, rng)
    if tokens is not None and len(windows) < wanted:
        raise InputError(
            f"probe.tokens is {tokens:,}, but the probe fills only {len(windows) * context:,} "
            f"({len(windows):,} sequences of {context}): lower it, or leave it out to use all"
        )
    # A long document's short last window is mostly padding, so those are taken last.
    chosen = sorted((windows[index] for index in rng.permutation(len(windows))), key=lambda window: window.is_tail)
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
    """Return the table of all of each document, in order and held out."""
    prefix = _prefix(tokenizer)
    windows: list[_Window] = []
    for index, (ids, pieces) in enumerate(_encode([document.content for document in documents], tokenizer)):
        windows += _cut(index, ids, pieces, prefix, context - len(prefix), least=1)
    if not windows:
        raise InputError("there is no text to encode")
    longest = len(prefix) + max(len(window.ids) for window in windows)
    table = _tabulate(windows, np.full(len(windows), HELD_OUT), documents, tokenizer, longest)
    if (table["fold"] == EXCLUDED).all():
        raise InputError("there is no text to encode but first tokens and special ones, which have no code")
    return table


def _tabulate(
    windows: list[_Window],
    folds: Integer[np.ndarray, " sequence"],
    documents: list[Document],
    tokenizer: Any,
    context: int,
) -> pd.DataFrame:
    prefix = _prefix(tokenizer)
    ids = np.full((len(windows), context), PADDING)
    pieces = np.full(ids.shape, "", dtype=object)
    for row, window in enumerate(windows):
        end = len(prefix) + len(window.ids)
        ids[row, :end] = prefix + window.ids
        pieces[row, len(prefix) : end] = window.pieces
    table = token_table(np.array([window.document for window in windows]), folds, is_usable(ids, tokenizer))
    table["token_id"] = ids.ravel()
    table["token"] = pd.Categorical(pieces.ravel())
    domains = [documents[window.document].domain for window in windows]
    if any(domains):
        table["domain"] = pd.Categorical(domains).repeat(context)
    return table


def _shared_openings(
    ids: Integer[np.ndarray, "sequence position"], documents: Integer[np.ndarray, " sequence"]
) -> Bool[np.ndarray, "sequence position"]:
    """Mark a system prompt or the like. Its activations are the same in every document, held-out ones too."""
    shared = np.zeros(ids.shape, bool)
    least_sharers = max(_LEAST_SHARERS, _LEAST_SHARE * len(np.unique(documents)))
    # A row stays for as long as its sequence starts like many others. `opening` numbers the different starts.
    alike = pd.DataFrame({"document": documents, "opening": 0})
    for position in range(ids.shape[1]):
        tokens = ids[alike.index, position]
        groups = alike.groupby(["opening", tokens])
        common = (groups["document"].transform("nunique") >= least_sharers) & (tokens != PADDING)
        alike = alike.assign(opening=groups.ngroup())[common]
        if alike.empty:
            break
        shared[alike.index, : position + 1] = position + 1 >= _LEAST_SHARED_OPENING
    return shared


def is_usable(ids: Integer[np.ndarray, "sequence position"], tokenizer: Any) -> Bool[np.ndarray, "sequence position"]:
    """Mark all but position 0, padding and special tokens. The unknown token counts as text."""
    marked = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = marked.union(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    special |= {tokenizer.bos_token_id, tokenizer.eos_token_id, PADDING}
    usable = ~np.isin(ids, list(special - {None}))
    usable[:, 0] = False
    return usable


def _windows(
    documents: list[Document], tokenizer: Any, length: int, enough: int, rng: np.random.Generator
) -> list[_Window]:
    """Cut documents, in random order, into windows of `length` ids until there are `enough` or none is left."""
    order = rng.permutation(len(documents)).tolist()
    prefix = _prefix(tokenizer)
    windows_per_excerpt = max(enough // min(len(documents), _TOKENIZE_BATCH), _LEAST_EXCERPT_WINDOWS)
    longest = _CHARACTERS_PER_TOKEN * length * windows_per_excerpt
    while True:
        windows: list[_Window] = []
        for first in range(0, len(order), _TOKENIZE_BATCH):
            batch = order[first : first + _TOKENIZE_BATCH]
            excerpts = [_excerpt(documents[index].content, longest, rng) for index in batch]
            for index, (ids, pieces) in zip(batch, _encode(excerpts, tokenizer), strict=True):
                windows += _cut(index, ids, pieces, prefix, length, least=2)
            if len(windows) >= enough:
                return windows
        if all(len(document.content) <= longest for document in documents):
            return windows
        longest *= 4  # a few long documents must make up for many short ones


def _cut(
    document: int, ids: list[int], pieces: list[str], prefix: list[int], length: int, least: int
) -> Iterator[_Window]:
    """Yield a document's windows of `length` ids. The last is dropped if it has fewer than `least`."""
    if prefix and ids[:1] == prefix:  # a chat template writes its own
        ids, pieces = ids[1:], pieces[1:]
    for start in range(0, len(ids) - least + 1, length):
        stop = start + length
        yield _Window(document, ids[start:stop], pieces[start:stop], is_tail=start > 0 and stop > len(ids))


def _excerpt(content: Content, longest: int, rng: np.random.Generator) -> Content:
    """Tokenizing whole books would take far more time and memory than the sample needs."""
    start = int(rng.integers(len(content) - longest)) if len(content) > longest else 0
    return content[start : start + longest]


def _encode(contents: list[Content], tokenizer: Any) -> Iterator[tuple[list[int], list[str]]]:
    """Yield the ids of each content, and the piece of text that each id stands for."""
    texts = [content if isinstance(content, str) else "" for content in contents]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
    spelled = cache(partial(spell, tokenizer))
    for index, content in enumerate(contents):
        ids = encoded["input_ids"][index] if isinstance(content, str) else list(content)
        if isinstance(content, str) and tokenizer.is_fast:
            ends = [end for _, end in encoded["offset_mapping"][index]]
            yield ids, [content[start:end] for start, end in pairwise([0, *ends])]
        else:
            yield ids, [spelled(token) for token in ids]


def spell(tokenizer: Any, token: int) -> str:
    """Return a token's text as it reads in the middle of a sequence. Some tokenizers drop a lone token's space."""
    if token >= len(tokenizer):
        raise InputError(f"the probe has the token id {token}, but the tokenizer has only {len(tokenizer)} tokens")
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return decode([token, token]).removeprefix(decode([token]))


def token_table(
    documents: Integer[np.ndarray, " sequence"],
    folds: Integer[np.ndarray, " sequence"],
    usable: Bool[np.ndarray, "sequence position"],
) -> pd.DataFrame:
    """Return the table's first four columns. A position that is not usable has the fold EXCLUDED."""
    sequence, position = rearrange(np.indices(usable.shape), "index sequence position -> index (sequence position)")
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


def by_sequence(table: pd.DataFrame, column: str) -> Integer[Tensor, "sequence position"]:
    values = torch.tensor(table[column].to_numpy())
    return rearrange(values, "(sequence position) -> sequence position", position=context_length(table))
