"""How much memory autograd holds for a pass."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.nn import Parameter


@torch.enable_grad()
def saved_bytes(run: Callable[[], Any]) -> int:
    """Make the pass, and add up what it saves for a backward one, apart from weights. Nothing is kept meanwhile.

    A tensor that is saved twice counts twice, so this errs on the high side.
    """
    sizes = []

    def note(saved: Shaped[Tensor, "..."]) -> None:
        if not isinstance(saved, Parameter) and not isinstance(saved._base, Parameter):
            sizes.append(saved.nbytes)

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        run()
    return sum(sizes)
