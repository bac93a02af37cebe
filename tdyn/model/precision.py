"""Running a model in a faster number type, where that gives what fp32 gives.

It often does not: Pythia-70m's attention scores reach 157,000, and in bfloat16 its upper heads are mostly wrong.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from crosscoders import Workspace
from crosscoders.data import weigh_tokens
from crosscoders.runtime import computing_in
from crosscoders.tensors import spread_evenly
from tdyn.model.hooked import HookedCheckpoint

_SAMPLE_TOKENS = 4096
"""The number types are compared on this many tokens. More would judge better, at a cost for every checkpoint."""
_LEAST_PROBE_PER_SAMPLE = 16
"""On a probe of fewer times the sample than this, the comparison is not worth its passes."""
_TOLERANCE = 0.02
"""A component's root-mean-square error may be this share of its standard deviation. Less forces fp32 more often."""


def choose_precision(
    hooked: HookedCheckpoint,
    ids: Int[Tensor, "sequence position"],
    usable: Bool[Tensor, "sequence position"],
    workspace: Workspace,
) -> str:
    """Give the first of "bf16", "tf32" (on a GPU) and "fp32" in which every component agrees with fp32.

    They are compared on the usable tokens of a sample of the probe, without those that have an outlying write.
    """
    layout = hooked.layout
    rows = spread_evenly(len(ids), max(_SAMPLE_TOKENS // ids.shape[1], 1))
    keep = usable[rows].flatten().to(hooked.device)
    if workspace.fast_type != torch.bfloat16 or len(ids) < _LEAST_PROBE_PER_SAMPLE * len(rows) or not keep.any():
        return "fp32"

    def read(precision: str) -> Float[Tensor, "token width"]:
        with computing_in(precision, hooked.device):
            return hooked.read(ids[rows])

    exact = read("fp32")
    _, weights = weigh_tokens(exact, layout, keep)
    keep = keep & (weights == 1).all(1)
    allowed = _TOLERANCE**2 * layout.total(exact[keep].var(0, correction=0))
    for precision in ("bf16", "tf32") if hooked.device.type == "cuda" else ("bf16",):
        if (layout.total((read(precision) - exact)[keep].square_().mean(0)) <= allowed).all():
            return precision
    return "fp32"
