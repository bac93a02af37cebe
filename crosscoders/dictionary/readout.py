"""Reading the code from one checkpoint alone.

The shared code has seen later checkpoints, so it knows things that an early one does not. A regression proposes
features, and least squares on the checkpoint's own decoders sizes them: the regression alone shrinks every
feature towards its mean, so that an ablation would leave much of it in place.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.ridge import StreamingRidge
from crosscoders.dictionary.autoencoder import SparseAutoencoder
from crosscoders.dictionary.encoder import Encoder
from crosscoders.footprint import ENCODED_AT_ONCE
from crosscoders.runtime.workspace import Workspace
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
    usual: Float[Tensor, " feature"]
    """This is â's usual value where the feature fires: its mean, weighted by the shared code."""

    def __call__(self, activations: Float[Tensor, "token width"]) -> Float[Tensor, "token feature"]:
        code = activations.new_zeros(len(activations), len(self.gain))
        for inputs, rows in zip(activations.split(ENCODED_AT_ONCE), code.split(ENCODED_AT_ONCE), strict=True):
            pattern, values = self.encoder(inputs)
            rows[pattern.rows, pattern.columns] = values * self.gain[pattern.columns]
        return code


def fit_readout(
    chunks: Iterable[Float[Tensor, "_token width"]],
    codes: csr_array,
    decoders: Float[Tensor, "feature width"],
    active: int,
    workspace: Workspace,
) -> Readout:
    """Learn to read the shared [token, feature] `codes` from one checkpoint's centred and scaled activations.

    The activations arrive in consecutive `chunks`, whose sizes change nothing beyond rounding. `decoders` are that
    checkpoint's, in the scaled space, and `active` is the shared code's number of features on a token. A ridge
    regression of the code on the activations is fitted on two thirds of the rows. The hinges, the threshold and the
    statistics of the result come from the rest.
    """
    # Runs of rows are set apart, not single ones, because neighbouring tokens share a document.
    apart = np.arange(codes.shape[0]) * _RUNS // codes.shape[0] % 3 == 0
    weights, activations = _regress(chunks, codes, apart, decoders.shape[1], workspace)
    codes = codes[apart]
    hinge, slope = _fit_hinges(weights, activations, codes, workspace).T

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
    sample = activations[:: math.ceil(len(activations) / ENCODED_AT_ONCE)].to(workspace.device)
    # Every candidate is kept: a feature that is weak at this checkpoint must still be removable.
    encoder = replace(Encoder.calibrated(autoencoder, [sample], active, _SHRINKAGE, torch.float32), least_value=0)
    mean, explained, usual = _compare_with_code(encoder, activations, codes, code_mean)
    return Readout(encoder, gain, mean * gain, explained, usual * gain)


def _compare_with_code(
    encoder: Encoder, activations: Float[Tensor, "token width"], codes: csr_array, code_mean: Float[Tensor, " feature"]
) -> tuple[Float[Tensor, " feature"], Float[Tensor, " feature"], Float[Tensor, " feature"]]:
    """Return a readout's `mean`, `explained` and `usual`, in the encoder's units."""
    sums = torch.zeros(3, len(code_mean), device=code_mean.device)
    for span in cut_spans(len(activations), ENCODED_AT_ONCE):
        pattern, values = encoder(activations[span].to(code_mean.device))
        shared = torch.from_numpy(codes[span].toarray()).to(values.device)[pattern.rows, pattern.columns]
        by_feature, order = pattern.transposed(len(code_mean))
        sums += torch.stack([by_feature.sums((values * factor)[order]) for factor in (1, values, shared)])
    mean, square, product = sums / len(activations)
    variance = square - mean.square()
    code_variance = torch.from_numpy(codes.power(2).mean(axis=0)).to(code_mean) - code_mean.square()
    covariance = product - mean * code_mean
    explained = covariance.clamp_min(0).square() * reciprocal(variance * code_variance)
    return mean, explained, product * reciprocal(code_mean)


def _regress(
    chunks: Iterable[Float[Tensor, "_token width"]],
    codes: csr_array,
    apart: Bool[np.ndarray, " token"],
    width: int,
    workspace: Workspace,
) -> tuple[Float[Tensor, "width feature"], Float[Tensor, "apart width"]]:
    """Regress the code on the rows that are not set `apart`. Return the weights, and the other rows, maybe on disk."""
    ridge = StreamingRidge(width, codes.shape[1], workspace)
    kept = workspace.zeros(int(apart.sum()), width)
    done = 0
    for chunk in chunks:
        span = slice(done, done + len(chunk))
        ridge.add(chunk[torch.from_numpy(~apart[span])], codes[span][~apart[span]])
        places = slice(int(apart[: span.start].sum()), int(apart[: span.stop].sum()))
        kept[places] = chunk[torch.from_numpy(apart[span])].to(kept.device)
        done = span.stop
    return ridge.solve(_RIDGE_PER_DIMENSION * width), kept


def _fit_hinges(
    weights: Float[Tensor, "width feature"],
    activations: Float[Tensor, "token width"],
    codes: csr_array,
    workspace: Workspace,
) -> Float[Tensor, "feature 2"]:
    """Score the activations with the regression's weights, and return each feature's hinge and slope."""
    device = workspace.device
    scores = workspace.zeros(codes.shape[1], len(activations))
    for span in cut_spans(len(activations), ENCODED_AT_ONCE):
        scores[:, span] = (weights.T @ activations[span].to(device).T).to(scores.device)
    by_feature = csr_array(codes.T)
    choices = []
    for features in cut_spans(codes.shape[1], _FEATURES_AT_ONCE):
        code = torch.from_numpy(by_feature[features].toarray()).to(device)
        choices.append(_choose_hinges(scores[features].to(device), code))
    return torch.cat(choices)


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
