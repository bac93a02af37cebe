"""The hand-written sparse gradients against autograd, on a dense statement of the loss.

With a = (x Eᵀ + e) ⊙ chosen the batch's largest scores, d_k the unit decoders and n_k the firings of feature k,

    loss = ½ Σ_x ‖Σ_k a_xk d_k + bias − x‖²
         + ½ shrinkage · Σ_xk a_xk²
         + crowding · Σ_xk stop(mean(a) · n_k / mean(n)) · a_xk
         + locality / √(components · active) · Σ_xk stop(a_xk) · Σ_c √(‖P_c d_k‖² + ε),

where mean(a) is over the chosen entries and P_c takes a direction to component c's columns. Autograd treats as constant
`chosen` and what is in stop(·), which is crowding's weight and locality's a. The decoders are normalised inside the
loss, so autograd itself projects their gradient on the tangent of the unit sphere.

The encoder's refinement minimises the first two terms over a ≥ 0, for each token apart.
"""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from torch.nn.functional import normalize

from crosscoders.dictionary import encoder, training
from crosscoders.dictionary.autoencoder import SparseAutoencoder, batch_top_k, padded_top_k

TOKENS = 48
FEATURES = 12
RANK = 8
ACTIVE = 3
COMPONENT_WIDTHS = [2, 5, 9]
PARAMETERS = ["encoder", "encoder_bias", "decoder", "decoder_bias"]
RIDGE = 0.3
"""The refinement's shrinkage is large here, so that a mistake in its term shows."""


def random_problem(seed):
    """Return an autoencoder whose first feature never fires, a batch, and each component's rows of a basis."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    autoencoder = SparseAutoencoder(
        encoder=normal(FEATURES, RANK) / RANK**0.5,
        encoder_bias=0.3 * normal(FEATURES),
        decoder=normalize(normal(FEATURES, RANK), dim=1),
        decoder_bias=0.3 * normal(RANK),
        scale=1.0,
    )
    autoencoder.encoder_bias[0] = -100
    bases = torch.linalg.qr(normal(sum(COMPONENT_WIDTHS), RANK)).Q.split(COMPONENT_WIDTHS)
    return autoencoder, normal(TOKENS, RANK), bases


def metrics_of(bases):
    return torch.stack([basis.T @ basis for basis in bases])


def sparse_code(autoencoder, inputs):
    return batch_top_k(autoencoder.scores(inputs, torch.float32), ACTIVE, 0)[:2]


def dense(pattern, values):
    return values.new_zeros(TOKENS, FEATURES).index_put((pattern.rows, pattern.columns), values)


def locality_penalty(decoder, bases):
    """Return each feature's penalty, per unit of its code."""
    norms = [((decoder @ basis.T).square().sum(1) + training._LOCALITY_SMOOTHING).sqrt() for basis in bases]
    return training._LOCALITY / (len(bases) * ACTIVE) ** 0.5 * sum(norms)


def ridge_loss(code, decoder, decoder_bias, inputs, shrinkage):
    """Return each token's squared error and shrinkage."""
    error = code @ decoder + decoder_bias - inputs
    return error.square().sum(1) / 2 + shrinkage * code.square().sum(1) / 2


def dense_loss(parameters, inputs, bases):
    scores = inputs @ parameters["encoder"].T + parameters["encoder_bias"]
    chosen = (scores >= scores.flatten().topk(ACTIVE * TOKENS).values[-1]) & (scores > 0)
    code = scores * chosen
    decoder = normalize(parameters["decoder"], dim=1)
    firings = chosen.sum(0).float()
    crowding = training._CROWDING * code[chosen].mean() * firings / firings.mean()
    return (
        ridge_loss(code, decoder, parameters["decoder_bias"], inputs, training.SHRINKAGE).sum()
        + (crowding.detach() * code).sum()
        + (code.detach() * locality_penalty(decoder, bases)).sum()
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", PARAMETERS)
def test_training_gradients_are_those_of_the_loss(name, seed):
    autoencoder, inputs, bases = random_problem(seed)
    parameters = {name: getattr(autoencoder, name).clone().requires_grad_() for name in PARAMETERS}
    dense_loss(parameters, inputs, bases).backward()

    pattern, values = sparse_code(autoencoder, inputs)
    error = autoencoder.error(inputs, pattern, values)
    locality = training._locality_gradient(autoencoder.decoder, metrics_of(bases), ACTIVE)
    firings = training._set_gradients(autoencoder, inputs, error, pattern, values, locality)

    torch.testing.assert_close(getattr(autoencoder, name).grad, parameters[name].grad, atol=1e-4, rtol=1e-5)
    assert firings.equal((dense(pattern, values) > 0).sum(0))


@pytest.mark.parametrize("case", ["plain", "ties", "few positive", "none positive"])
def test_padding_changes_neither_the_code_nor_its_gradients(case):
    autoencoder, inputs, _ = random_problem(0)
    scores = autoencoder.scores(inputs, torch.float32)
    scores = {"plain": scores, "ties": scores.round(), "few positive": scores - 2, "none positive": scores - 9}[case]
    results = []
    for pattern, values in batch_top_k(scores, ACTIVE, 0)[:2], padded_top_k(scores, ACTIVE):
        error = autoencoder.error(inputs, pattern, values)
        firings = training._set_gradients(autoencoder, inputs, error, pattern, values, autoencoder.encoder)
        results.append([dense(pattern, values), firings, *(getattr(autoencoder, name).grad for name in PARAMETERS)])
    assert len(values) == ACTIVE * TOKENS + 1
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-3)])
def test_the_locality_gradient_is_that_of_its_penalty(dtype, tolerance):
    autoencoder, _, bases = random_problem(0)
    decoder = autoencoder.decoder
    decoder[1] = torch.linalg.svd(bases[0]).Vh[-1]  # the first component has none of it, so only ε keeps this finite
    gradient = training._locality_gradient(decoder, metrics_of(bases).to(dtype), ACTIVE)
    expected = torch.func.grad(lambda decoder: locality_penalty(decoder, bases).sum())(decoder)
    assert gradient.isfinite().all()
    rows = slice(None) if dtype == torch.float32 else slice(2, None)  # in bfloat16, rounding outweighs ε
    torch.testing.assert_close(gradient[rows], expected[rows], atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_refinement_follows_the_gradient_to_the_minimum_on_its_line(seed, monkeypatch):
    autoencoder, inputs, _ = random_problem(seed)
    pattern, values = sparse_code(autoencoder, inputs)
    values[::3] = 0

    def gradient_at(code):
        code = code.clone().requires_grad_()
        ridge_loss(code, autoencoder.decoder, autoencoder.decoder_bias, inputs, RIDGE).sum().backward()
        return code.grad

    start = dense(pattern, values)
    gradient = gradient_at(start) * dense(pattern, torch.ones_like(values))
    blocked = (start == 0) & (gradient > 0)
    direction = -gradient * ~blocked
    # The loss is quadratic, so its slope along the line is linear, and two slopes say where it is 0.
    slope_at_0 = (gradient_at(start) * direction).sum(1, keepdim=True)
    slope_at_1 = (gradient_at(start + direction) * direction).sum(1, keepdim=True)
    minimum = start + (slope_at_0 / (slope_at_0 - slope_at_1)).nan_to_num() * direction
    assert blocked.any()
    assert (direction[start == 0] > 0).any()
    assert (minimum < 0).any()

    monkeypatch.setattr(encoder, "_REFINEMENTS", 1)
    refined = encoder._refine(autoencoder, RIDGE, inputs, pattern, values)
    torch.testing.assert_close(dense(pattern, refined), minimum.clamp_min(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_refinement_approaches_the_non_negative_ridge_solution(seed, monkeypatch):
    autoencoder, inputs, _ = random_problem(seed)
    pattern, values = sparse_code(autoencoder, inputs)
    solution = torch.zeros_like(values)
    for token in pattern.rows.unique():
        entries = pattern.rows == token
        count = int(entries.sum())
        design = np.vstack([autoencoder.decoder[pattern.columns[entries]].T, RIDGE**0.5 * np.eye(count)])
        target = np.concatenate([inputs[token] - autoencoder.decoder_bias, np.zeros(count)])
        solution[entries] = torch.from_numpy(nnls(design, target)[0]).float()
    assert (solution == 0).any()

    refined = encoder._refine(autoencoder, RIDGE, inputs, pattern, values)
    assert (refined - solution).norm() < 0.05 * (values - solution).norm()
    monkeypatch.setattr(encoder, "_REFINEMENTS", 100)
    converged = encoder._refine(autoencoder, RIDGE, inputs, pattern, values)
    torch.testing.assert_close(converged, solution, atol=1e-4, rtol=0)
