"""Adam's state, where a checkpoint was saved with it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdyn.inputs.series.checkpoints import Checkpoint

_FILE = "optimizer.pt"
"""transformers' Trainer saves `optimizer.state_dict()` under this name."""


class AdamState(NamedTuple):
    """What Adam keeps for one parameter. The moments are corrected for their bias."""

    momentum: Tensor
    mean_square: Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    @property
    def coasting(self) -> Tensor:
        """The momentum alone will still move the weights by this much, for each unit of the learning rate."""
        return -self.betas[0] / (1 - self.betas[0]) * self.momentum / (self.mean_square.sqrt() + self.eps)


def optimizer_file(checkpoint: Checkpoint) -> Path | None:
    """An adapter's state is of other weights than the merged model has, so it is of no use."""
    usable = not checkpoint.on_hub and not checkpoint.base and _FILE in checkpoint.files
    return Path(checkpoint.location) / _FILE if usable else None


def read_adam_state(path: Path, model: Any) -> dict[str, AdamState]:
    """Give the state by parameter. One that is not Adam's, or cannot be matched to the model, raises ValueError."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        groups = [group for group in saved["param_groups"] if group["params"]]
        states = [
            _state_of(saved["state"][number], group) if number in saved["state"] else None
            for group in groups
            for number in group["params"]
        ]
    except Exception as error:  # a file that torch cannot read raises errors of many kinds
        raise ValueError(f"it is not the saved state of torch's Adam or AdamW ({type(error).__name__})") from error
    shapes = {name: weights.shape for name, weights in model.named_parameters()}
    for names in _possible_orders(groups, shapes):
        pairs = list(zip(names, states, strict=False))
        if len(names) == len(states) and all(
            not state or state.momentum.shape == shapes.get(name) for name, state in pairs
        ):
            return {name: state for name, state in pairs if state}
    raise ValueError("its parameters cannot be matched to the model's")


def _state_of(saved: dict[str, Any], group: dict[str, Any]) -> AdamState:
    first, second = group["betas"]
    step = max(float(saved["step"]), 1)
    momentum, mean_square = (
        saved["exp_avg"].float() / (1 - first**step),
        saved["exp_avg_sq"].float() / (1 - second**step),
    )
    decay = group["weight_decay"] if group.get("decoupled_weight_decay", True) else 0.0
    return AdamState(momentum, mean_square, (first, second), group["eps"], decay)


def _possible_orders(groups: list[dict[str, Any]], shapes: dict[str, torch.Size]) -> list[list[str]]:
    """The file numbers the parameters, group by group. Two groups are the matrices, which decay, and the rest."""
    if all("param_names" in group for group in groups):
        return [[name for group in groups for name in group["param_names"]]]
    matrices = [name for name, shape in shapes.items() if len(shape) > 1]
    others = [name for name in shapes if name not in matrices]
    return [list(shapes)] if len(groups) == 1 else [matrices + others, others + matrices]
