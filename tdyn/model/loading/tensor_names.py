"""The names of saved tensors: those that wrappers have changed, those that may go unused, and other programs'."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from jaxtyping import Shaped
from torch import Tensor

from tdyn.inputs.series.state_dicts import NANOGPT, TRANSFORMER_LENS

Tensors = dict[str, Shaped[Tensor, "..."]]

_ANYWHERE = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")
"""torch.compile, activation checkpointing, FSDP and Fabric can wrap any module."""
_OUTERMOST = re.compile(r"^(module\.)+")
"""DDP and DeepSpeed wrap the whole model. Further in, `module` could be a true name."""
_OLD_BUFFER = re.compile(
    r"(attn|attention)\.((masked_)?bias|embed_positions)$"
    r"|(inv_freq|position_ids|causal_mask|cos_cached|sin_cached|_extra_state|_float_tensor)$"
)
"""Earlier versions of the libraries saved these constants, which are now made from the config."""
_OTHER_PART = re.compile(
    r"^((?!lm_head\.)\w+_heads?|score|classifier|qa_outputs)\."
    r"|^(model\.)?(mtp\w*|visual|(vision|audio)_(tower|model)|multi_modal_projector)\."
)
"""Other heads only read the stream, and the encoders of images and sound are not run on text."""

_ADVICE = {
    r"attn\.(W_Q|W_O)$": f"It is {TRANSFORMER_LENS}",
    r"h\.\d+\.attn\.c_attn\.weight$": f"It is {NANOGPT}",
    r"\.(lora_A|base_layer)\.": "It holds an adapter's layers. To convert it, call `merge_and_unload` before saving",
}


def plain_name(name: str) -> str:
    """Give the name that the tensor would have had without wrappers such as `_orig_mod.` and `module.`."""
    return _OUTERMOST.sub("", _ANYWHERE.sub("", name))


def is_wrapped(names: Iterable[str]) -> bool:
    return any(plain_name(name) != name for name in names)


def unwrapped(tensors: Mapping[str, Shaped[Tensor, "..."]]) -> Tensors:
    """Give each tensor its plain name. If another has that name already, it keeps its own and is found unused."""
    return {name if plain_name(name) in tensors else plain_name(name): tensor for name, tensor in tensors.items()}


def read_tensors(files: Iterable[Path], device: str = "cpu") -> Tensors:
    """Read files of weights. On the device `meta`, only names and shapes are read."""
    from transformers.modeling_utils import load_state_dict

    entries = {name: entry for file in files for name, entry in load_state_dict(str(file), device).items()}
    if nested := [name for name, entry in entries.items() if isinstance(entry, Mapping) and "_extra_state" not in name]:
        advice = f"It is {NANOGPT}" if "model_args" in nested else "To convert it, load the model and `save_pretrained`"
        raise ValueError(f"it holds a training state, with {', '.join(nested)}, and not the weights alone. {advice}")
    return {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}


def is_harmless(name: str) -> bool:
    """Say whether a language model computes the same without the tensor of this name."""
    return bool(_OLD_BUFFER.search(name) or _OTHER_PART.search(name))


def conversion_advice(misfits: Collection[str]) -> str | None:
    """Say how to convert the weights, if the names of the tensors that did not fit are those of another program."""
    return next((advice for sign, advice in _ADVICE.items() if any(re.search(sign, name) for name in misfits)), None)
