"""What a checkpoint's files hold, and weights that come back after they have changed."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from crosscoders import InputError
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.loading import reading

_LEAST_DISTINCT_VALUES = 32
"""A tensor with fewer distinct values than this is taken to be one that could recur by chance."""
_VALUES_SAMPLED = 4096
"""Distinct values are counted in a sample of about this many, which spares sorting the whole tensor."""


class TensorSummary(NamedTuple):
    shape: list[int]
    finite: bool
    digest: str | None
    """It is None if the values could recur by chance."""


Inventory = dict[str, TensorSummary]
Digests = Mapping[str, str | None]


def take_inventory(checkpoint: Checkpoint, folder: Path) -> Inventory:
    from transformers.modeling_utils import load_state_dict

    inventory: Inventory = {}
    for file in checkpoint.weight_files:
        with reading(f"{checkpoint}, whose {file} is cut short or damaged"):
            inventory |= {name: _summarise(tensor) for name, tensor in load_state_dict(str(folder / file)).items()}
    return inventory


def _summarise(tensor: Shaped[Tensor, "..."]) -> TensorSummary:
    values = tensor.detach().to(torch.float32).flatten().contiguous()
    stride = max(len(values) // _VALUES_SAMPLED, 1) | 1  # an even one could meet only a few columns
    # A mask, a pruned matrix, or a vector of coarsely rounded gains may rightly return to what it was.
    varied = len(values[::stride].unique()) >= _LEAST_DISTINCT_VALUES
    distinctive = varied and tensor.ndim > 1 and tensor.is_floating_point()
    digest = xxh3_64_hexdigest(values.numpy().data) if distinctive else None
    return TensorSummary(list(tensor.shape), bool(values.sum().isfinite()), digest)


def refuse_repeats(digests: Mapping[Checkpoint, Digests], unit: str) -> None:
    """Refuse a checkpoint in which weights that had changed are back at an earlier checkpoint's values.

    Training never returns to the very same values, so one of the two was saved or served wrongly. `unit` is the
    message's word for what the digests are of, such as "tensors".
    """
    latest: dict[str, tuple[str, Checkpoint]] = {}
    left_behind: dict[tuple[str, str], Checkpoint] = {}
    for checkpoint in sorted(digests, key=lambda checkpoint: checkpoint.step):
        current = {name: digest for name, digest in digests[checkpoint].items() if digest}
        if repeated := [name for name, digest in current.items() if (name, digest) in left_behind]:
            earlier = left_behind[repeated[0], current[repeated[0]]]
            extent = "all" if len(repeated) == len(current) else f"{len(repeated)} of {len(current)}"
            raise InputError(
                f"{checkpoint} repeats the weights of {earlier} in {extent} {unit}, such as {repeated[0]}, though "
                "checkpoints between them differ. One of the two is not what its name says: leave it out with "
                "`series.skip`"
            )
        for name, digest in current.items():
            last_digest, last_holder = latest.get(name, (digest, checkpoint))
            if last_digest != digest:
                left_behind[name, last_digest] = last_holder
            latest[name] = digest, checkpoint
