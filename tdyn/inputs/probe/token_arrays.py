"""A probe that is already token ids."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from crosscoders import InputError
from crosscoders.tensors import spread_evenly

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".safetensors")
_STREAM_BLOCK, _UNMARKED_DOCUMENT = 2**16, 2048


def read_token_rows(path: Path, tokenizer: Any, most: int) -> Iterator[tuple[int, ...]]:
    """A matrix has a document in each row, and a stream one after each end-of-text. About `most` ids, spread evenly."""
    ids, mask = _load(path)
    if ids.ndim == 2:
        for row in spread_evenly(len(ids), max(most // ids.shape[1], 1)):
            yield without_padding(ids[row], None if mask is None else mask[row], tokenizer)
        return
    blocks = -(-len(ids) // _STREAM_BLOCK)
    size = len(ids) if len(ids) <= most else _STREAM_BLOCK
    for block in [0] if len(ids) <= most else spread_evenly(blocks, most // _STREAM_BLOCK):
        stream = np.asarray(ids[block * size : (block + 1) * size])
        ends = np.flatnonzero(stream == tokenizer.eos_token_id) + 1
        for document in np.split(stream, ends if len(ends) else range(_UNMARKED_DOCUMENT, size, _UNMARKED_DOCUMENT)):
            yield without_padding(document, None, tokenizer)


def _load(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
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


def without_padding(ids: np.ndarray, mask: Any, tokenizer: Any) -> tuple[int, ...]:
    """Nor the BOS and EOS at its ends: every sequence later gets the BOS that the tokenizer would give it."""
    if mask is not None and len(mask) != len(ids):
        raise InputError(f"an attention_mask has {len(mask)} entries, and its ids {len(ids)}")
    ids = ids[ids >= 0 if mask is None else np.asarray(mask, bool) & (ids >= 0)]
    marks = {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id} - {None}
    inside = np.flatnonzero(~np.isin(ids, list(marks)))
    return tuple(ids[inside[0] : inside[-1] + 1].tolist()) if len(inside) else ()
