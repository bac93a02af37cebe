"""Recognising weights that were saved without a config, so as to say how to convert them. Nothing is unpickled."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from crosscoders import InputError

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_PICKLED_SUFFIXES = _SUFFIXES[:3]
_TRAINING_STATE = re.compile(r"optim|scheduler|scaler|rng_state|training_args")
_HEAD_BYTES = 2**20
"""Both torch and safetensors write the names of the tensors first, as plain text that fits in this many bytes."""
_FILES_READ = 4
"""A series is saved in one way throughout, so a few files tell."""
_THEN_SAVE = "and call `save_pretrained` into a folder named checkpoint-STEP"
NANOGPT = (
    "a nanoGPT checkpoint. To convert it, build a transformers `GPT2LMHeadModel` of the same size, with "
    '`activation_function="gelu"`. Load the weights into that, with `_orig_mod.` taken off the names, the weights of '
    f"`c_attn`, `c_proj` and `c_fc` transposed, and zeros for any biases that it lacks, {_THEN_SAVE}"
)
TRANSFORMER_LENS = (
    "a TransformerLens state dict. To convert it, copy its weights into the transformers model of the same "
    "architecture (for `GPT2LMHeadModel`, `W_Q`, `W_K` and `W_V` side by side make `c_attn`, `W_O` with its heads "
    f"flattened `attn.c_proj`, `W_in` `c_fc`, and `W_out` `mlp.c_proj`), {_THEN_SAVE}. Or run it yourself, and give "
    "its components' outputs as `activations`"
)
_UNKNOWN = (
    "a torch file, such as nanoGPT or TransformerLens saves. To convert it, load its weights into the transformers "
    f"model of the same architecture, {_THEN_SAVE}. Or run it yourself, and give its components' outputs as "
    "`activations`"
)
_SIGNS = {b"model_args": NANOGPT, b"attn.W_Q": TRANSFORMER_LENS, b"embed.W_E": TRANSFORMER_LENS}


def refuse_state_dicts(owner: object, names: Iterable[str], folder: Path | None) -> None:
    """If one of these files is a bare state dict, say how to convert it. They lie in `folder`, if they are local."""
    candidates = sorted(name for name in names if name.endswith(_SUFFIXES) and not _TRAINING_STATE.search(name))
    found = [(name, kind) for name in candidates[:_FILES_READ] if folder and (kind := _kind(folder / name))]
    found += [(name, _UNKNOWN) for name in candidates if name.endswith(_PICKLED_SUFFIXES)]
    if found:
        name, kind = found[0]
        raise InputError(f"{owner} has no config.json with weights that transformers reads: {name} is {kind}")


def _kind(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        return next((kind for sign, kind in _SIGNS.items() if sign in head), None)
    return None
