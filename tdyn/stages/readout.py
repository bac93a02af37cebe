"""One checkpoint's part of the stored fit, made ready for interventions."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from crosscoders.dictionary import fit_readout
from crosscoders.tensors import reciprocal, spread_evenly
from tdyn.causal.ablation import CheckpointDecoders
from tdyn.causal.tasks import Task
from tdyn.model.activations import Activations
from tdyn.run_folder.fit_files import StoredFit
from tdyn.run_folder.token_latents import TokenLatents

_READOUT_TOKENS = 49_152
"""More would sharpen the readout, at a cost that is paid again at every checkpoint."""


def checkpoint_decoders(source: Activations, fit: StoredFit, index: int, tasks: Sequence[Task]) -> CheckpointDecoders:
    """Load one checkpoint's part of the fit, and fit its readout on documents that none of the tasks takes."""
    step, device = source.steps[index], source.workspace.device
    mean, scale = (torch.from_numpy(array).to(device) for array in fit.mean_and_scale(step))
    inverse_scale = source.layout.spread(reciprocal(scale))
    writes, codes = _readout_sample(source, fit.code.token_latents, index, tasks)
    directions = [fit.directions(step, name, residual=False) for name in source.layout.names]
    decoders = torch.from_numpy(np.concatenate(directions, axis=1)).to(device)
    readout = fit_readout(writes.sub_(mean).mul_(inverse_scale), codes, decoders * inverse_scale, fit.settings.active)
    return CheckpointDecoders(mean, inverse_scale, decoders, fit.mask(step), readout)


def _readout_sample(
    source: Activations, code: TokenLatents, index: int, tasks: Sequence[Task]
) -> tuple[Float[Tensor, "token width"], csr_array]:
    """Read a checkpoint's writes, and the shared code, on the free tokens of some evenly spread spans."""
    reserved = [document for task in tasks for document in task.documents]
    free = ((code.table["fold"] != EXCLUDED) & ~code.table["document"].isin(reserved)).to_numpy()
    if not free.any():
        raise InputError("the tasks use every document, which leaves none to fit the readout on: give more text")
    spans = [span for span in source.spans if free[span].any()]
    affordable = source.workspace.budget // (16 * (source.layout.width + code.values.shape[1]))
    wanted = math.ceil(len(spans) * min(_READOUT_TOKENS, affordable) / free.sum())
    spans = [spans[at] for at in spread_evenly(len(spans), wanted)]
    rows = [np.flatnonzero(free[span]) for span in spans]
    writes = torch.cat([chunk[taken] for chunk, taken in zip(source.read(index, spans), rows, strict=True)])
    return writes, code.values[np.concatenate([taken + span.start for span, taken in zip(spans, rows, strict=True)])]
