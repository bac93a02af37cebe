"""Reading the code from one checkpoint alone.

The shared code has seen later checkpoints, so it knows things that an early one does not. A regression proposes
features, and least squares on the checkpoint's own decoders sizes them: the regression alone shrinks every
feature towards its mean, so that an ablation would leave much of it in place.
"""

from dataclasses import dataclass, replace

import torch
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.dictionary.autoencoder import SparseAutoencoder
from crosscoders.dictionary.encoder import BATCH, Encoder
from crosscoders.sparse import CsrPattern
from crosscoders.tensors import cut_spans, reciprocal

_RIDGE_PER_DIMENSION = 0.1
_SHRINKAGE = 0.01
_RUNS = 24
_FEATURES_AT_ONCE = 64
_HINGES = (0.0, 0.2, 0.4, 0.6)


@dataclass(frozen=True)
class Readout:
    """â, from centred and scaled activations."""

    encoder: Encoder
    gain: Tensor
    """[feature]: from the encoder's units to the code's."""
    mean: Tensor
    """[feature]: of â."""
    explained: Tensor
    """[feature]: the square of its correlation with the shared code."""

    def __call__(self, activations: Tensor) -> Tensor:
        code = activations.new_zeros(len(activations), len(self.gain))
        for inputs, rows in zip(activations.split(BATCH), code.split(BATCH), strict=True):
            pattern, values = self.encoder(inputs)
            rows[pattern.rows, pattern.columns] = values * self.gain[pattern.columns]
        return code


def fit_readout(activations: Tensor, codes: csr_array, decoders: Tensor, active: int) -> Readout:
    """The regression is fitted on two thirds of the rows, and all else on the rest. `decoders` are scaled too."""
    # Runs of rows are set apart, not single ones, because neighbouring tokens share a document.
    apart = torch.arange(len(activations)) * _RUNS // len(activations) % 3 == 0
    weights = _regress(activations[~apart], codes[(~apart).numpy()])
    activations, codes = activations[apart], codes[apart.numpy()]
    by_feature, choices = csr_array(codes.T), []
    for part in cut_spans(codes.shape[1], _FEATURES_AT_ONCE):
        code = torch.from_numpy(by_feature[part].toarray()).to(weights.device)
        choices.append(_choose_hinges(weights[:, part].T @ activations.T, code))
    hinge, slope = torch.cat(choices).T

    norms = decoders.norm(dim=1)
    gain, centre = reciprocal(norms), torch.from_numpy(codes.mean(axis=0)).to(decoders)
    autoencoder = SparseAutoencoder(
        (weights * slope * norms).T, -hinge * slope * norms, decoders * gain[:, None], -centre @ decoders, 1
    )
    sample = activations[:: -(-len(activations) // BATCH)]
    # Every candidate is kept: a feature that is weak at this checkpoint must still be removable.
    encoder = replace(Encoder.calibrated(autoencoder, [sample], active, _SHRINKAGE, torch.float32), least_value=0)
    sums = torch.zeros(3, len(gain), device=gain.device)
    for span in cut_spans(len(activations), BATCH):
        pattern, values = encoder(activations[span])
        shared = torch.from_numpy(codes[span].toarray()).to(values.device)[pattern.rows, pattern.columns]
        by_column, order = pattern.transposed(len(gain))
        sums += torch.stack([by_column.sums((values * factor)[order]) for factor in (1, values, shared)])
    mean, square, product = sums / len(activations)
    variance = torch.from_numpy(codes.power(2).mean(axis=0)).to(centre) - centre.square()
    explained = (product - mean * centre).clamp_min(0).square() * reciprocal((square - mean.square()) * variance)
    return Readout(encoder, gain, mean * gain, explained)


def _regress(inputs: Tensor, codes: csr_array) -> Tensor:
    """[width, feature] ridge weights."""
    by_feature = csr_array(codes.T).tocoo()
    rows, columns, values = (torch.from_numpy(a).to(inputs.device) for a in (*by_feature.coords, by_feature.data))
    pattern = CsrPattern.of(rows, columns, codes.shape[1])
    cross = pattern.matmul(values, inputs).addr_(pattern.sums(values), inputs.mean(0), alpha=-1)
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_(_RIDGE_PER_DIMENSION * len(gram))
    return torch.cholesky_solve(cross.T.double(), torch.linalg.cholesky(gram)).float()


def _choose_hinges(scores: Tensor, code: Tensor) -> Tensor:
    """[feature, 2]: the hinge and slope with which slope · relu(score − hinge) best follows a [feature, token] code."""
    target = code - code.mean(1, keepdim=True)
    when_firing = torch.linalg.vecdot(scores, code) * reciprocal(code.sum(1))
    candidates = []
    for hinge in -code.mean(1), *(fraction * when_firing for fraction in _HINGES):
        shaped = (scores - hinge[:, None]).relu_()
        covariance = torch.linalg.vecdot(shaped.sub_(shaped.mean(1, keepdim=True)), target).clamp_min(0)
        slope = covariance * reciprocal(shaped.square_().sum(1))
        candidates.append(torch.stack([hinge, slope, slope * covariance], 1))
    table = torch.stack(candidates)
    return table[table[..., 2].argmax(0), torch.arange(len(code), device=code.device), :2]
