"""Edits that depend on what the unedited model does, in a model that is called as transformers' own are.

Each call runs twice, first unedited. The unedited pass needs its own keys and values for the tokens so far. Between
calls they ride in the caller's cache as further layers, so that whatever reorders, crops or copies it does so to both.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy, deepcopy
from functools import wraps
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import DynamicCache

from crosscoders import InputError
from tdyn.model.hooks.replay import replaced

type Edited = Callable[
    [Int[Tensor, "sequence position"], Int[Tensor, "sequence position"], Callable[[], Any]],
    AbstractContextManager[None],
]
"""It is given the new tokens' ids and positions, and a function that runs them unedited. It gives the edits' hooks."""


@contextmanager
def in_two_passes(model: Any, edited: Edited) -> Iterator[None]:
    """In a `with` block, every call of the model is edited."""
    plain = model.forward
    parameters = list(inspect.signature(plain).parameters)

    @wraps(plain)
    def forward(*positional: Any, **named: Any) -> Any:
        named |= dict(zip(parameters, positional, strict=False))
        if (ids := named.get("input_ids")) is None:
            raise InputError("a steered model needs `input_ids`, by which it tells special tokens from others")
        cache, wanted = named.get("past_key_values"), named.get("use_cache")
        if cache is None and (model.config.use_cache if wanted is None else wanted):
            cache = named["past_key_values"] = DynamicCache(config=model.config)
        twin = _take_twin(cache)
        unedited = named | {"past_key_values": twin, "labels": None, "logits_to_keep": 1}
        try:
            with edited(ids, _positions(named), torch.no_grad()(lambda: plain(**unedited))):
                return plain(**named)
        finally:
            if cache is not None:
                cache.layers, cache.has_twin = [*cache.layers, *twin.layers], True

    with replaced(model, forward):
        yield


def _take_twin(cache: Any) -> Any:
    """A cache that has no twin yet is empty, or was filled with no edits."""
    if not getattr(cache, "has_twin", False):
        return deepcopy(cache)
    twin, own = copy(cache), len(cache.layers) // 2
    cache.layers, twin.layers = cache.layers[:own], cache.layers[own:]
    return twin


def _positions(named: dict[str, Any]) -> Int[Tensor, "sequence position"]:
    """Count from each sequence's first token that is not padding."""
    ids, mask, cache = named["input_ids"], named.get("attention_mask"), named.get("past_key_values")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return (mask.long().cumsum(1) * mask.long() - 1)[:, -ids.shape[1] :]
    if (given := named.get("position_ids")) is not None:
        return given.expand_as(ids)
    past = 0 if cache is None else cache.get_seq_length()
    return (past + torch.arange(ids.shape[1], device=ids.device)).expand_as(ids)
