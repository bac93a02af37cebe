"""Merging a PEFT adapter into the very base that it was trained on."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from tdyn.model.loading.faults import refuse_tensors
from tdyn.model.loading.tensor_names import Tensors, is_harmless, is_wrapped, unwrapped

_MERGE_TOLERANCE = 1e-3
"""A relative change in the logits up to this is put down to rounding when an adapter is merged."""
_REPEATABLE_STARTS = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora", "loftq"}
"""These values of `init_lora_weights` leave the base alone or, like the last three, change it by its weights alone."""
_PREFIX = "base_model.model."
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
"""Beside a module that was trained whole, peft may save its wrapper's copies of it."""
_TOKEN_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_B.weight": 0,
    "lora_embedding_A": 1,
}
"""In these tensors of the embeddings or the LM head, this axis runs over the vocabulary."""


def merge_adapter(base: Any, folder: Path) -> Any:
    """Give the base with the adapter in its weights. Faults raise ValueError."""
    from peft import PeftConfig, load_peft_weights

    config = PeftConfig.from_pretrained(str(folder))
    _refuse_lost_base(config)
    as_saved = load_peft_weights(str(folder), "cpu")
    saved = unwrapped(as_saved)
    resized = _resize(base, adapter_vocabulary(base, saved))
    adapted = _from_tensors(base, config, saved) if is_wrapped(as_saved) else _from_folder(base, folder)
    if not hasattr(adapted.base_model, "merge_and_unload"):
        raise ValueError(f"a {config.peft_type.value} adapter cannot be merged into weights")
    _refuse_misfits(adapted, saved)
    merged = _merged(adapted)
    if resized:
        refuse_tensors(
            "without values for the added tokens",
            [name for name, weights in merged.named_parameters() if weights.sum().isnan()],
            "Save the adapter with `save_embedding_layers=True`, or name the resized base with `base_model:`",
        )
    return merged


def _refuse_lost_base(config: Any) -> None:
    start = getattr(config, "init_lora_weights", True)
    if start and str(start).lower() not in _REPEATABLE_STARTS:
        raise ValueError(
            f"init_lora_weights={start!r} changed its base by random numbers or by data, so that base cannot be "
            "rebuilt. Save merged models, or plain adapters with `path_initial_model_for_weight_conversion`. If you "
            "kept the changed base, name it with `base_model:` and set init_lora_weights to true in adapter_config.json"
        )


def adapter_vocabulary(base: Any, saved: Tensors) -> int:
    """Count the tokens that the base had when the adapter was trained. Only the tensors' shapes are used."""
    tables = base.get_input_embeddings(), base.get_output_embeddings()
    names = [name for name, module in base.named_modules() if module in tables]
    axes = {f"{_PREFIX}{name}.{part}": axis for name in names for part, axis in _TOKEN_AXES.items()}
    return max((saved[name].shape[axis] for name, axis in axes.items() if name in saved), default=len(tables[0].weight))


@torch.no_grad()
def _resize(base: Any, vocabulary: int) -> bool:
    """Say whether the vocabulary had to change. New rows are NaN, so that any which the adapter does not fill show."""
    before = len(base.get_input_embeddings().weight)
    if vocabulary == before:
        return False
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    for table in base.get_input_embeddings(), base.get_output_embeddings():
        for weights in table.parameters():
            weights[before:] = torch.nan
    return True


def _from_folder(base: Any, folder: Path | str) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(base, folder, torch_device="cpu")


def _from_tensors(base: Any, config: Any, tensors: Tensors) -> Any:
    """peft loads only from a folder, so one is made."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        torch.save(tensors, Path(folder, "adapter_model.bin"))
        return _from_folder(base, folder)


def _refuse_misfits(adapted: Any, saved: Tensors) -> None:
    from peft import get_peft_model_state_dict

    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    refuse_tensors("missing", expected - saved.keys())
    others = saved.keys() - expected - adapted.state_dict().keys()
    unused = [name for name in others if not (is_harmless(name.removeprefix(_PREFIX)) or _SPARE_COPY.search(name))]
    # A tied head is saved with a copy of what was trained for the embeddings.
    unused = [
        name
        for name in unused
        if not any(saved[name].equal(saved[used]) for used in expected if "token_adapter" in used)
    ]
    refuse_tensors("not used by the adapter", unused, "Its adapter_config.json or its base is not the one it had")


@torch.no_grad()
def _merged(adapted: Any) -> Any:
    ids = torch.arange(4)[None]
    wanted = adapted.eval()(input_ids=ids).logits
    _untie(adapted)
    merged = adapted.merge_and_unload()
    if (merged(ids).logits - wanted).norm() > _MERGE_TOLERANCE * wanted.norm():
        raise ValueError("merging the adapter into the weights changes the model's output")
    return merged


def _untie(model: torch.nn.Module) -> None:
    """Give tied weights their own copies, or a change to the LM head would be merged into the embeddings too."""
    seen = set()
    for module in model.modules():
        for name, weights in list(module.named_parameters(recurse=False)):
            if weights.data_ptr() in seen:
                setattr(module, name, torch.nn.Parameter(weights.clone()))
            seen.add(weights.data_ptr())
