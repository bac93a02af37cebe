"""The probe: documents cut into sequences, as a table with a row for every position.

Columns: sequence, position, document, fold, token_id (PADDING after a short text), token, and domain.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from crosscoders import InputError
from crosscoders.folds import EXCLUDED, assign_folds

PADDING = -1
_USUAL_TOKENS = 262_144
_POOL = 8
_TOKENIZE_BATCH = 256
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_PLAIN_TEXT = (".txt", ".md", ".text")


@dataclass(frozen=True)
class Document:
    text: str
    domain: str | None = None


@dataclass(frozen=True)
class _Window:
    document: int
    ids: list[int]
    bounds: list[int]
    """Where its tokens start in the text, and then where the last one ends."""
    is_tail: bool


def read_documents(path: Path) -> list[Document]:
    """Blank and repeated documents are dropped: a repeat would be both fitted on and held out."""
    if path.suffix.lower() not in _JSON_LINES + _PLAIN_TEXT:
        raise InputError(f"the probe {path} must be JSON Lines (.jsonl) or plain text (.txt)")
    if path.suffix.lower() in _PLAIN_TEXT:
        documents = [Document(text.strip()) for text in re.split(r"\n\s*\n", _read_text(path, "the probe"))]
    else:
        documents = [_document(fields, place) for place, fields in read_records(path, "the probe")]
    domains = sorted({document.domain for document in documents if document.domain}, key=str.lower)
    for first, second in pairwise(domains):
        if first.lower() == second.lower():
            raise InputError(f"{path} has both the domains {first!r} and {second!r}: spell them alike")
    return list({document.text: document for document in documents if document.text.strip()}.values())


def _read_text(path: Path, role: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {role} {path} as UTF-8 text: {error}") from error


def read_records(path: Path, role: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the fields of each line of a JSON Lines file."""
    for number, line in enumerate(_read_text(path, role).split("\n"), start=1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{place} is not one whole JSON object: {error.msg}") from error
            yield place, {key.strip().lower(): v for key, v in record.items()} if isinstance(record, dict) else {}


def _document(fields: dict[str, Any], place: str) -> Document:
    if not isinstance(fields.get("text"), str):
        raise InputError(f'{place} must be an object with a "text" string')
    domain = fields.get("domain")
    return Document(fields["text"], None if domain is None else str(domain).strip() or None)


def tokenize_probe(
    documents: list[Document], tokenizer: Any, tokens: int | None, context: int, seed: int
) -> pd.DataFrame:
    """A random sample of the documents' windows, in order of fold so that sums by fold are local."""
    rng = np.random.default_rng(seed)
    wanted = -(-(tokens or _USUAL_TOKENS) // context)
    sample = min((document.text for document in documents), key=len, default="")
    adds_bos = tokenizer(sample, verbose=False)["input_ids"][:1] == [tokenizer.bos_token_id]
    prefix = [tokenizer.bos_token_id] if adds_bos else []
    windows = _windows(documents, tokenizer, context - len(prefix), _POOL * wanted, rng)
    if tokens is not None and len(windows) < wanted:
        raise InputError(
            f"probe.tokens is {tokens:,}, but the probe fills only {len(windows) * context:,} "
            f"({len(windows):,} sequences of {context}): lower it, or leave it out to use all"
        )
    # A long document's short last window is mostly padding, so those are taken last.
    chosen = sorted((windows[i] for i in rng.permutation(len(windows))), key=lambda w: w.is_tail)[:wanted]
    owners = torch.tensor([window.document for window in chosen])
    folds = assign_folds(owners, seed).numpy()

    ids = np.full((len(chosen), context), PADDING)
    pieces = np.full(ids.shape, "", dtype=object)
    order = np.argsort(folds, kind="stable")
    for row, window in enumerate(chosen[index] for index in order):
        text, end = documents[window.document].text, len(prefix) + len(window.ids)
        ids[row, :end] = prefix + window.ids
        pieces[row, len(prefix) : end] = [text[a:b] for a, b in zip(window.bounds, window.bounds[1:], strict=False)]
    table = token_table(owners.numpy()[order], folds[order], is_usable(ids, tokenizer))
    table["token_id"], table["token"] = ids.ravel(), pd.Categorical(pieces.ravel())
    domains = [documents[chosen[index].document].domain for index in order]
    if any(domains):
        table["domain"] = pd.Categorical(domains).repeat(context)
    return table


def is_usable(ids: np.ndarray, tokenizer: Any) -> np.ndarray:
    """False at position 0, and on padding and special tokens."""
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    special |= {tokenizer.bos_token_id, tokenizer.eos_token_id, PADDING}
    usable = ~np.isin(ids, list(special - {None}))
    usable[:, 0] = False
    return usable


def _windows(
    documents: list[Document], tokenizer: Any, length: int, enough: int, rng: np.random.Generator
) -> list[_Window]:
    windows: list[_Window] = []
    order = rng.permutation(len(documents)).tolist()
    for first in range(0, len(order), _TOKENIZE_BATCH):
        batch = order[first : first + _TOKENIZE_BATCH]
        texts = [documents[index].text for index in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for index, ids, offsets in zip(batch, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            bounds = [0, *(end for _, end in offsets)]
            for start in range(0, len(ids) - 1, length):
                end = start + length
                windows.append(_Window(index, ids[start:end], bounds[start : end + 1], 0 < start > len(ids) - length))
        if len(windows) >= enough:
            break
    return windows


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
