"""How much of each feature a checkpoint's activations give, beyond what the token's identity does.

A randomly initialised model already carries token identity. So activations and code are both centred within each
token type, and a ridge regression from one half of the documents is scored on the other. Wide activations are read
a block at a time, which bounds the memory.
"""

import math
from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int, Integer
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import FOLDS, is_training
from crosscoders.footprint import MOST_TOKEN_TYPES, WIDEST_BLOCK
from crosscoders.runtime.workspace import Workspace
from crosscoders.sparse import CsrPattern
from crosscoders.strength.moments import LatentMoments, Moments
from crosscoders.tensors import cut_spans, reciprocal

_PANEL = 128
"""A CPU sums a symmetric matrix's upper triangle in panels of this many rows. Narrower ones make slower products."""
_RIDGE = 0.01
"""The ridge per token, on activations of unit variance. More would overfit less, and miss fainter directions."""


class Readability:
    """Measures one checkpoint after another: show every span of one to `watch`, and then call `measure`.

    The `codes`, each with its values, are of the same tokens and folds. They share the sums of the activations, which
    are most of the work. `tokens` gives each token's type. Without it all tokens are of one type.
    """

    def __init__(
        self,
        codes: Sequence[tuple[LatentMoments, csr_array]],
        folds: Integer[Tensor, " token"],
        tokens: Integer[Tensor, " token"] | None,
        workspace: Workspace,
    ) -> None:
        device = workspace.device
        self._layout = codes[0][0].source.layout
        self._fast_type = workspace.fast_type
        self._halves = torch.where(is_training(folds), folds * 2 // FOLDS, -1)
        self._types = torch.zeros_like(folds) if tokens is None else _rank_by_count(tokens, self._halves >= 0)

        # A cell holds the tokens of one type in one half.
        rows = (self._halves >= 0).nonzero()[:, 0]
        types = int(self._types.max()) + 1
        cells = (self._halves * types + self._types)[rows]
        members = csr_array((torch.ones(len(rows)).numpy(), (cells.numpy(), rows.numpy())), (2 * types, len(folds)))
        counts = torch.bincount(cells, minlength=2 * types)
        self._counts = rearrange(counts, "(half type) -> half type 1", half=2).float().to(device)
        self._type_means = [self._mean_by_cell(members @ values, moments.mean) for moments, values in codes]
        self._variances = [_by_half(moments.variance) for moments, _ in codes]

        width = self._layout.width
        self._blocks = cut_spans(width, math.ceil(width / math.ceil(width / WIDEST_BLOCK)))
        sizes = [block.stop - block.start for block in self._blocks]
        self._scatters = [torch.zeros(2, size, size, device=device) for size in sizes]
        """Until `measure`, only their upper triangles are right."""
        self._sums = torch.zeros(2, types, width, device=device)

    def _mean_by_cell(self, sums: csr_array, mean: Float[Tensor, " feature"]) -> Float[Tensor, "half type feature"]:
        """Turn a code's [cell, feature] sums into the means of the centred code."""
        dense = rearrange(torch.from_numpy(sums.toarray()), "(half type) feature -> half type feature", half=2).to(mean)
        return dense.addcmul_(self._counts, mean, value=-1).mul_(reciprocal(self._counts))

    def watch(self, span: slice, chunk: Float[Tensor, "token width"]) -> None:
        """Add a span's activations to the sums. `chunk` has had the mean in `ActivationStats` taken off."""
        for half in range(2):
            rows = (self._halves[span] == half).nonzero()[:, 0]
            if len(rows):
                types, order = self._types[span][rows].sort(stable=True)
                present, places = (part.to(chunk.device) for part in types.unique_consecutive(return_inverse=True))
                rows = rows[order].to(chunk.device)
                rows_by_type = CsrPattern.of(places, rows, len(present))
                self._sums[half].index_add_(0, present, rows_by_type.matmul(chunk.new_ones(len(rows)), chunk))
                for block, scatter in zip(self._blocks, self._scatters, strict=True):
                    _add_upper_triangle(scatter[half], chunk[:, block].index_select(0, rows).to(self._fast_type))

    def measure(
        self, moments: Sequence[Moments], origin: Float[Tensor, " width"]
    ) -> list[Float[Tensor, "half _feature"]]:
        """Return, for each code, the share of each feature's variance that the best block explains. Clear the sums.

        `moments` has each code's. `origin` is the mean that was taken off the chunks that `watch` was shown.
        """
        factors = self._layout.spread(reciprocal(moments[0].scale))
        shift = moments[0].mean - origin.to(factors)
        explained: list[list[Tensor]] = [[] for _ in moments]
        for block, scatter in zip(self._blocks, self._scatters, strict=True):
            sums = self._sums[..., block]
            factor = factors[block]
            scatter.triu_().add_(scatter.triu(1).mT)
            scatter.baddbmm_(sums.mT, sums * reciprocal(self._counts), alpha=-1).mul_(factor).mul_(factor[:, None])
            sums.addcmul_(self._counts, shift[block], value=-1).mul_(factor)
            for own, type_means, by_block in zip(moments, self._type_means, explained, strict=True):
                cross = _by_half(own.cross[..., block]).baddbmm_(type_means.mT, sums, alpha=-1).mT
                by_block.append(torch.stack([self._explain(scatter, cross, scored) for scored in range(2)]))
            scatter.zero_()
        self._sums.zero_()
        return [
            (torch.stack(by_block).amax(0) * reciprocal(variance)).cpu()
            for by_block, variance in zip(explained, self._variances, strict=True)
        ]

    def _explain(
        self, scatter: Float[Tensor, "half column column"], cross: Float[Tensor, "half column feature"], scored: int
    ) -> Float[Tensor, " feature"]:
        """Return the fall in the `scored` half's squared error, with weights fitted on the other half."""
        ridged = scatter[1 - scored].clone()
        ridged.diagonal().add_(_RIDGE * self._counts[1 - scored].sum() + len(ridged))
        weights = torch.linalg.solve(ridged, cross[1 - scored])
        return torch.addmm(cross[scored], scatter[scored], weights, beta=2, alpha=-1).mul_(weights).sum(0)


def _add_upper_triangle(scatter: Float[Tensor, "column column"], rows: Float[Tensor, "token column"]) -> None:
    """Add rowsᵀ · rows on and above the diagonal. Leaving out the rest saves a CPU two fifths of the time."""
    for panel in cut_spans(len(scatter), _PANEL if rows.is_cpu else len(scatter)):
        scatter[panel, panel.start :] += rows[:, panel].T @ rows[:, panel.start :]


def _by_half(by_fold: Float[Tensor, " fold *rest"]) -> Float[Tensor, " half *rest"]:
    return rearrange(by_fold[:FOLDS], "(half fold) ... -> half fold ...", half=2).sum(1)


def _rank_by_count(tokens: Integer[Tensor, " token"], counted: Bool[Tensor, " token"]) -> Int[Tensor, " token"]:
    """Rank each token's type by how often the `counted` tokens have it. The rarest types share the last rank."""
    types, indices = tokens.unique(return_inverse=True)
    counts = torch.bincount(indices[counted], minlength=len(types))
    return counts.argsort(descending=True, stable=True).argsort()[indices].clamp_max(MOST_TOKEN_TYPES)
