"""Cutting documents into windows, and keeping any one document from taking over a sample of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from crosscoders.data import FOLDS
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.encoding import Content, Encoded, encode, leading_ids

TOKENIZE_BATCH = 256
"""Larger batches of documents suit the tokenizer, and overshoot further when few windows are needed."""
CHARACTERS_PER_TOKEN = 8
"""This is more than any usual text has."""
_LEAST_EXCERPT_WINDOWS = 64
"""An excerpt of a long document has room for this many windows or more, so that usual documents stay whole."""
_MOST_SHARE = 1 / FOLDS
"""A document lies in one fold, so with more of the tokens than this it would be more than a whole fold."""
_MOST_TIMES_EVEN = 2
"""Among few documents each must have a large share, so there the limit is this many times an even share."""
_AIMED_SHARE = 0.05
"""A document that is over the limit is cut down to this share, as far as the others can take its place."""
_KEPT_PER_ROUND = 0.9
"""Each round of cutting down keeps this share of the longest document's windows. Less would cut more than is needed."""


@dataclass(frozen=True)
class Window:
    """A window is the part of a document that fills one sequence, after the tokenizer's leading ids."""

    document: int
    ids: list[int]
    pieces: list[str]
    """Each id stands for one of these pieces of text."""
    is_tail: bool
    """This is true of the short last window of a longer document."""


def cut(document: int, encoded: Encoded, length: int, least: int) -> Iterator[Window]:
    """Yield a document's windows of `length` ids. The last is dropped if it has fewer than `least`."""
    ids, pieces = encoded
    for start in range(0, len(ids) - least + 1, length):
        stop = start + length
        yield Window(document, ids[start:stop], pieces[start:stop], is_tail=start > 0 and stop > len(ids))


def cut_enough(
    documents: list[Document], tokenizer: Any, length: int, enough: int, rng: np.random.Generator
) -> list[Window]:
    """Cut documents, in random order, into windows of `length` ids until there are `enough` or no more can be used."""
    order = rng.permutation(len(documents)).tolist()
    leading = leading_ids(tokenizer)
    sharers = min(max(len(documents), FOLDS + 1), TOKENIZE_BATCH)
    longest = CHARACTERS_PER_TOKEN * length * max(enough // sharers, _LEAST_EXCERPT_WINDOWS)
    while True:
        windows: list[Window] = []
        for first in range(0, len(order), TOKENIZE_BATCH):
            batch = order[first : first + TOKENIZE_BATCH]
            excerpts = [_excerpt(documents[index].content, longest, rng) for index in batch]
            for index, encoded in zip(batch, encode(excerpts, tokenizer, leading), strict=True):
                windows += cut(index, encoded, length, least=2)
            if len(windows) >= enough:
                return windows
        if not _can_use_more([index for index in order if len(documents[index].content) > longest], windows):
            return windows
        longest *= 4  # long documents must make up for many short ones


def _excerpt(content: Content, longest: int, rng: np.random.Generator) -> Content:
    """Tokenizing whole books would take far more time and memory than the sample needs."""
    start = int(rng.integers(len(content) - longest)) if len(content) > longest else 0
    return content[start : start + longest]


def _can_use_more(excerpted: list[int], windows: list[Window]) -> bool:
    """Longer excerpts are of no use if each is over the limit already, or if there are too few documents for a fit."""
    sizes = _document_sizes(windows)
    if not excerpted or len(sizes) <= FOLDS:
        return False
    least = min(sizes[document] for document in excerpted)
    return least <= _share_limit(len(sizes)) * sum(min(size, least) for size in sizes.values())


def draw_fairly(windows: list[Window], draw: Callable[[list[Window]], list[Window]]) -> list[Window]:
    """Return `draw(windows)`, or if one document takes that over, a draw from the first few windows of each document.

    The sample gets smaller only where the other documents cannot take the long ones' place.
    """
    sample = draw(windows)
    documents = pd.Series([window.document for window in windows])
    if not sample or _largest_share(sample) <= (limit := _share_limit(min(documents.nunique(), len(sample)))):
        return sample
    ranks = documents.groupby(documents).cumcount().to_numpy()
    most = max(Counter(window.document for window in sample).values())
    while most > 1 and (share := _largest_share(sample)) > _AIMED_SHARE:
        most = int(_KEPT_PER_ROUND * most)
        fairer = draw(list(compress(windows, ranks < most)))
        if share <= limit and len(fairer) < len(sample):
            break
        sample = fairer
    return sample


def _share_limit(documents: int) -> float:
    return max(_MOST_SHARE, _MOST_TIMES_EVEN / documents)


def _largest_share(windows: list[Window]) -> float:
    sizes = _document_sizes(windows)
    return max(sizes.values()) / sizes.total()


def _document_sizes(windows: list[Window]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for window in windows:
        sizes[window.document] += len(window.ids)
    return sizes
