"""One checkpoint's part of the fit, with its own readout of the code."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from crosscoders import InputError
from crosscoders.folds import EXCLUDED
from crosscoders.readout import Readout, fit_readout
from crosscoders.sketch import spread_evenly
from crosscoders.survey import reciprocal
from tdyn.results import Run
from tdyn.sources import Activations

_READOUT_TOKENS = 49_152


@dataclass(frozen=True)
class Dictionary:
    """In the components' own coordinates."""

    mean: Tensor
    """[width]"""
    inverse_scale: Tensor
    decoders: Tensor
    """[feature, width], masked."""
    mask: np.ndarray
    """[component, feature]"""
    readout: Readout


def checkpoint_dictionary(source: Activations, run: Run, index: int, reserved: list[int]) -> Dictionary:
    """The readout is fitted on other documents than the reserved ones."""
    step, table, device = source.steps[index], run.code.table, source.workspace.device
    mean, scale = (torch.from_numpy(each).to(device) for each in run.mean_and_scale(step))
    inverse_scale = source.layout.spread(reciprocal(scale))
    free = ((table["fold"] != EXCLUDED) & ~table["document"].isin(reserved)).to_numpy()
    if not free.any():
        raise InputError("the tasks use every document, which leaves none to fit the readout on: give more text")
    spans = [span for span in source.spans if free[span].any()]
    affordable = source.workspace.budget // (16 * (source.layout.width + run.code.values.shape[1]))
    wanted = math.ceil(len(spans) * min(_READOUT_TOKENS, affordable) / free.sum())
    spans = [spans[i] for i in spread_evenly(len(spans), wanted)]
    rows = [np.flatnonzero(free[span]) for span in spans]
    writes = torch.cat([chunk[each] for chunk, each in zip(source.read(index, spans), rows, strict=True)])
    codes = run.code.values[np.concatenate([each + span.start for span, each in zip(spans, rows, strict=True)])]
    directions = [run.directions(step, name, residual=False) for name in source.layout.names]
    decoders = torch.from_numpy(np.concatenate(directions, axis=1)).to(device)
    active = run.about["settings"]["active"]
    readout = fit_readout(writes.sub_(mean).mul_(inverse_scale), codes, decoders * inverse_scale, active)
    return Dictionary(mean, inverse_scale, decoders, run.mask.values[index], readout)
