"""A JumpReLU encoder for one component, taught by the shared code.

The code reads every component at several checkpoints, so no encoder of one component equals it. With p = x W + b and
â = p where p is above a threshold, this one minimises, for fixed decoders v,

    ‖Σ_k â_k v_k + bias − x‖² + Σ_k ‖v_k‖² · (p_k − a_k)²,

where a term of the last sum is dropped if the feature does not fire and p_k is below 0.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.tensors import reciprocal

_STEPS, _BATCH, _LEARNING_RATE = 800, 1024, 0.5
"""Adam's first rate is this over √width, in units of a feature's usual value. It falls to 0."""
_THRESHOLD = 0.1
"""A feature fires above this share of its usual value. A higher one is sparser, and reconstructs less."""
_RIDGE = 1e-2
"""This share of the mean variance is added before the inputs are whitened."""


class JumpReLU(NamedTuple):
    encoder: Float[Tensor, "width feature"]
    encoder_bias: Float[Tensor, " feature"]
    threshold: Float[Tensor, " feature"]
    decoders: Float[Tensor, "feature width"]
    bias: Float[Tensor, " width"]

    def encode(self, inputs: Float[Tensor, "token width"]) -> Float[Tensor, "token feature"]:
        scores = inputs @ self.encoder + self.encoder_bias
        return scores * (scores > self.threshold)

    def decode(self, code: Float[Tensor, "token feature"]) -> Float[Tensor, "token width"]:
        return code @ self.decoders + self.bias


@torch.enable_grad()
def distil(
    inputs: Float[Tensor, "token width"], codes: csr_array, decoders: Float[Tensor, "feature width"], seed: int
) -> JumpReLU:
    """Learn the encoder from the [token, feature] `codes` of these inputs. A feature with no decoder never fires."""
    held = decoders.any(1).nonzero()[:, 0]
    codes = codes[:, held.cpu().numpy()]
    sums, squares = (torch.from_numpy(each.sum(axis=0)).to(inputs) for each in (codes, codes.power(2)))
    usual = squares * reciprocal(sums)
    writes, mean = decoders[held] * usual[:, None], inputs.mean(0)
    covariance = torch.atleast_2d(inputs.T.cov())
    variances, axes = torch.linalg.eigh(covariance.double())
    whitening = (axes / (variances.clamp_min(0) + _RIDGE * variances.mean() + 1e-30).sqrt()).float()
    whitened, sizes = (inputs - mean) @ whitening, writes.square().sum(1)

    weights, offsets = inputs.new_zeros(len(mean), len(held)), inputs.new_zeros(len(held))
    shift = inputs.new_zeros(len(mean))
    start = mean - sums / len(inputs) @ decoders[held]
    spread, generator = covariance.diagonal().mean().sqrt(), torch.Generator().manual_seed(seed)
    optimiser = torch.optim.Adam([each.requires_grad_() for each in (weights, offsets, shift)], eps=1e-20)
    for step in range(_STEPS):
        rows = torch.randint(len(inputs), (_BATCH,), generator=generator)
        target = torch.from_numpy(codes[rows.numpy()].toarray()).to(inputs) * reciprocal(usual)
        scores = torch.addmm(offsets, whitened[rows], weights)
        error = (scores * (scores > _THRESHOLD)) @ writes + start + spread * shift - inputs[rows]
        missed = torch.where(target > 0, scores - target, scores.relu())
        optimiser.zero_grad()
        (error.square().sum() + missed.square().sum(0) @ sizes).backward()
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEPS) / len(mean) ** 0.5
        optimiser.step()

    encoder, (encoder_bias, threshold) = torch.zeros_like(decoders.T), decoders.new_zeros(2, len(decoders))
    encoder[:, held] = whitening @ weights.detach() * usual
    encoder_bias[held] = offsets.detach() * usual - mean @ encoder[:, held]
    threshold[held] = _THRESHOLD * usual
    return JumpReLU(encoder, encoder_bias, threshold, decoders, start + spread * shift.detach())
