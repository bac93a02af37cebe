"""The batch top-k sparse autoencoder that works on the sketch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from crosscoders.sparse import CsrPattern, places_above


@dataclass(frozen=True)
class SparseAutoencoder:
    """A dictionary in the sketch's space, which it first divides by `scale`."""

    encoder: Tensor
    encoder_bias: Tensor
    decoder: Tensor
    decoder_bias: Tensor
    scale: float

    def scores(self, inputs: Tensor, fast: torch.dtype) -> Tensor:
        return (inputs.to(fast) @ self.encoder.to(fast).T).float().add_(self.encoder_bias)

    def error(self, inputs: Tensor, pattern: CsrPattern, values: Tensor) -> Tensor:
        return pattern.matmul(values, self.decoder).add_(self.decoder_bias).sub_(inputs)


def batch_top_k(scores: Tensor, active: int, hint: float) -> tuple[CsrPattern, Tensor, float]:
    """The batch's largest positive scores. The last batch's threshold spares sorting nearly all of them."""
    wanted, places = active * len(scores), places_above(scores, 0.9 * hint)
    if len(places) < wanted:
        places = places_above(scores, 0)
    values, threshold = scores.flatten().index_select(0, places), 0.0
    if len(places) > wanted:
        threshold = float(values.kthvalue(len(places) - wanted).values)
        kept = places_above(values, threshold)
        places, values = places.index_select(0, kept), values.index_select(0, kept)
    return CsrPattern.at(places, scores.shape), values, threshold
