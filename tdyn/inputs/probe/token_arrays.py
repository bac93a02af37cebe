"""A probe that is already token ids."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Integer, Shaped
from safetensors.numpy import load_file

from crosscoders import InputError
from crosscoders.tensors import spread_evenly
from tdyn.inputs.probe.encoding import leading_ids

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".safetensors", ".bin")
_STREAM_BLOCK = 2**16
"""A long stream is sampled in blocks of this many ids. Shorter ones would spread better, and cut more documents."""
_UNMARKED_DOCUMENT = 2048
"""A stream with no end-of-text is cut this often, since the folds need separate documents."""
_RAW_TYPES = ("<i8", "<u4", "<u2")
"""A file with no header may hold these. Wide ids also read as narrow ones with zeros between, so they go first."""
_RAW_IDS_TRIED = 2**16
"""This many ids at the start of a file with no header show their type."""
_HOW_TO_SAVE = "Save the ids as integers with `np.save`, as one stream or as rows padded with -100"


def read_token_rows(path: Path, tokenizer: Any, most: int) -> Iterator[tuple[int, ...]]:
    """Yield documents with up to about `most` ids in all, spread evenly over the file.

    A matrix has a document in each row, and a stream has one after each end-of-text.
    """
    ids, mask = _load(path, tokenizer)
    if ids.ndim == 2:
        for row in spread_evenly(len(ids), max(most // ids.shape[1], 1)):
            yield without_padding(ids[row], None if mask is None else mask[row], tokenizer)
    elif len(ids) <= most:
        yield from _stream_documents(ids, tokenizer)
    else:
        for block in spread_evenly(math.ceil(len(ids) / _STREAM_BLOCK), most // _STREAM_BLOCK):
            start = block * _STREAM_BLOCK
            yield from _stream_documents(ids[start : start + _STREAM_BLOCK], tokenizer)


def _stream_documents(ids: Integer[np.ndarray, " token"], tokenizer: Any) -> Iterator[tuple[int, ...]]:
    ends = np.flatnonzero(ids == tokenizer.eos_token_id) + 1
    for document in np.split(ids, ends if len(ends) else range(_UNMARKED_DOCUMENT, len(ids), _UNMARKED_DOCUMENT)):
        yield without_padding(document, None, tokenizer)


def _load(
    path: Path, tokenizer: Any
) -> tuple[Integer[np.ndarray, "*sequence position"], Shaped[np.ndarray, "..."] | None]:
    """Return the file's ids, and its attention mask if it has one."""
    try:
        loaded = _open(path, tokenizer)
        arrays = dict(loaded) if isinstance(loaded, Mapping) else {"input_ids": loaded}
        mask = arrays.pop("attention_mask", None)
        if len(arrays) != 1 and "input_ids" not in arrays:
            raise ValueError(f"it must hold one array, or one named input_ids, and it holds {list(arrays)}")
        ids = np.asarray(arrays.get("input_ids", next(iter(arrays.values()))))
    except Exception as error:  # a damaged file can make the libraries raise anything
        # The libraries advise unpickling, which would run any code in the file.
        objects = re.search("pickle|weights_only|Python objects", str(error).replace(str(path), ""))
        cause = "it holds something other than plain arrays" if objects else str(error).rstrip(".")
        raise InputError(f"cannot read the probe {path} as an array of token ids: {cause}. {_HOW_TO_SAVE}") from None
    if ids.ndim not in (1, 2) or ids.dtype.kind not in "iu" or not ids.size:
        raise InputError(f"{path} must hold integers, as [token] or [sequence, position], not {ids.dtype} {ids.shape}")
    return ids, None if mask is None else np.asarray(mask)


def _open(path: Path, tokenizer: Any) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".pt":
        return torch.load(path, map_location="cpu", weights_only=True)
    if suffix == ".safetensors":
        return load_file(path)
    with path.open("rb") as file:
        has_header = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    return _raw_ids(path, len(tokenizer)) if suffix in (".npy", ".bin") and not has_header else np.load(path, "r")


def _raw_ids(path: Path, vocabulary: int) -> Integer[np.ndarray, " token"]:
    """Open a bare memory map, as nanoGPT and OLMo write them, in the one type that gives the tokenizer's ids."""
    size = path.stat().st_size
    for dtype in map(np.dtype, _RAW_TYPES):
        if size and size % dtype.itemsize == 0 and vocabulary <= np.iinfo(dtype).max + 1:
            ids = np.memmap(path, dtype, mode="r")
            if _could_be_ids(ids[:_RAW_IDS_TRIED], vocabulary):
                return ids
    raise ValueError(
        f"it has no header, and as uint16, uint32 or int64 it does not give ids of this tokenizer's {vocabulary:,}. "
        "If it made them, `np.fromfile(PATH, dtype, offset=...)` reads them"
    )


def _could_be_ids(values: Integer[np.ndarray, " token"], vocabulary: int) -> bool:
    """Text has no zero bytes, and the upper halves of wider ids take few values where the lower ones take many."""
    lower, upper = (len(np.unique(values[start::2])) for start in (0, 1))
    in_range = values.min() >= 0 and values.max() < vocabulary
    return bool(in_range and b"\0" in values.tobytes() and upper**2 >= lower)


def without_padding(
    ids: Integer[np.ndarray, " position"], mask: Shaped[np.ndarray, "..."] | Sequence[Any] | None, tokenizer: Any
) -> tuple[int, ...]:
    """Drop masked and negative ids, padding and EOS at the two ends, and the leading ids that every sequence will get.

    An opening BOS that is none of these stays, as it would in text. `mask` is as the user's file has it.
    """
    if mask is not None and len(mask) != len(ids):
        raise InputError(f"an attention_mask has {len(mask)} entries, and its ids {len(ids)}")
    ids = ids[ids >= 0 if mask is None else np.asarray(mask, bool) & (ids >= 0)]
    fillers = list({tokenizer.pad_token_id, tokenizer.eos_token_id} - {None})
    may_end = ~np.isin(ids, fillers)
    may_open = may_end & ~np.isin(ids, leading_ids(tokenizer))
    inside = np.flatnonzero(may_end & (ids != tokenizer.bos_token_id))
    return tuple(ids[may_open.argmax() : inside[-1] + 1].tolist()) if len(inside) else ()
