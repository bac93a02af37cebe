"""Turning a checkpoint's files into a model or a tokenizer, with every fault named."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from crosscoders import InputError
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.series.hub import Downloads

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_MERGE_TOLERANCE = 1e-3
"""A relative change in the logits up to this is put down to rounding when an adapter is merged."""


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers: its bars would break up ours, and what it warns of in loading is an error here."""
    from transformers.utils import logging

    showing = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if showing:
            logging.enable_progress_bar()


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn any failure in a `with` block into an InputError that names `what`."""
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # a damaged file can make the libraries raise anything
        cause = str(error) or type(error).__name__
        if "trust_remote_code=True" in cause:
            cause = "it needs code of its own. If you trust that code, set `trust_remote_code: true`"
        elif "weights_only" in cause:
            cause = "its .bin file is damaged, or holds objects other than tensors, which could run code"
        raise InputError(f"cannot load {what}: {cause}") from error


def local_folder(checkpoint: Checkpoint, downloads: Downloads) -> Path:
    """Give the folder with the checkpoint's files, after downloading them if they are on the hub."""
    if not checkpoint.on_hub:
        return Path(checkpoint.location)
    return downloads.fetch(checkpoint.snapshot, checkpoint.needed_files)


def load_outline(checkpoint: Checkpoint) -> Any:
    """Build the model on the meta device, which needs its config and none of its weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    whole = checkpoint.base or checkpoint
    with reading(checkpoint):
        small = [whole.small_file(name) for name in whole.needed_files if name not in whole.weight_files]
        config = AutoConfig.from_pretrained(small[0].parent, trust_remote_code=whole.trusted)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=whole.trusted)


def load_model(checkpoint: Checkpoint, downloads: Downloads) -> Any:
    """Load the model in fp32 on the CPU, with any adapter merged. Missing, misshapen or NaN weights are refused."""
    from transformers import AutoModelForCausalLM

    with reading(checkpoint):
        if checkpoint.base:
            model = _merged(load_model(checkpoint.base, downloads), local_folder(checkpoint, downloads))
        else:
            model, report = AutoModelForCausalLM.from_pretrained(
                local_folder(checkpoint, downloads),
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=checkpoint.trusted,
            )
            _refuse("missing", list(report["missing_keys"]))
            _refuse("of another shape than config.json says", [name for name, *_ in report["mismatched_keys"]])
        _refuse("NaN or infinite", [name for name, weights in model.named_parameters() if not weights.sum().isfinite()])
        if getattr(model.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the fused kernel leaves out the cap in silence
        return model.eval().requires_grad_(False)


def _merged(base: Any, folder: Path) -> Any:
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    adapted = PeftModel.from_pretrained(base, folder, torch_device="cpu")
    if not hasattr(adapted.base_model, "merge_and_unload"):
        raise ValueError(f"a {adapted.active_peft_config.peft_type.value} adapter cannot be merged into weights")
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    _refuse("missing", list(expected.keys() - load_peft_weights(str(folder), "cpu").keys()))
    ids = torch.arange(4)[None]
    with torch.no_grad():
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


def _refuse(fault: str, names: list[str]) -> None:
    if names:
        raise ValueError(f"{len(names)} tensor(s) are {fault}, such as {min(names)}")


def has_tokenizer(place: Checkpoint) -> bool:
    """This must be asked first: given a folder without a tokenizer, transformers would invent one in silence."""
    return any(name in place.files for name in TOKENIZER_FILES)


def tokenizer_in(place: Checkpoint) -> Any:
    from transformers import AutoTokenizer

    revision = place.snapshot.commit if place.on_hub else None
    with reading(f"the tokenizer in {place.location}"):
        return AutoTokenizer.from_pretrained(place.location, revision=revision, trust_remote_code=place.trusted)


def load_tokenizer(first: Checkpoint, named: str | None) -> Any:
    """Load the named tokenizer or, by default, the one in or near the first checkpoint."""
    tried = []
    for place in [replace(first, location=named, revision=None)] if named else _usual_places(first):
        if has_tokenizer(place):
            return tokenizer_in(place)
        tried.append(place.location)
    raise InputError(f"there is no tokenizer in {' or '.join(dict.fromkeys(tried))}: name one with `tokenizer:`")


def _usual_places(first: Checkpoint) -> Iterator[Checkpoint]:
    yield first
    if first.on_hub:
        yield replace(first, revision=None)
        yield replace(first, location=first.location.removesuffix("-intermediate"), revision=None)  # as for BLOOM
    else:
        yield replace(first, location=str(Path(first.location).parent))
    if first.base:
        yield from _usual_places(first.base)
