"""One checkpoint's part of the stored fit, made ready for interventions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from crosscoders.dictionary import Readout, fit_readout
from crosscoders.runtime import GB
from crosscoders.tensors import cut_spans, reciprocal, spread_evenly
from tdyn.causal.ablation import CheckpointDecoders
from tdyn.causal.tasks.task import Task
from tdyn.model.activations import Activations
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.readouts import ReadoutCache
from tdyn.run_folder.token_latents import TokenLatents
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext

_LEAST_TOKENS = 49_152
"""More would sharpen the readout of a narrow model, at a cost that is paid again at every checkpoint."""
_TOKENS_PER_INPUT = 4.5
"""The regression takes two thirds of the tokens, so this gives it three for each input. Fewer would overfit."""
_BLOCK_TOKENS = 4096
"""Tokens are taken in blocks of about this many. Smaller ones would mix the text better, and need more spans read."""
_DISK_SHARE = 0.1
"""Stored readouts may take this share of `budget.disk`, beside the activations."""


def checkpoint_decoders(context: StageContext, fit: StoredFit, index: int, tasks: Sequence[Task]) -> CheckpointDecoders:
    """Load one checkpoint's part of the fit, with a readout fitted on documents that none of the tasks takes."""
    source = context.source
    step, device = source.steps[index], source.workspace.device
    mean, scale = (torch.from_numpy(array).to(device) for array in fit.mean_and_scale(step))
    inverse_scale = source.layout.spread(reciprocal(scale))
    code = fit.code.token_latents
    chosen = choose_tokens(_free_tokens(code, tasks), source.context, source.layout.width)
    stats = fit.stats(step)
    directions = [fit.directions(step, name, residual=False) for name in source.layout.names]
    decoders = torch.from_numpy(np.concatenate(directions, axis=1)).to(device)

    def fit_anew() -> Readout:
        chunks = read_tokens(source, index, chosen)
        inputs = (stats.limit(writes, source.layout).sub_(mean).mul_(inverse_scale) for writes in chunks)
        return fit_readout(inputs, code.values[chosen], decoders * inverse_scale, fit.settings.active, source.workspace)

    stored = ReadoutCache(context.store, _DISK_SHARE * context.config.budget.disk * GB)
    readout = stored.get(step, fingerprints.readout(context, index, chosen), device, fit_anew)
    return CheckpointDecoders(mean, inverse_scale, decoders, fit.mask(step), readout, stats)


def _free_tokens(code: TokenLatents, tasks: Sequence[Task]) -> Bool[np.ndarray, " token"]:
    reserved = [document for task in tasks for document in task.documents]
    free = ((code.table["fold"] != EXCLUDED) & ~code.table["document"].isin(reserved)).to_numpy()
    if not free.any():
        raise InputError("the tasks use every document, which leaves none to fit the readout on: give more text")
    return free


def choose_tokens(free: Bool[np.ndarray, " token"], context: int, width: int) -> Bool[np.ndarray, " token"]:
    """Take the free tokens of evenly spread blocks of sequences, until there are enough for a readout of this width.

    The source's spans play no part, because they depend on the device and the memory budget.
    """
    blocks = cut_spans(len(free), max(_BLOCK_TOKENS // context, 1) * context)
    blocks = [block for block in blocks if free[block].any()]
    wanted = math.ceil(len(blocks) * max(_LEAST_TOKENS, _TOKENS_PER_INPUT * width) / free.sum())
    chosen = np.zeros_like(free)
    for at in spread_evenly(len(blocks), wanted):
        chosen[blocks[at]] = free[blocks[at]]
    return chosen


def read_tokens(
    source: Activations, index: int, chosen: Bool[np.ndarray, " token"]
) -> Iterator[Float[Tensor, "_token width"]]:
    """Yield a copy of a checkpoint's writes on the chosen tokens, a span at a time."""
    spans = [span for span in source.spans if chosen[span].any()]
    for span, writes in zip(spans, source.read(index, spans), strict=True):
        yield writes[torch.from_numpy(np.flatnonzero(chosen[span]))]
