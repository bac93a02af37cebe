"""The probe: documents cut into sequences, as a table with a row for every position.

Its columns are sequence, position, document, fold, token_id (PADDING after a short text), token, and domain.
"""

import math
from functools import partial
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
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.domains import note_lost_domains
from tdyn.inputs.probe.encoding import PADDING, encode, is_usable, leading_ids
from tdyn.inputs.probe.mismatch import check_unknown
from tdyn.inputs.probe.windows import CHARACTERS_PER_TOKEN, TOKENIZE_BATCH, Window, cut, cut_enough, draw_fairly
from tdyn.progress import logger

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
_LEAST_SHARED_OPENING = 8
"""Documents often share a shorter opening by chance."""
_LEAST_SHARERS, _LEAST_SHARE = 16, 0.01
"""An opening is boilerplate if it starts this many documents and this share of them. Fewer would matter little."""


def choose_context(documents: list[Document], tokenizer: Any, limit: int | None) -> int:
    """Return the default context: 128, or the model's `limit` if that is less.

    Padding costs as much as text, so where 95% of the documents fit in half of that, their length is taken instead.
    """
    usual = min(_USUAL_CONTEXT, limit or _USUAL_CONTEXT)
    sampled = spread_evenly(len(documents), TOKENIZE_BATCH)
    openings = [documents[index].content[: CHARACTERS_PER_TOKEN * usual] for index in sampled]
    leading = leading_ids(tokenizer)
    lengths = [len(leading) + len(ids) for ids, _ in encode(openings, tokenizer, leading)]
    needed = int(np.quantile(lengths, _LENGTH_QUANTILE))
    return usual if 2 * needed > usual else max(needed, _LEAST_CONTEXT)


def tokenize_probe(
    documents: list[Document], tokenizer: Any, tokens: int | None, context: int, seed: int
) -> pd.DataFrame:
    """Return the table of a random sample of the documents' windows, each a sequence of `context` positions.

    `tokens` is the number of positions wanted, padding included. With None it is 262,144, or all there are if that is
    fewer, or more if the sequences are poorly filled. A document lies wholly in one fold, and the sequences are in
    order of fold, so that sums by fold are local. Positions that must not reach the dictionary have the fold EXCLUDED.
    """
    chosen = _sample_windows(documents, tokenizer, tokens, context, np.random.default_rng(seed))
    folds = assign_folds(torch.tensor([window.document for window in chosen]), seed).numpy()
    order = np.argsort(folds, kind="stable")
    table = _tabulate([chosen[index] for index in order], folds[order], documents, tokenizer, context)
    check_unknown(table[table["fold"] != EXCLUDED], tokenizer, "the probe")
    note_lost_domains({each.domain for each in documents}, {documents[window.document].domain for window in chosen})
    shared = _shared_openings(by_sequence(table, "token_id").numpy(), table["document"].to_numpy()[::context])
    return table.assign(fold=table["fold"].mask(shared.ravel(), EXCLUDED))


def _sample_windows(
    documents: list[Document], tokenizer: Any, tokens: int | None, context: int, rng: np.random.Generator
) -> list[Window]:
    length = _window_length(tokenizer, context)
    wanted = math.ceil((tokens or _USUAL_TOKENS) / context)
    windows = cut_enough(documents, tokenizer, length, _WINDOWS_CUT_PER_KEPT * wanted, rng)
    # A long document's short last window is mostly padding, so those are taken last.
    shuffled = sorted((windows[index] for index in rng.permutation(len(windows))), key=lambda window: window.is_tail)
    draw = partial(_first_windows, wanted=wanted, leading=context - length, make_up=tokens is None)
    chosen = draw_fairly(shuffled, draw)
    if len(chosen) < min(wanted, len(windows)):
        logger.warning(
            "The probe has only %s positions: its longest documents are cut down so that none takes it over, and the "
            "others are too few to fill it. Add documents, or split the long ones",
            f"{len(chosen) * context:,}",
        )
    elif tokens is not None and len(windows) < wanted:
        raise InputError(
            f"probe.tokens is {tokens:,}, but the probe fills only {len(windows) * context:,} "
            f"({len(windows):,} sequences of {context}): lower it, or leave it out to use all"
        )
    return chosen


def _first_windows(windows: list[Window], wanted: int, leading: int, make_up: bool) -> list[Window]:
    """Take the first `wanted`. With `make_up`, take more if they and their `leading` ids leave much padding."""
    filled = np.cumsum([leading + len(window.ids) for window in windows])
    if make_up and len(windows) > wanted and filled[wanted - 1] < _WELL_FILLED * _USUAL_TOKENS:
        wanted = min(int(np.searchsorted(filled, _USUAL_TOKENS)) + 1, _MOST_POSITIONS_PER_TOKEN * wanted)
    return windows[:wanted]


def _window_length(tokenizer: Any, context: int) -> int:
    leading = len(leading_ids(tokenizer))
    if leading >= context:
        raise InputError(f"the tokenizer starts each text with {leading} tokens: raise `probe.context` from {context}")
    return context - leading


def tokenize_whole(documents: list[Document], tokenizer: Any, context: int) -> pd.DataFrame:
    """Return the table of all of each document, in order and held out."""
    leading = leading_ids(tokenizer)
    length = _window_length(tokenizer, context)
    windows: list[Window] = []
    for index, encoded in enumerate(encode([document.content for document in documents], tokenizer, leading)):
        windows += cut(index, encoded, length, least=1)
    if not windows:
        raise InputError("there is no text to encode")
    longest = len(leading) + max(len(window.ids) for window in windows)
    table = _tabulate(windows, np.full(len(windows), HELD_OUT), documents, tokenizer, longest)
    if (table["fold"] == EXCLUDED).all():
        raise InputError("there is no text to encode but first tokens and special ones, which have no code")
    check_unknown(table[table["fold"] != EXCLUDED], tokenizer, "the text", refuse=False)
    return table


def draw_sequences(
    documents: list[Document], tokenizer: Any, context: int, count: int, rng: np.random.Generator
) -> Integer[Tensor, "sequence position"]:
    """Return the ids of up to `count` of the documents' windows, in random order."""
    leading = leading_ids(tokenizer)
    windows = cut_enough(documents, tokenizer, _window_length(tokenizer, context), count, rng)
    ids = np.full((min(len(windows), count), context), PADDING)
    for row, index in zip(ids, rng.permutation(len(windows)), strict=False):
        row[: len(leading) + len(windows[index].ids)] = leading + windows[index].ids
    return torch.from_numpy(ids)


def _tabulate(
    windows: list[Window],
    folds: Integer[np.ndarray, " sequence"],
    documents: list[Document],
    tokenizer: Any,
    context: int,
) -> pd.DataFrame:
    leading = leading_ids(tokenizer)
    ids = np.full((len(windows), context), PADDING)
    pieces = np.full(ids.shape, "", dtype=object)
    for row, window in enumerate(windows):
        end = len(leading) + len(window.ids)
        ids[row, :end] = leading + window.ids
        pieces[row, len(leading) : end] = window.pieces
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
