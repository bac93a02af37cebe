"""The short training itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from tdyn.inputs.probe.encoding import PADDING
from tdyn.look_ahead.held_weights import HeldWeights
from tdyn.look_ahead.optimizer_state import AdamState

_WARM_UP = 0.1
"""The rate rises over this share of the steps, because a fresh Adam's first steps are all of full size."""
_AVERAGED = 0.7
"""The weights are averaged over this last share of the steps, which takes out much of the small batches' noise."""
_BETAS = 0.9, 0.99
_LARGEST_GRADIENT = 1.0
_LOGITS_AT_ONCE = 2**26
"""A batch goes through the model in parts whose logits take 256 MB."""


class SavedOptimizer(NamedTuple):
    states: Mapping[str, AdamState]
    rate: float
    """This is the learning rate of the real training."""
    batch_ratio: float
    """The real batches were this many times as large, so a look-ahead's gradients have as many times the variance."""


def train_ahead(
    model: Any,
    batches: Int[Tensor, "step row position"],
    rate: float,
    held: HeldWeights,
    saved: SavedOptimizer | None = None,
) -> None:
    """Train the model in place with AdamW on the next-token loss, with no dropout."""
    optimiser = (
        _resumed(model, saved)
        if saved
        else torch.optim.AdamW(model.parameters(), betas=_BETAS, weight_decay=0, fused=True)
    )
    trained = [weights.requires_grad_() for group in optimiser.param_groups for weights in group["params"]]
    held.restore(model)
    mean = [weights.detach().clone() for weights in trained]
    first_averaged = int((1 - _AVERAGED) * len(batches))
    rows = max(_LOGITS_AT_ONCE // (len(model.get_input_embeddings().weight) * batches.shape[2]), 1)
    for step, batch in enumerate(batches.to(model.device)):
        for group in optimiser.param_groups:
            group["lr"] = rate * min((step + 0.5) / (_WARM_UP * len(batches)), 1)
        with torch.enable_grad():
            for ids in batch.split(rows):
                logits = model(ids[:, :-1].clamp_min(0), use_cache=False).logits
                loss = cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=PADDING, reduction="sum")
                (loss / (batch[:, 1:] != PADDING).sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained, _LARGEST_GRADIENT * (saved.batch_ratio**0.5 if saved else 1))
        optimiser.step()
        optimiser.zero_grad()
        held.restore(model)
        if step >= first_averaged:
            for average, weights in zip(mean, trained, strict=True):
                average.lerp_(weights.detach(), 1 / (step - first_averaged + 1))
    model.requires_grad_(False)
    for average, weights in zip(mean, trained, strict=True):
        weights.copy_(average)


@torch.no_grad()
def _resumed(model: Any, saved: SavedOptimizer) -> torch.optim.AdamW:
    """What the momentum still holds is spent at once, at the real rate. A parameter with no state was not trained."""
    named = [(model.get_parameter(name), state) for name, state in saved.states.items()]
    groups: dict[tuple[Any, ...], list[Tensor]] = {}
    for weights, state in named:
        weights.add_(state.coasting.to(weights), alpha=saved.rate)
        groups.setdefault((state.betas, state.eps, state.weight_decay), []).append(weights)
    keys = "betas", "eps", "weight_decay"
    optimiser = torch.optim.AdamW(
        [{"params": own, **dict(zip(keys, key, strict=True))} for key, own in groups.items()], fused=True
    )
    for weights, state in named:
        optimiser.state[weights] = {
            "step": torch.tensor(1e6, device=weights.device),  # so late that no bias is corrected again
            "exp_avg": torch.zeros_like(weights),
            "exp_avg_sq": state.mean_square.to(weights) * saved.batch_ratio,
        }
    return optimiser


def rate_from_movement(before: Any, after: Any, steps: int) -> float:
    """Estimate the learning rate between two models. Adam moves a weight by about the rate, at random, in each step."""
    moved = [
        (late - early).square().mean().sqrt()
        for early, late in zip(before.parameters(), after.parameters(), strict=True)
        if late.ndim > 1 and late.shape == early.shape and not late.equal(early)
    ]
    return float(torch.stack(moved).median()) / steps**0.5 if moved else 0.0
