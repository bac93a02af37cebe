"""Running a model in a faster number type, where that gives what fp32 gives.

It often does not: Pythia-70m's attention scores reach 157,000, and in bfloat16 its upper heads are mostly wrong.
"""

import torch
from torch import Tensor

from crosscoders import Workspace
from crosscoders.data import find_sinks
from crosscoders.runtime import computing_in
from crosscoders.tensors import spread_evenly
from tdyn.model.hooked import HookedCheckpoint

_TRIAL_TOKENS, _LEAST_PROBE_PER_TRIAL = 4096, 16
_TOLERANCE = 0.02
"""Of each component's root-mean-square error, over its standard deviation."""


def choose_precision(hooked: HookedCheckpoint, ids: Tensor, usable: Tensor, workspace: Workspace) -> str:
    """The fastest in which every component agrees with fp32, on a sample of the probe without its sinks."""
    rows = spread_evenly(len(ids), max(_TRIAL_TOKENS // ids.shape[1], 1))
    keep, layout = usable[rows].flatten().to(hooked.device), hooked.layout
    if workspace.fast_type != torch.bfloat16 or len(ids) < _LEAST_PROBE_PER_TRIAL * len(rows) or not keep.any():
        return "fp32"

    def read(precision: str) -> Tensor:
        with computing_in(precision, hooked.device):
            return hooked.read(ids[rows])

    exact = read("fp32")
    keep = keep & ~find_sinks(layout.energy(exact), layout, keep)
    allowed = _TOLERANCE**2 * layout.total(exact[keep].var(0, correction=0))
    for precision in ("bf16", "tf32") if hooked.device.type == "cuda" else ("bf16",):
        if (layout.total((read(precision) - exact)[keep].square_().mean(0)) <= allowed).all():
            return precision
    return "fp32"
