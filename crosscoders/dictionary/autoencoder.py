"""The batch top-k sparse autoencoder that works on the sketch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.sparse import CsrPattern, kth_largest, places_above

_HINT_MARGIN = 0.9
"""The search starts at this share of the hint. Lower sorts more scores, and higher must more often start again."""


@dataclass(frozen=True)
class SparseAutoencoder:
    """An input x is scored as encoder · x + encoder_bias, and rebuilt from its code a as a · decoder + decoder_bias.

    The caller divides the inputs by `scale` first. They are the sketch or, in a readout, one checkpoint's activations.
    """

    encoder: Float[Tensor, "feature rank"]
    encoder_bias: Float[Tensor, " feature"]
    decoder: Float[Tensor, "feature rank"]
    decoder_bias: Float[Tensor, " rank"]
    scale: float

    def scores(self, inputs: Float[Tensor, "token rank"], fast: torch.dtype) -> Float[Tensor, "token feature"]:
        """Return float32 scores, from a product that is taken in the type `fast`."""
        return (inputs.to(fast) @ self.encoder.to(fast).T).float().add_(self.encoder_bias)

    def error(
        self, inputs: Float[Tensor, "token rank"], pattern: CsrPattern, values: Float[Tensor, " entry"]
    ) -> Float[Tensor, "token rank"]:
        """Return the reconstruction from a sparse code, less the inputs."""
        return pattern.matmul(values, self.decoder).add_(self.decoder_bias).sub_(inputs)


class TopK(NamedTuple):
    """This sparse [token, feature] code holds the scores that are above `threshold`."""

    pattern: CsrPattern
    values: Float[Tensor, " entry"]
    threshold: float


def batch_top_k(scores: Float[Tensor, "token feature"], active: float, hint: float) -> TopK:
    """Keep the batch's largest positive scores, at most `active` for a token on average.

    `hint` is the last batch's threshold, or 0. It spares sorting nearly all of the scores.
    """
    wanted = round(active * len(scores))
    places = places_above(scores, _HINT_MARGIN * hint)
    if len(places) < wanted:
        places = places_above(scores, 0)
    values = scores.flatten().index_select(0, places)
    threshold = 0.0
    if len(places) > wanted:
        threshold = kth_largest(values, wanted + 1)
        kept = places_above(values, threshold)
        places = places.index_select(0, kept)
        values = values.index_select(0, kept)
    return TopK(CsrPattern.at(places, scores.shape), values, threshold)


def padded_top_k(scores: Float[Tensor, "token feature"], active: float) -> tuple[CsrPattern, Float[Tensor, " entry"]]:
    """Give the code of `batch_top_k`, with further entries of 0.

    The number of entries is then known beforehand, so the host need not wait for a GPU to count them.
    """
    largest, places = scores.flatten().topk(round(active * len(scores)) + 1, sorted=False)
    places, order = places.sort()
    values = largest.where(largest > largest.min().clamp_min(0), 0)
    return CsrPattern.at(places, scores.shape), values.index_select(0, order)
