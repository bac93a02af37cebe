"""Running a model in a faster number type, where that gives what fp32 gives.

It often does not: Pythia-70m's attention scores reach 157,000, and in bfloat16 its upper heads are mostly wrong.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from crosscoders import Workspace
from crosscoders.sketch import spread_evenly
from crosscoders.survey import find_sinks
from tdyn.subject import Subject

_TRIAL_TOKENS, _LEAST_PROBE_PER_TRIAL = 4096, 16
_TOLERANCE = 0.02
"""Of each component's root-mean-square error, over its standard deviation."""


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """`fp32`, `tf32` or `bf16`, whatever the program has set."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def choose_precision(subject: Subject, ids: Tensor, usable: Tensor, workspace: Workspace) -> str:
    """The fastest in which every component agrees with fp32, on a sample of the probe without its sinks."""
    rows = spread_evenly(len(ids), max(_TRIAL_TOKENS // ids.shape[1], 1))
    keep, layout = usable[rows].flatten().to(subject.device), subject.layout
    if workspace.fast_type != torch.bfloat16 or len(ids) < _LEAST_PROBE_PER_TRIAL * len(rows) or not keep.any():
        return "fp32"

    def read(precision: str) -> Tensor:
        with computing_in(precision, subject.device):
            return subject.read(ids[rows])

    exact = read("fp32")
    keep = keep & ~find_sinks(layout.energy(exact), layout, keep)
    allowed = _TOLERANCE**2 * layout.total(exact[keep].var(0, correction=0))
    for precision in ("bf16", "tf32") if subject.device.type == "cuda" else ("bf16",):
        if (layout.total((read(precision) - exact)[keep].square_().mean(0)) <= allowed).all():
            return precision
    return "fp32"
