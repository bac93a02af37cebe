"""A checkpoint may hold its weights in several forms, if they agree. Otherwise one is left from an earlier save."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders import InputError

_WEIGHTS = re.compile(r"(?P<adapter>adapter_)?(pytorch_)?model(\.safetensors)?(-\d+(-of-\d+)?)?\.(safetensors|bin)")
"""Variants such as `model.fp16.safetensors` are meant to differ, and do not match."""
_WRAPPERS = re.compile(r"^((module|base_model|model|transformer|gpt_neox)\.)+|_orig_mod\.|\.default(?=\.|$)")
"""These parts of a tensor's name depend on how the model was wrapped when it was saved."""
_SHORT_TYPES = (torch.float16, torch.bfloat16)


def holds_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def other_weights(used: Collection[str], names: Iterable[str]) -> list[str]:
    """Return the names of files, beside those `used`, that are named as weights of the same model or adapter."""
    is_adapter = any(name.startswith("adapter_model.") for name in used)
    matches = filter(None, map(_WEIGHTS.fullmatch, sorted(set(names) - set(used))))
    return [match.string for match in matches if bool(match["adapter"]) == is_adapter]


def find_difference(used: list[Path], others: list[Path]) -> str:
    """Describe a tensor in the other files that differs from its namesake in those used, or give "" if none does."""
    for other in others:
        tensors = _tensors(other)
        for path in used if tensors else []:
            for name, tensor in _tensors(path).items():
                if name in tensors and not _agree(tensor, tensors[name]):
                    return f"{path.name} and {other.name} differ in {name}"
    return ""


def refuse_stale(owner: object, difference: str | None) -> None:
    if difference:
        raise InputError(
            f"{owner} holds two sets of weights: {difference}. One is stale, left from an earlier save: remove that "
            "file or those shards, with any index of theirs, or leave the checkpoint out with `series.skip`"
        )


def _tensors(path: Path) -> dict[str, Float[Tensor, "..."]]:
    """Read tensors and nothing else. A file that cannot be read, such as a Git LFS pointer, gives none."""
    from transformers.modeling_utils import load_state_dict

    try:
        return {
            _WRAPPERS.sub("", name): tensor
            for name, tensor in load_state_dict(str(path), weights_only=True).items()
            # Buffers are made from the config, and versions of transformers write them differently.
            if tensor.is_floating_point() and not name.endswith(("masked_bias", "inv_freq", ".attn.bias"))
        }
    except Exception:  # a damaged file can make the libraries raise anything; loading names it, if it is used
        return {}


def _agree(first: Float[Tensor, "..."], second: Float[Tensor, "..."]) -> bool:
    """Tell whether the tensors are equal but for rounding to a shorter number type."""
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype and torch.equal(first, second):
        return True
    one, other = first.float().nan_to_num(), second.float().nan_to_num()
    if {first.dtype, second.dtype} == set(_SHORT_TYPES):  # each was rounded from values that neither holds
        return torch.allclose(one, other, rtol=torch.finfo(torch.bfloat16).eps, atol=torch.finfo(torch.float16).tiny)
    return any(
        torch.equal(exact.to(dtype).float(), rounded)
        for dtype in (torch.float32, *_SHORT_TYPES)
        for exact, rounded in ((one, other), (other, one))
    )
