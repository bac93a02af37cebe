"""How much of each feature a checkpoint's activations give, beyond what the token's identity does.

A randomly initialised model already carries token identity. So activations and code are both centred within each
token type, and a ridge regression from one half of the documents is scored on the other. Wide activations are read
a block at a time, which bounds the memory.
"""

import math

import torch
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import FOLDS, is_training
from crosscoders.runtime.workspace import Workspace
from crosscoders.sparse import CsrPattern
from crosscoders.strength.moments import LatentMoments, Moments
from crosscoders.tensors import cut_spans, reciprocal

_MOST_TOKEN_TYPES = 8192
_WIDEST_BLOCK = 4096
_RIDGE = 0.01


class Readability:
    """For each checkpoint, show every span to `watch`, and then call `measure`."""

    def __init__(
        self, code: LatentMoments, values: csr_array, folds: Tensor, tokens: Tensor | None, workspace: Workspace
    ) -> None:
        self._layout, self._fast, device = code.source.layout, workspace.fast_type, workspace.device
        self._halves = torch.where(is_training(folds), folds * 2 // FOLDS, -1)
        self._types = torch.zeros_like(folds) if tokens is None else _rank_by_count(tokens, self._halves >= 0)
        rows = (self._halves >= 0).nonzero()[:, 0]
        types = int(self._types.max()) + 1
        cells = (self._halves * types + self._types)[rows]
        members = csr_array((torch.ones(len(rows)).numpy(), (cells.numpy(), rows.numpy())), (2 * types, len(folds)))
        self._counts = torch.bincount(cells, minlength=2 * types).view(2, types, 1).float().to(device)
        sums = torch.from_numpy((members @ values).toarray()).view(2, types, -1).to(device)
        self._type_means = (sums - self._counts * code.mean) * reciprocal(self._counts)
        self._variance = _by_half(code.gram.diagonal(dim1=1, dim2=2))
        width = self._layout.width
        self._blocks = cut_spans(width, math.ceil(width / math.ceil(width / _WIDEST_BLOCK)))
        self._scatters = [torch.zeros(2, *[block.stop - block.start] * 2, device=device) for block in self._blocks]
        self._sums = torch.zeros(2, types, self._layout.width, device=device)

    def watch(self, span: slice, chunk: Tensor) -> None:
        """The span's activations, less the survey's mean."""
        for half in range(2):
            rows = (self._halves[span] == half).nonzero()[:, 0]
            if len(rows):
                types, order = self._types[span][rows].to(chunk.device).sort(stable=True)
                rows = rows.to(chunk.device)[order]
                self._sums[half] += CsrPattern.of(types, rows, self._sums.shape[1]).matmul(
                    chunk.new_ones(len(rows)), chunk
                )
                rounded = chunk.to(self._fast)[rows]
                for block, scatter in zip(self._blocks, self._scatters, strict=True):
                    scatter[half] += rounded[:, block].T @ rounded[:, block]

    def measure(self, moments: Moments, origin: Tensor) -> Tensor:
        """[half, feature]: the share of the code's variance, from the best block. `origin` is the survey's mean."""
        factors, shift = self._layout.spread(reciprocal(moments.scale)), moments.mean - origin.to(moments.mean)
        explained = []
        for block, scatter in zip(self._blocks, self._scatters, strict=True):
            sums, factor = self._sums[..., block], factors[block]
            scatter.baddbmm_(sums.mT, sums * reciprocal(self._counts), alpha=-1).mul_(factor).mul_(factor[:, None])
            centred = (sums - self._counts * shift[block]).mul_(factor)
            cross = (_by_half(moments.cross[..., block]) - self._type_means.mT @ centred).mT
            explained.append(torch.stack([self._explain(scatter, cross, scored) for scored in range(2)]))
            scatter.zero_()
        self._sums.zero_()
        return (torch.stack(explained).amax(0) * reciprocal(self._variance)).cpu()

    def _explain(self, scatter: Tensor, cross: Tensor, scored: int) -> Tensor:
        """The fall in one half's squared error, with weights from the other."""
        ridged = scatter[1 - scored].clone()
        ridged.diagonal().add_(_RIDGE * self._counts[1 - scored].sum() + len(ridged))
        weights = torch.linalg.solve(ridged, cross[1 - scored])
        return (weights * (2 * cross[scored] - scatter[scored] @ weights)).sum(0)


def _by_half(by_fold: Tensor) -> Tensor:
    return by_fold[:FOLDS].unflatten(0, (2, -1)).sum(1)


def _rank_by_count(tokens: Tensor, counted: Tensor) -> Tensor:
    """The rarest token types share the last rank."""
    types, indices = tokens.unique(return_inverse=True)
    counts = torch.bincount(indices[counted], minlength=len(types))
    return counts.argsort(descending=True, stable=True).argsort()[indices].clamp_max(_MOST_TOKEN_TYPES)
