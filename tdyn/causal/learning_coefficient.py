"""The refined local learning coefficient: how many of a head's weights the loss on some text constrains.

    λ̂ = nβ · (E[L(w)] − L(w*)),

where w is drawn by SGLD from exp(−nβ L(w) − γ‖w − w*‖² / 2), and only the head's weights leave the checkpoint's w*. A
direction counts ½ if the loss is steep in it, and 0 if flat. See Wang et al., arXiv 2410.02984. devinterp samples.
"""

import io
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import Linear, Module

from crosscoders import InputError
from tdyn.causal.significance import Estimate
from tdyn.causal.tasks.metrics import next_token_loss
from tdyn.config.schema import LearningCoefficientsConfig
from tdyn.model.hooked import HookedCheckpoint
from tdyn.model.hooks.replay import HEAD_INPUTS

type RowLosses = Callable[[Any, Int[Tensor, " row"]], Float[Tensor, " row"]]
"""It gives a model's loss on each of these rows of the data."""
type Masks = dict[str, Bool[Tensor, "*shape"]]


def load_sampler() -> Any:
    try:
        from devinterp.slt.llc import llc
    except ImportError as error:
        raise InputError('`learning_coefficients` needs devinterp: run `pip install ".[llc]"` in the clone') from error
    return llc


def head_masks(hooked: HookedCheckpoint, layer: int, head: int) -> Masks:
    """Mark a head's weights, by parameter. With grouped queries they include the keys and values that it shares."""
    block = hooked.layers[layer]
    if not block.qkv or block.attention.projection is None:
        raise InputError("this architecture has no plain query, key and value projections, so no weights of a head")
    names = {id(weights): name for name, weights in hooked.model.named_parameters()}
    masks = {}

    def mark(module: Module, own: Bool[Tensor, " column"], of_outputs: bool) -> None:
        weights: Any = module.weight
        along_rows = isinstance(module, Linear) == of_outputs  # GPT-2's Conv1D is the other way round
        masks[names[id(weights)]] = (own[:, None] if along_rows else own).expand(weights.shape).clone()
        if of_outputs and module.bias is not None:
            masks[names[id(module.bias)]] = own

    width = len(block.attention.weights) // block.heads
    mark(block.attention.projection, torch.arange(block.heads * width) // width == head, of_outputs=False)
    for projection, labels in zip(block.qkv, hooked.qkv_columns, strict=True):
        weights: Any = projection.weight
        labels = labels.cpu().expand(weights.shape[0 if isinstance(projection, Linear) else 1])
        own = torch.zeros_like(labels, dtype=torch.bool)
        for index in range(len(HEAD_INPUTS)):
            columns = (labels == index).nonzero()[:, 0]
            own[columns[torch.arange(len(columns)) // width == head * (len(columns) // width) // block.heads]] = True
        mark(projection, own, of_outputs=True)
    return masks


def text_losses(ids: Int[Tensor, "sequence position"]) -> RowLosses:
    """Make the next-token loss of each sequence, scaled so that its mean over them is that per token."""
    metric = next_token_loss(ids)
    tokens = float(metric.scored.sum()) / len(ids)

    def losses(model: Any, rows: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        logits = model(ids[rows].clamp_min(0).to(model.device), use_cache=False).logits
        return (metric(logits[metric.scored[rows].to(model.device)], rows) / tokens).float()

    return losses


def learning_coefficient(
    model: Module, masks: Masks, losses: RowLosses, rows: int, config: LearningCoefficientsConfig, seed: int
) -> Estimate:
    """Estimate λ̂ on data of this many rows. The interval is over the chains, and NaN stands for one that diverges.

    Each batch's loss is taken less that of w* on the same batch, which removes most of the noise.
    """
    from datasets import Dataset

    with torch.no_grad():
        start = torch.cat([losses(model.eval(), batch) for batch in torch.arange(rows).split(config.batch)])

    def rise(sampled: Module, numbers: Int[Tensor, "row 2"]) -> Float[Tensor, "row 1"]:
        batch = numbers[:, 0].cpu()
        return (losses(sampled.eval(), batch) - start[batch])[:, None]  # devinterp turns dropout on

    # devinterp wants sequences of ids. It gets row numbers, so that the loss can skip padding and find its start.
    numbers = Dataset.from_dict({"input_ids": [[row, row] for row in range(rows)]}).with_format("torch")
    with _contained(model, masks) as (folder, warned):
        trace = load_sampler()(
            model,
            numbers,
            {},
            lr=config.step_size,
            n_beta=config.n_beta,
            localization=config.localization,
            param_masks=masks,
            loss_fn=rise,
            num_chains=config.chains,
            num_draws=config.draws,
            num_burnin_steps=config.burn_in,
            num_init_loss_batches=1,
            batch_size=min(config.batch, rows),
            match_sampling_input_ids_across_chains=False,
            init_seed=seed,
            device=str(start.device),
            output_path=folder / "samples.zarr",
        )["loss_trace"].to_numpy()
    by_chain = config.n_beta * trace[:, config.burn_in :].astype(float).mean(1)
    if any("Chain failed" in str(warning.message) for warning in warned):
        by_chain[:] = np.nan
    return Estimate(float(by_chain.mean()), float(by_chain.std(ddof=1) / config.chains**0.5), config.chains)


@contextmanager
def _contained(model: Module, masks: Masks) -> Iterator[tuple[Path, list[warnings.WarningMessage]]]:
    """devinterp seeds every global generator, prints bars, and reuses any samples that it finds. None of that leaks."""
    states = random.getstate(), np.random.get_state()
    frozen = [weights for name, weights in model.named_parameters() if name in masks and not weights.requires_grad]
    devices = [weights.device for weights in list(model.parameters())[:1] if weights.is_cuda]
    try:
        for weights in frozen:
            weights.requires_grad_()
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(record=True, action="always") as warned,
            redirect_stderr(io.StringIO()),
            torch.random.fork_rng(devices),
            torch.enable_grad(),
        ):
            yield Path(folder), warned
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for weights in frozen:
            weights.requires_grad_(False)
