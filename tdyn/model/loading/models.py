"""Loading a model as it was saved."""

from pathlib import Path
from typing import Any

import torch

from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.series.hub import Downloads
from tdyn.model.loading.adapters import merge_adapter
from tdyn.model.loading.configs import load_model_config
from tdyn.model.loading.faults import reading, refuse_tensors
from tdyn.model.loading.tensor_names import conversion_advice, is_harmless, is_wrapped, read_tensors, unwrapped


def local_folder(checkpoint: Checkpoint, downloads: Downloads) -> Path:
    """Give the folder with the checkpoint's files, after downloading them if they are on the hub."""
    if not checkpoint.on_hub:
        return Path(checkpoint.location)
    return downloads.fetch(checkpoint.snapshot, checkpoint.needed_files)


def load_outline(checkpoint: Checkpoint) -> Any:
    """Build the model on the meta device, which needs its config and none of its weights."""
    from transformers import AutoModelForCausalLM

    config = load_model_config(checkpoint)
    with reading(checkpoint), torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=checkpoint.trusted)
        _refuse_stand_in(outline)
    return outline


def _refuse_stand_in(model: Any) -> None:
    """Where a checkpoint's own code may not run, transformers takes the class of its `model_type` in silence."""
    own = (getattr(model.config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    # Architectures that have since joined transformers still name their old code, under the same class name.
    if own and own.rpartition(".")[2].lower() != type(model).__name__.lower():
        raise ValueError(
            f"it was saved by code of its own, {own}, and would be run as a {type(model).__name__}. If you trust that "
            "code, set `trust_remote_code: true`. If the two compute the same, take `auto_map` out of config.json"
        )


def load_model(checkpoint: Checkpoint, downloads: Downloads) -> Any:
    """Load the model in fp32 on the CPU, with any adapter merged.

    Weights that are missing, unused, misshapen or NaN are refused.
    """
    with reading(checkpoint):
        if checkpoint.base:
            base = load_model(checkpoint.base, downloads)
            model = merge_adapter(base, local_folder(checkpoint, downloads))
        else:
            model = _whole_model(checkpoint, local_folder(checkpoint, downloads))
        broken = [name for name, weights in model.named_parameters() if not weights.sum().isfinite()]
        refuse_tensors("NaN or infinite", broken)
        if getattr(model.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the fused kernel leaves out the cap in silence
        return model.eval().requires_grad_(False)


def _whole_model(checkpoint: Checkpoint, folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    files = [folder / name for name in checkpoint.weight_files]
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if is_wrapped(read_tensors(files, "meta")):
        outline = load_outline(checkpoint)
        tensors = unwrapped(read_tensors(files))
        model, report = type(outline).from_pretrained(None, config=outline.config, state_dict=tensors, **options)
    else:
        model, report = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=checkpoint.trusted, **options)
    _refuse_misfits(model, report, files)
    return model


def _refuse_misfits(model: Any, report: dict[str, Any], files: list[Path]) -> None:
    """`report` is what transformers says of the tensors that did not fit the model."""
    kind = type(model).__name__
    unused = _without_tied_copies([name for name in report["unexpected_keys"] if not is_harmless(name)], model, files)
    misshapen = {name: (list(saved), list(wanted)) for name, saved, wanted in report["mismatched_keys"]}
    transposed = [name for name, (saved, wanted) in misshapen.items() if saved == wanted[::-1]]
    if advice := conversion_advice(transposed + (unused if report["missing_keys"] else [])):
        raise ValueError(f"its tensors are not those of a {kind}. {advice}")
    refuse_tensors("missing", report["missing_keys"], f"In their place it has such as {min(unused)}" if unused else "")
    refuse_tensors("of another shape, so config.json differs in shape or vocabulary from the weights", misshapen)
    refuse_tensors(
        f"not used by a {kind}",
        unused,
        "Without them it is not the model that was saved. Correct config.json, or give the model's own code with "
        "`auto_map` and `trust_remote_code: true`. If they play no part in the logits, save the weights without them",
    )


def _without_tied_copies(names: list[str], model: Any, files: list[Path]) -> list[str]:
    """Leave out the tensors that are the embeddings or the LM head again, under another name."""
    saved = unwrapped(read_tensors(files)) if names else {}
    originals = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return [name for name in names if name not in saved or not any(map(saved[name].float().equal, originals))]
