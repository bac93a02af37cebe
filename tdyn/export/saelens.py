"""One checkpoint's component as a folder that SAELens loads."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from safetensors.torch import save_file
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders import InputError
from crosscoders.data import HELD_OUT, is_training
from crosscoders.tensors import cut_spans
from tdyn.causal.steering import component_named
from tdyn.export.distillation import JumpReLU, distil
from tdyn.files import new_folder, write_json
from tdyn.inputs.probe.encoding import leading_ids
from tdyn.model.activations import ModelActivations
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.hooks.architecture import HookOutput, Writer
from tdyn.run_folder.pieces.fit import StoredFit

_SAELENS_VERSION = "6.61.0"
"""The folder has this version's format. Without a version, SAELens drops the model's and the hook's names."""
_MOST_TRAINING, _MOST_HELD_OUT = 2**17, 2**15
"""The encoder learns from about this many tokens, and is scored on this many."""
_TOKENS_AT_ONCE = 4096


class _Site(NamedTuple):
    """Where TransformerLens has a component."""

    metadata: dict[str, Any]
    writer: Writer
    columns: slice | None = None
    """A head has these of the writer's inputs, which are its z. Any other component is the writer's output."""


def write_sae(
    source: ModelActivations, fit: StoredFit, index: int, name: str, out: Path, seed: int
) -> dict[str, float]:
    """Write the folder, and return the fidelity that it states."""
    component, step = component_named(name, source.layout), source.steps[index]
    if not fit.mask(step)[component].any():
        raise InputError(f"{name} holds no feature at step {step}")
    code, checkpoint = fit.code.token_latents, source.checkpoints[index]
    folds = code.latents.folds
    with new_folder(out) as folder, source.hooked(index) as hooked:
        site = _site(hooked, component)
        decoders = torch.from_numpy(fit.directions(step, name)).to(hooked.device)
        if site.columns:
            decoders = (decoders.double() @ torch.linalg.pinv(site.writer.weights[site.columns].double())).float()
        parts = (is_training(folds), _MOST_TRAINING), (folds == HELD_OUT, _MOST_HELD_OUT)
        training, held_out = (_sample(tokens.numpy(), source.context, most, seed) for tokens, most in parts)
        inputs, ordinary = _read(source, hooked, fit, step, component, training)
        sae = distil(inputs[ordinary], code.values[training][ordinary.cpu().numpy()], decoders, seed)
        fidelity = _fidelity(sae, *_read(source, hooked, fit, step, component, held_out), code.values[held_out])
        names = "W_enc", "b_enc", "threshold", "W_dec", "b_dec"
        tensors = {name: tensor.cpu().contiguous() for name, tensor in zip(names, sae, strict=True)}
        save_file(tensors, folder / "sae_weights.safetensors")
        metadata = site.metadata | {
            "sae_lens_version": _SAELENS_VERSION,
            "model_name": checkpoint.location,
            "model_class_name": "TransformerBridge",
            "model_from_pretrained_kwargs": {"revision": checkpoint.revision} if checkpoint.revision else {},
            "context_size": source.context,
            "prepend_bos": bool(leading_ids(source.tokenizer)),
            "tdyn": {"step": step, "component": name, "fidelity": fidelity},
        }
        config = {"architecture": "jumprelu", "d_in": decoders.shape[1], "d_sae": len(decoders), "dtype": "float32"}
        config |= {"device": "cpu", "apply_b_dec_to_input": False, "normalize_activations": "none"}
        write_json(folder / "cfg.json", config | {"reshape_activations": "none", "metadata": metadata})
    return fidelity


def _site(hooked: HookedCheckpoint, index: int) -> _Site:
    component = hooked.layout.components[index]
    layer, block = hooked.layers[component.layer], f"blocks.{component.layer}"
    if component.kind == "residual":
        return _Site({"hook_name": f"{block}.hook_resid_post"}, layer.whole)
    if component.name.endswith(".MLP"):
        return _Site({"hook_name": f"{block}.hook_mlp_out"}, layer.mlp)
    if component.kind == "mlp":
        raise InputError(f"SAELens has no hook for {component.name}, which is part of an MLP: fit with `mlp_groups: 1`")
    if layer.attention.normalised:
        raise InputError(f"SAELens has no hook for {component.name}, whose write is scaled by the norm after attention")
    head, width = int(component.name.partition(".H")[2]), len(layer.attention.weights) // layer.heads
    metadata = {"hook_name": f"{block}.attn.hook_z", "hook_head_index": head}
    return _Site(metadata, layer.attention, slice(head * width, (head + 1) * width))


def _sample(tokens: Bool[np.ndarray, " token"], context: int, most: int, seed: int) -> Bool[np.ndarray, " token"]:
    """Keep those of the tokens that lie in a random choice of their sequences."""
    sequences = np.unique(np.flatnonzero(tokens) // context)
    chosen = np.random.default_rng(seed).permutation(sequences)[: max(most // context, 1)]
    return tokens & np.isin(np.arange(len(tokens)) // context, chosen)


def _read(
    source: ModelActivations,
    hooked: HookedCheckpoint,
    fit: StoredFit,
    step: int,
    component: int,
    tokens: Bool[np.ndarray, " token"],
) -> tuple[Float[Tensor, "chosen width"], Bool[Tensor, " chosen"]]:
    """Give the activations at the component's hook, and say on which tokens its write is no outlier."""
    site, stats, columns = _site(hooked, component), fit.stats(step), hooked.layout.columns[component]
    by_sequence = torch.from_numpy(tokens).view(source.ids.shape)
    inputs, ordinary = [], []

    def keep(written: HookOutput) -> None:
        inputs.append((written.inputs[:, site.columns] if site.columns else written.output).clone())

    for rows in by_sequence.any(1).nonzero()[:, 0].split(hooked.batch_rows(source.ids)):
        with site.writer.watched(keep):
            writes = hooked.read(source.ids[rows])
        own = writes[:, columns].clone()
        ordinary.append(torch.isclose(stats.limit(writes, hooked.layout)[:, columns], own, atol=1e-5).all(1))
    chosen = by_sequence[by_sequence.any(1)].flatten().to(hooked.device)
    return torch.cat(inputs)[chosen], torch.cat(ordinary)[chosen]


def _fidelity(
    sae: JumpReLU, inputs: Float[Tensor, "token width"], ordinary: Bool[Tensor, " token"], codes: csr_array
) -> dict[str, float]:
    """`code_fvu` is that of the shared code with these decoders, and `code_correlation` is a median with it."""
    errors, shared_errors, sums, firings = [], [], inputs.new_zeros(5, len(sae.decoders), dtype=torch.float64), 0
    for span in cut_spans(len(inputs), _TOKENS_AT_ONCE):
        own, shared = sae.encode(inputs[span]), torch.from_numpy(codes[span].toarray()).to(inputs)
        errors.append(sae.decode(own) - inputs[span])
        shared_errors.append(sae.decode(shared) - inputs[span])
        sums += torch.stack([each.sum(0) for each in (own, shared, own * own, shared * shared, own * shared)])
        firings += int(own.count_nonzero())
    own, shared, own_square, shared_square, product = sums / len(inputs)
    spreads = ((own_square - own**2) * (shared_square - shared**2)).clamp_min(1e-30).sqrt()
    error, shared_error = torch.cat(errors), torch.cat(shared_errors)[ordinary]

    def fvu(error: Float[Tensor, "scored width"], of: Float[Tensor, "scored width"]) -> float:
        return float(error.square().sum() / (of - of.mean(0)).square().sum())

    return {
        "fvu": fvu(error, inputs),
        "fvu_without_outliers": fvu(error[ordinary], inputs[ordinary]),
        "l0": firings / len(inputs),
        "code_fvu": fvu(shared_error - shared_error.mean(0), inputs[ordinary]),
        "code_correlation": float(((product - own * shared) / spreads)[sae.decoders.any(1)].median()),
        "tokens": len(inputs),
    }
