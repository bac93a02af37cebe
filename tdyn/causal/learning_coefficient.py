"""The refined local learning coefficient: how many of a head's weights the loss on some text constrains.

    λ̂ = nβ · (E[L(w)] − L(w*)),

where w is drawn by SGLD from exp(−nβ L(w) − γ‖w − w*‖² / 2), and only the head's weights leave the checkpoint's w*. A
direction counts ½ if the loss is steep in it, and 0 if flat. See Wang et al., arXiv 2410.02984. devinterp samples.
"""

import io
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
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


def load_sampler() -> tuple[Any, Any]:
    """Give devinterp's chain and its SGLD. Its `llc` would average the burn-in too, and needs an older zarr."""
    try:
        from devinterp.slt.config import SAMPLING_METHODS
        from devinterp.slt.sampler import sample_single_chain
    except ImportError as error:
        raise InputError('`learning_coefficients` needs devinterp: run `pip install ".[llc]"` in the clone') from error
    return sample_single_chain, SAMPLING_METHODS["sgmcmc_sgld"]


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
    sample_chain, sgld = load_sampler()
    with torch.no_grad():
        start = torch.cat([losses(model.eval(), batch) for batch in torch.arange(rows).split(config.batch)])

    def rise(sampled: Module, batch: dict[str, Int[Tensor, " row"]]) -> tuple[Float[Tensor, " row"], None]:
        numbers = batch["input_ids"].cpu()
        return losses(sampled.eval(), numbers) - start[numbers], None  # devinterp turns dropout on

    def run_chain(seed: int) -> float:
        draws = []
        sample_chain(
            model,
            [{"input_ids": row} for row in range(rows)],  # numbers in place of ids, by which a row finds its start
            rise,
            masks,
            num_draws=config.draws,
            num_burnin_steps=config.burn_in,
            sampling_method=sgld,
            sampling_method_kwargs={
                "lr": config.step_size,
                "nbeta": config.n_beta,
                "localization": config.localization,
            },
            seed=seed,
            dataloader_seed=seed,
            device=str(start.device),
            callbacks=[lambda loss, **_: draws.append(float(loss.mean()))],
            batch_size=min(config.batch, rows),
        )
        return config.n_beta * float(np.mean(draws)) if len(draws) == config.draws else np.nan

    with _contained(model, masks):
        by_chain = np.array([run_chain(seed + chain) for chain in range(config.chains)])
    return Estimate(float(by_chain.mean()), float(by_chain.std(ddof=1) / config.chains**0.5), config.chains)


@contextmanager
def _contained(model: Module, masks: Masks) -> Iterator[None]:
    """devinterp seeds every global generator, prints bars, and only warns of a failed chain. None of that leaks."""
    states = random.getstate(), np.random.get_state()
    frozen = [weights for name, weights in model.named_parameters() if name in masks and not weights.requires_grad]
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        for weights in frozen:
            weights.requires_grad_()
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            torch.random.fork_rng(devices),
            torch.enable_grad(),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for weights in frozen:
            weights.requires_grad_(False)
