"""What a checkpoint's files hold, and weights that come back after they have changed."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from crosscoders import InputError
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.loading import reading

Inventory = dict[str, dict]
"""For each tensor: `shape`, `finite`, and a `digest` unless its values could recur by chance."""
Digests = Mapping[str, str | None]

_LEAST_DISTINCT_VALUES, _VALUES_LOOKED_AT = 32, 4096


def take_inventory(checkpoint: Checkpoint, folder: Path) -> Inventory:
    from transformers.modeling_utils import load_state_dict

    inventory: Inventory = {}
    for file in checkpoint.weight_files:
        with reading(f"{checkpoint}, whose {file} is cut short or damaged"):
            inventory |= {name: _describe(tensor) for name, tensor in load_state_dict(str(folder / file)).items()}
    return inventory


def _describe(tensor: Tensor) -> dict:
    values = tensor.detach().to(torch.float32).flatten().contiguous()
    # A mask, a pruned matrix, or a vector of coarsely rounded gains may rightly return to what it was.
    varied = len(values[:: max(len(values) // _VALUES_LOOKED_AT, 1) | 1].unique()) >= _LEAST_DISTINCT_VALUES
    digest = (
        xxh3_64_hexdigest(values.numpy().data) if varied and tensor.ndim > 1 and tensor.is_floating_point() else None
    )
    return {"shape": list(tensor.shape), "finite": bool(values.sum().isfinite()), "digest": digest}


def refuse_repeats(digests: Mapping[Checkpoint, Digests], unit: str) -> None:
    """Training never returns to the very same values, so one of the two was saved or served wrongly."""
    latest: dict[str, tuple[str, Checkpoint]] = {}
    left_behind: dict[tuple[str, str], Checkpoint] = {}
    for checkpoint in sorted(digests, key=lambda each: each.step):
        own = {name: digest for name, digest in digests[checkpoint].items() if digest}
        if repeated := [name for name, digest in own.items() if (name, digest) in left_behind]:
            earlier = left_behind[repeated[0], own[repeated[0]]]
            extent = "all" if len(repeated) == len(own) else f"{len(repeated)} of {len(own)}"
            raise InputError(
                f"{checkpoint} repeats the weights of {earlier} in {extent} {unit}, such as {repeated[0]}, though "
                "checkpoints between them differ. One of the two is not what its name says: leave it out with "
                "`series.skip`"
            )
        for name, digest in own.items():
            if name in latest and latest[name][0] != digest:
                left_behind[name, latest[name][0]] = latest[name][1]
            latest[name] = digest, checkpoint
