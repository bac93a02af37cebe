"""Reading the code from one checkpoint alone.

The shared code has seen later checkpoints, so it knows things that an early one does not. A regression proposes
features, and least squares on the checkpoint's own decoders sizes them: the regression alone shrinks every
feature towards its mean, so that an ablation would leave much of it in place.
"""

import math
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.dictionary.autoencoder import SparseAutoencoder
from crosscoders.dictionary.encoder import BATCH, Encoder
from crosscoders.sparse import CsrPattern
from crosscoders.tensors import cut_spans, reciprocal

_RIDGE_PER_DIMENSION = 0.1
"""The regression's penalty grows with the width, as its room to overfit does. More would blur what it proposes."""
_SHRINKAGE = 0.01
"""This penalty on Σa² steadies the sizes of nearly parallel features. More would leave more of an ablated one."""
_RUNS = 24
"""The rows are cut into this many runs. More would mix the text better, and split more documents."""
_FEATURES_AT_ONCE = 64
"""This bounds the dense [feature, token] arrays on which hinges are tried."""
_HINGES = (0.0, 0.2, 0.4, 0.6)
"""These shares of a feature's usual score where it fires are tried. A higher one trades weak firings for silence."""


@dataclass(frozen=True)
class Readout:
    """A readout gives â, an estimate of the shared code, from one checkpoint's centred and scaled activations."""

    encoder: Encoder
    gain: Float[Tensor, " feature"]
    """It converts the encoder's units to the code's."""
    mean: Float[Tensor, " feature"]
    """This is the mean of â."""
    explained: Float[Tensor, " feature"]
    """This is the square of â's correlation with the shared code, and 0 where that is negative."""

    def __call__(self, activations: Float[Tensor, "token width"]) -> Float[Tensor, "token feature"]:
        code = activations.new_zeros(len(activations), len(self.gain))
        for inputs, rows in zip(activations.split(BATCH), code.split(BATCH), strict=True):
            pattern, values = self.encoder(inputs)
            rows[pattern.rows, pattern.columns] = values * self.gain[pattern.columns]
        return code


def fit_readout(
    activations: Float[Tensor, "token width"], codes: csr_array, decoders: Float[Tensor, "feature width"], active: int
) -> Readout:
    """Learn to read the shared [token, feature] `codes` from one checkpoint's centred and scaled `activations`.

    `decoders` are that checkpoint's, in the scaled space, and `active` is the shared code's number of features on a
    token. A ridge regression of the code on the activations is fitted on two thirds of the rows. The hinges, the
    threshold and the statistics of the result come from the rest.
    """
    # Runs of rows are set apart, not single ones, because neighbouring tokens share a document.
    apart = torch.arange(len(activations)) * _RUNS // len(activations) % 3 == 0
    weights = _regress(activations[~apart], codes[(~apart).numpy()])
    activations, codes = activations[apart], codes[apart.numpy()]
    by_feature = csr_array(codes.T)
    choices = []
    for features in cut_spans(codes.shape[1], _FEATURES_AT_ONCE):
        code = torch.from_numpy(by_feature[features].toarray()).to(weights.device)
        choices.append(_choose_hinges(weights[:, features].T @ activations.T, code))
    hinge, slope = torch.cat(choices).T

    norms = decoders.norm(dim=1)
    gain = reciprocal(norms)
    code_mean = torch.from_numpy(codes.mean(axis=0)).to(decoders)
    autoencoder = SparseAutoencoder(
        encoder=(weights * slope * norms).T,
        encoder_bias=-hinge * slope * norms,
        decoder=decoders * gain[:, None],
        decoder_bias=-code_mean @ decoders,
        scale=1,
    )
    sample = activations[:: math.ceil(len(activations) / BATCH)]
    # Every candidate is kept: a feature that is weak at this checkpoint must still be removable.
    encoder = replace(Encoder.calibrated(autoencoder, [sample], active, _SHRINKAGE, torch.float32), least_value=0)
    mean, explained = _compare_with_code(encoder, activations, codes, code_mean)
    return Readout(encoder, gain, mean * gain, explained)


def _compare_with_code(
    encoder: Encoder, activations: Float[Tensor, "token width"], codes: csr_array, code_mean: Float[Tensor, " feature"]
) -> tuple[Float[Tensor, " feature"], Float[Tensor, " feature"]]:
    """Return the mean of the encoder's values, and the share of the shared code's variance that they explain."""
    sums = torch.zeros(3, len(code_mean), device=code_mean.device)
    for span in cut_spans(len(activations), BATCH):
        pattern, values = encoder(activations[span])
        shared = torch.from_numpy(codes[span].toarray()).to(values.device)[pattern.rows, pattern.columns]
        by_feature, order = pattern.transposed(len(code_mean))
        sums += torch.stack([by_feature.sums((values * factor)[order]) for factor in (1, values, shared)])
    mean, square, product = sums / len(activations)
    variance = square - mean.square()
    code_variance = torch.from_numpy(codes.power(2).mean(axis=0)).to(code_mean) - code_mean.square()
    covariance = product - mean * code_mean
    return mean, covariance.clamp_min(0).square() * reciprocal(variance * code_variance)


def _regress(inputs: Float[Tensor, "token width"], codes: csr_array) -> Float[Tensor, "width feature"]:
    """Return the weights of a ridge regression of the centred code on the inputs."""
    entries = csr_array(codes.T).tocoo()
    rows, columns, values = (torch.from_numpy(array).to(inputs.device) for array in (*entries.coords, entries.data))
    pattern = CsrPattern.of(rows, columns, codes.shape[1])
    cross = pattern.matmul(values, inputs).addr_(pattern.sums(values), inputs.mean(0), alpha=-1)
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_(_RIDGE_PER_DIMENSION * len(gram))
    return torch.cholesky_solve(cross.T.double(), torch.linalg.cholesky(gram)).float()


def _choose_hinges(
    scores: Float[Tensor, "feature token"], code: Float[Tensor, "feature token"]
) -> Float[Tensor, "feature 2"]:
    """Return the hinge and slope with which slope · relu(score − hinge) explains most of each feature's variance."""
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
