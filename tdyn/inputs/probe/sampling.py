"""Keeping no more documents than a probe needs. `room` counts characters of text, or token ids."""

import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from crosscoders.tensors import spread_evenly
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.encoding import Content
from tdyn.progress import logger

_LEAST_DOCUMENTS_IN_ROOM = 256
"""No document counts for more than one part in this many of the room, so that a few books cannot fill it."""
_LEAST_DOCUMENTS_STREAMED = 32
"""The same holds for the start of a stream, with fewer parts because all of each document must be downloaded."""
_ROOMS_STREAMED = 8
"""A stream that may be sorted is read for this many times the room, which by default is some 270 MB."""
_MOST_SHARDS = 64
"""Each shard that is opened costs a few requests to the hub."""


def sample_stream(rows: Any, read: Callable[[Any], Iterator[Document]], room: int, name: str) -> Iterator[Document]:
    """Yield the start of a streamed data set or, if that may lack domains, documents from all over it.

    `read` makes documents of `rows`, or of a shard of them. What cannot be known to be a fair sample is told.
    """
    stream = read(rows)
    start = list(_take_leading(stream, room))
    following = next(stream, None)
    domains = {document.domain for document in start}
    if following is None or _is_shuffled(start):
        yield from start
        return
    if domains == {None}:
        yield from start
    else:
        whole = yield from _read_widely(rows, read, _ROOMS_STREAMED * room, start)
        if whole:
            return
    logger.warning(
        "Only part of %s is read, so if it is sorted, the probe may be biased or lack whole domains. "
        "To sample all of it, save it with `save_to_disk` and give the folder as `probe.path`",
        name,
    )


def _read_widely(
    rows: Any, read: Callable[[Any], Iterator[Document]], room: int, start: list[Document]
) -> Generator[Document, None, bool]:
    """Yield the start of many shards, and return whether that was all of the data set.

    If they show no domain but the only one of `start`, nothing is sorted, and `start` stands for them.
    """
    shards = spread_evenly(rows.num_shards, _MOST_SHARDS)
    whole = len(shards) == rows.num_shards
    found: list[Document] = []
    for shard in shards:
        stream = read(rows.shard(rows.num_shards, shard))
        found += _take_leading(stream, room // len(shards))
        whole &= next(stream, None) is None
    yield from start if len({document.domain for document in start + found}) == 1 else found
    return whole


def _take_leading(documents: Iterable[Document], room: int) -> Iterator[Document]:
    """Yield documents until the room is full, since a stream may have no practical end."""
    most_counted = room // _LEAST_DOCUMENTS_STREAMED
    for document in documents:
        yield document
        room -= min(len(document.content), most_counted) + 1
        if room < 0:
            return


def _is_shuffled(documents: list[Document]) -> bool:
    """Say whether the domain changes at least half as often as it would in a random order."""
    domains = [document.domain for document in documents]
    expected = len(domains) - sum(count**2 for count in Counter(domains).values()) / len(domains)
    changes = sum(first != second for first, second in pairwise(domains))
    return changes > max(expected / 2, 2 * len(set(domains)))


def sample_by_hash(documents: Iterable[Document], room: int) -> list[Document]:
    """Return the distinct documents that are not blank or, if they are too many, those with the lowest hashes.

    The ceiling on the hashes is halved whenever the kept documents fill the room twice over. That gives a fair sample
    in one pass, however the file is sorted.
    """
    kept: dict[Content, tuple[int, Document]] = {}
    most_counted = room // _LEAST_DOCUMENTS_IN_ROOM
    size = 0
    ceiling = 2**32
    for document in documents:
        content = document.content
        encoded = content.strip().encode(errors="replace") if isinstance(content, str) else np.array(content).tobytes()
        if encoded and (checksum := zlib.crc32(encoded)) < ceiling:
            size += 0 if content in kept else min(len(content), most_counted)
            kept[content] = checksum, document
        if size > 2 * room:
            ceiling //= 2
            kept = {key: (checksum, survivor) for key, (checksum, survivor) in kept.items() if checksum < ceiling}
            size = sum(min(len(key), most_counted) for key in kept)
    return [document for _, document in kept.values()]
