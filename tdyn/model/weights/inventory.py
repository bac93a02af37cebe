"""What a checkpoint's files hold, from one reading of them."""

from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from tdyn.digest import digest
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.loading.faults import reading
from tdyn.model.loading.tensor_names import plain_name, read_tensors
from tdyn.model.weights.signature import Samples, Signature, sample_matrix, thinned

_LEAST_DISTINCT_VALUES = 32
"""A tensor with fewer distinct values than this is taken to be one that could recur by chance."""
_VALUES_SAMPLED = 4096
"""Distinct values are counted in a sample of about this many, which spares sorting the whole tensor."""


class TensorSummary(NamedTuple):
    shape: list[int]
    finite: bool
    digest: str | None
    """It is None if the values could recur by chance."""


class Inventory(NamedTuple):
    tensors: dict[str, TensorSummary]
    signature: Signature


def take_inventory(checkpoint: Checkpoint, folder: Path, base: Signature | None = None) -> Inventory:
    """Read every tensor. For an adapter, `base` is the signature of its base."""
    summaries: dict[str, TensorSummary] = {}
    samples: Samples = {}
    digests = {base.digest} if base else set()
    for file in checkpoint.weight_files:
        with reading(f"{checkpoint}, whose {file} is cut short, damaged or of another form"):
            for saved_name, tensor in read_tensors([folder / file]).items():
                name = plain_name(saved_name)
                values = tensor.detach().to(torch.float32).contiguous()
                own = xxh3_64_hexdigest(values.flatten().numpy().data)
                distinctive = tensor.is_floating_point() and _is_distinctive(values)
                finite = bool(values.sum().isfinite())
                summaries[name] = TensorSummary(list(values.shape), finite, own if distinctive else None)
                digests.add(own)
                if distinctive and finite:
                    samples |= sample_matrix(name, values)
    weights, adapter = (base.weights, thinned(samples)) if base else (thinned(samples), {})
    return Inventory(summaries, Signature(checkpoint.step, digest(sorted(digests)), weights, adapter))


def _is_distinctive(values: Float[Tensor, "..."]) -> bool:
    """A mask, a pruned matrix, or a vector of coarsely rounded gains may rightly return to what it was."""
    stride = max(values.numel() // _VALUES_SAMPLED, 1) | 1  # an even one could meet only a few columns
    return values.ndim > 1 and len(values.flatten()[::stride].unique()) >= _LEAST_DISTINCT_VALUES
