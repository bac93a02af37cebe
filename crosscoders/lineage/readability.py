"""How much of each feature a checkpoint's activations give, beyond what the token's identity does.

A randomly initialised model already carries token identity. So activations and code are both centred within each
token type, and a ridge regression from one half of the documents is scored on the other. Wide activations are read
a block at a time, which bounds the memory.
"""

import math

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int, Integer
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import FOLDS, is_training
from crosscoders.runtime.workspace import Workspace
from crosscoders.sparse import CsrPattern
from crosscoders.strength.moments import LatentMoments, Moments
from crosscoders.tensors import cut_spans, reciprocal

_MOST_TOKEN_TYPES = 8192
"""This many of the commonest token types are told apart. Each costs a row of sums as wide as the activations."""
_WIDEST_BLOCK = 4096
"""Memory grows with the square of a block's width, while narrower blocks miss what is spread over several."""
_RIDGE = 0.01
"""The ridge per token, on activations of unit variance. More would overfit less, and miss fainter directions."""


class Readability:
    """Measures one checkpoint after another: show every span of one to `watch`, and then call `measure`.

    `values` is the code, and `tokens` gives each token's type. Without it all tokens are of one type.
    """

    def __init__(
        self,
        latent_moments: LatentMoments,
        values: csr_array,
        folds: Integer[Tensor, " token"],
        tokens: Integer[Tensor, " token"] | None,
        workspace: Workspace,
    ) -> None:
        device = workspace.device
        self._layout = latent_moments.source.layout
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
        code_sums = torch.from_numpy((members @ values).toarray())
        code_sums = rearrange(code_sums, "(half type) feature -> half type feature", half=2).to(device)
        self._type_means = (code_sums - self._counts * latent_moments.mean) * reciprocal(self._counts)
        self._variance = _by_half(latent_moments.gram.diagonal(dim1=1, dim2=2))

        width = self._layout.width
        self._blocks = cut_spans(width, math.ceil(width / math.ceil(width / _WIDEST_BLOCK)))
        sizes = [block.stop - block.start for block in self._blocks]
        self._scatters = [torch.zeros(2, size, size, device=device) for size in sizes]
        self._sums = torch.zeros(2, types, width, device=device)

    def watch(self, span: slice, chunk: Float[Tensor, "token width"]) -> None:
        """Add a span's activations to the sums. `chunk` has had the mean in `ActivationStats` taken off."""
        for half in range(2):
            rows = (self._halves[span] == half).nonzero()[:, 0]
            if len(rows):
                types, order = self._types[span][rows].to(chunk.device).sort(stable=True)
                rows = rows.to(chunk.device)[order]
                rows_by_type = CsrPattern.of(types, rows, self._sums.shape[1])
                self._sums[half] += rows_by_type.matmul(chunk.new_ones(len(rows)), chunk)
                rounded = chunk.to(self._fast_type)[rows]
                for block, scatter in zip(self._blocks, self._scatters, strict=True):
                    scatter[half] += rounded[:, block].T @ rounded[:, block]

    def measure(self, moments: Moments, origin: Float[Tensor, " width"]) -> Float[Tensor, "half feature"]:
        """Return the share of each feature's variance that the best block explains, and clear the sums.

        `origin` is the mean that was taken off the chunks that `watch` was shown.
        """
        factors = self._layout.spread(reciprocal(moments.scale))
        shift = moments.mean - origin.to(moments.mean)
        explained = []
        for block, scatter in zip(self._blocks, self._scatters, strict=True):
            sums = self._sums[..., block]
            factor = factors[block]
            scatter.baddbmm_(sums.mT, sums * reciprocal(self._counts), alpha=-1).mul_(factor).mul_(factor[:, None])
            centred = (sums - self._counts * shift[block]).mul_(factor)
            cross = (_by_half(moments.cross[..., block]) - self._type_means.mT @ centred).mT
            explained.append(torch.stack([self._explain(scatter, cross, scored) for scored in range(2)]))
            scatter.zero_()
        self._sums.zero_()
        return (torch.stack(explained).amax(0) * reciprocal(self._variance)).cpu()

    def _explain(
        self, scatter: Float[Tensor, "half column column"], cross: Float[Tensor, "half column feature"], scored: int
    ) -> Float[Tensor, " feature"]:
        """Return the fall in the `scored` half's squared error, with weights fitted on the other half."""
        ridged = scatter[1 - scored].clone()
        ridged.diagonal().add_(_RIDGE * self._counts[1 - scored].sum() + len(ridged))
        weights = torch.linalg.solve(ridged, cross[1 - scored])
        return (weights * (2 * cross[scored] - scatter[scored] @ weights)).sum(0)


def _by_half(by_fold: Float[Tensor, " fold *rest"]) -> Float[Tensor, " half *rest"]:
    return rearrange(by_fold[:FOLDS], "(half fold) ... -> half fold ...", half=2).sum(1)


def _rank_by_count(tokens: Integer[Tensor, " token"], counted: Bool[Tensor, " token"]) -> Int[Tensor, " token"]:
    """Rank each token's type by how often the `counted` tokens have it. The rarest types share the last rank."""
    types, indices = tokens.unique(return_inverse=True)
    counts = torch.bincount(indices[counted], minlength=len(types))
    return counts.argsort(descending=True, stable=True).argsort()[indices].clamp_max(_MOST_TOKEN_TYPES)
