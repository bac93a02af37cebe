"""Keeping no more documents than a probe needs. `room` counts characters of text, or token ids."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from tdyn.inputs.probe.conversion import Content, Document

_LEAST_DOCUMENTS_IN_ROOM = 256
"""No document counts for more than one part in this many of the room, so that a few books cannot fill it."""


def take_leading(documents: Iterable[Document], room: int) -> Iterator[Document]:
    """Yield documents until the room is full, since a stream may have no practical end."""
    for document in documents:
        yield document
        room -= len(document.content) + 1
        if room < 0:
            return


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
