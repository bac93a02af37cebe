"""Reading the code from one checkpoint alone.

The shared code has seen later checkpoints, so it knows things that an early one does not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from crosscoders.survey import reciprocal

_RIDGE_PER_DIMENSION = 0.1
_RUNS = 24
_HINGES = (-2.0, 0.0, 0.15, 0.3, 0.45, 0.6)


@dataclass(frozen=True)
class Readout:
    """â − its mean = gain · relu(r @ weights − hinge) − mean, for centred and scaled activations r."""

    weights: Tensor
    hinge: Tensor
    gain: Tensor
    mean: Tensor
    explained: Tensor
    """[feature]: the share of the code's variance that the readout explains."""

    def __call__(self, activations: Tensor) -> Tensor:
        return (activations @ self.weights - self.hinge).relu_() * self.gain - self.mean


def fit_readout(activations: Tensor, codes: Tensor) -> Readout:
    """A ridge regression on two thirds of the rows; then each feature's hinge and gain on the rest."""
    # Runs of rows are set apart, not single ones, because neighbouring tokens share a document.
    apart = torch.arange(len(codes), device=codes.device) * _RUNS // len(codes) % 3 == 0
    centred = codes - codes.mean(0)
    inputs = activations[~apart]
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_(_RIDGE_PER_DIMENSION * len(gram))
    weights = torch.cholesky_solve((inputs.T @ centred[~apart]).double(), torch.linalg.cholesky(gram)).float()

    scores, codes = activations[apart] @ weights, codes[apart]
    target = codes - codes.mean(0)
    when_firing = (scores * codes).sum(0) * reciprocal(codes.sum(0))
    candidates = []
    for fraction in _HINGES:
        shaped = (scores - fraction * when_firing).relu_()
        mean = shaped.mean(0)
        covariance = (shaped.sub_(mean) * target).sum(0).clamp_min(0)
        gain = covariance * reciprocal(shaped.square_().sum(0))
        explained = gain * covariance * reciprocal(target.square().sum(0))
        candidates.append(torch.stack([fraction * when_firing, gain, gain * mean, explained]))
    table = torch.stack(candidates)
    best = table[:, -1].argmax(0)
    return Readout(weights, *table[best, :, torch.arange(len(best), device=best.device)].T)
