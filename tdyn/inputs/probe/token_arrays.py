"""A probe that is already token ids."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Integer, Shaped
from safetensors.numpy import load_file

from crosscoders import InputError
from crosscoders.tensors import spread_evenly

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".safetensors")
_STREAM_BLOCK = 2**16
"""A long stream is sampled in blocks of this many ids. Shorter ones would spread better, and cut more documents."""
_UNMARKED_DOCUMENT = 2048
"""A stream with no end-of-text is cut this often, since the folds need separate documents."""


def read_token_rows(path: Path, tokenizer: Any, most: int) -> Iterator[tuple[int, ...]]:
    """Yield documents with up to about `most` ids in all, spread evenly over the file.

    A matrix has a document in each row, and a stream has one after each end-of-text.
    """
    ids, mask = _load(path)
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


def _load(path: Path) -> tuple[Integer[np.ndarray, "*sequence position"], Shaped[np.ndarray, "..."] | None]:
    """Return the file's ids, and its attention mask if it has one."""
    try:
        loaded: Any
        if path.suffix.lower() == ".pt":
            loaded = torch.load(path, map_location="cpu", weights_only=True)
        else:
            loaded = load_file(path) if path.suffix.lower() == ".safetensors" else np.load(path, mmap_mode="r")
        arrays = dict(loaded) if isinstance(loaded, Mapping) else {"input_ids": loaded}
        mask = arrays.pop("attention_mask", None)
        if len(arrays) != 1 and "input_ids" not in arrays:
            raise ValueError(f"it must hold one array, or one named input_ids, and it holds {list(arrays)}")
        ids = np.asarray(arrays.get("input_ids", next(iter(arrays.values()))))
    except Exception as error:  # a damaged file can make the libraries raise anything
        raise InputError(f"cannot read the probe {path} as an array of token ids: {error}") from error
    if ids.ndim not in (1, 2) or ids.dtype.kind not in "iu" or not ids.size:
        raise InputError(f"{path} must hold integers, as [token] or [sequence, position], not {ids.dtype} {ids.shape}")
    return ids, None if mask is None else np.asarray(mask)


def without_padding(
    ids: Integer[np.ndarray, " position"], mask: Shaped[np.ndarray, "..."] | Sequence[Any] | None, tokenizer: Any
) -> tuple[int, ...]:
    """Drop masked and negative ids, and any padding, BOS and EOS at the two ends.

    Every sequence later gets the BOS that the tokenizer would give it. `mask` is as the user's file has it.
    """
    if mask is not None and len(mask) != len(ids):
        raise InputError(f"an attention_mask has {len(mask)} entries, and its ids {len(ids)}")
    ids = ids[ids >= 0 if mask is None else np.asarray(mask, bool) & (ids >= 0)]
    special = {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id} - {None}
    inside = np.flatnonzero(~np.isin(ids, list(special)))
    return tuple(ids[inside[0] : inside[-1] + 1].tolist()) if len(inside) else ()
