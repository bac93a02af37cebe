from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crosscoders import Layout
from crosscoders.chain import filter_chain, smooth_chain
from crosscoders.evidence import StrengthDensity
from crosscoders.presence import infer_presence
from crosscoders.prior import MaskModel
from crosscoders.strength import Strength

CPU = torch.device("cpu")
LAYOUT = Layout.of({f"L{layer}.H{head}": 1 for layer in range(4) for head in range(4)})


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 6), st.floats(0.01, 0.99), st.integers(0, 99))
def test_forward_backward_equals_enumeration(steps, prevalence, seed):
    rng = np.random.default_rng(seed)
    evidence, keep = 3 * rng.standard_normal(steps), rng.random(steps - 1)
    paths = np.array(list(product([0, 1], repeat=steps)))
    fresh = np.where(paths, prevalence, 1 - prevalence)
    moves = keep * (paths[:, 1:] == paths[:, :-1]) + (1 - keep) * fresh[:, 1:]
    weights = fresh[:, 0] * moves.prod(1) * np.exp(paths @ evidence)
    arguments = torch.tensor(evidence), torch.tensor(keep), torch.tensor(prevalence, dtype=torch.float64)
    assert float(filter_chain(*arguments).log_likelihood) == pytest.approx(np.log(weights.sum()))
    np.testing.assert_allclose(smooth_chain(*arguments).probability, weights @ paths / weights.sum())


def test_the_chain_keeps_prevalence_and_one_interval_equals_two_halves():
    prevalence = torch.tensor(0.2)
    assert smooth_chain(torch.zeros(3), torch.tensor([0.3, 0.9]), prevalence).probability.allclose(prevalence)
    whole = filter_chain(torch.tensor([2.0, -1]), torch.tensor([0.49]), prevalence)
    halves = filter_chain(torch.tensor([2.0, 0, -1]), torch.tensor([0.7, 0.7]), prevalence)
    torch.testing.assert_close(whole.odds[-1], halves.odds[-1])


def draw_masks(rng, intervals, features=600, concentration=3.0, rate=0.2):
    shared = rng.beta(2, 5, features)
    prevalence = rng.beta(concentration * shared, concentration * (1 - shared), (4, features)).repeat(4, 0)
    mask = rng.random((len(intervals) + 1, 16, features)) < prevalence
    for step, interval in enumerate(intervals / intervals.mean()):
        mask[step + 1] = np.where(rng.random((16, features)) < np.exp(-rate * interval), mask[step], mask[step + 1])
    return mask


def test_hyperparameters_are_learned_and_presence_is_calibrated():
    rng, intervals = np.random.default_rng(0), np.array([1.0, 1, 2, 4, 1, 1, 3, 2, 1])
    mask = draw_masks(rng, intervals)
    evidence = torch.tensor(2 * (2 * mask + rng.standard_normal(mask.shape)) - 2).float()
    model = MaskModel(LAYOUT, torch.tensor(intervals), CPU)
    (prior, hierarchical), (_, flat) = model.learn(evidence), model.learn(evidence, hierarchy=False)
    assert prior.a / (prior.a + prior.b) == pytest.approx(2 / 7, rel=0.1)
    assert prior.concentration["head"] == pytest.approx(3, rel=0.3)
    assert prior.rate == pytest.approx(0.2, rel=0.25)
    assert hierarchical > flat

    presence = model.smooth(evidence, prior).numpy().ravel()
    bins = np.array_split((presence - mask.ravel())[presence.argsort()], 20)
    assert np.mean([abs(each.mean()) for each in bins]) < 0.01
    alone = torch.sigmoid(evidence + np.log(2 / 5)).numpy().ravel()
    assert np.mean((presence - mask.ravel()) ** 2) < 0.6 * np.mean((alone - mask.ravel()) ** 2)


def test_evidence_grows_with_distance_from_the_threshold_and_with_precision():
    true = torch.randn(5000, generator=torch.Generator().manual_seed(0)).exp()
    density = StrengthDensity.fit(true, torch.full_like(true, 0.1), torch.Generator())
    values = torch.tensor([-0.3, 0.5, 0.9, 1.1, 2.0, 500.0])
    sharp, vague = (density.evidence(values, torch.full_like(values, error)).log_ratio for error in (0.1, 1000.0))
    assert (sharp.diff() >= 0).all()
    assert torch.equal(sharp > 0, values > 1)
    assert vague.abs().max() < 0.01


def presence_of(mask, exposure, noise, gap):
    strength = Strength(*(torch.tensor(each).float() for each in (0.5 + mask + noise, np.full(mask.shape, 0.4), gap)))
    return infer_presence(strength, 1.0, LAYOUT, torch.tensor(exposure), True, torch.Generator(), CPU)


def test_errors_that_recur_over_time_are_discounted():
    rng = np.random.default_rng(0)
    mask = draw_masks(rng, np.ones(11), features=128)
    fresh, recurring = 0.4 * rng.standard_normal((2, *mask.shape)), 0.4 * rng.standard_normal((2, 1, 16, 128))
    clock = np.arange(12.0)
    assert presence_of(mask, clock, *fresh).power > presence_of(mask, clock, *recurring.repeat(12, 1)).power


def test_the_clock_is_warped_when_early_training_changes_more():
    rng, clock = np.random.default_rng(0), np.arange(10.0) ** 2
    for warp in 1.0, 0.5:
        mask = draw_masks(rng, np.diff(clock**warp), features=128)
        assert presence_of(mask, clock, *0.4 * rng.standard_normal((2, *mask.shape))).warp == warp


def test_small_precise_crossings_are_not_smoothed_away():
    rng = np.random.default_rng(0)
    true = np.exp(1.5 * rng.standard_normal((16, 256)) - 1.5 + 0.15 * rng.standard_normal((2, 16, 256)))
    noise, gap = 0.06 * true * rng.standard_normal((2, *true.shape))
    strength = Strength(*(torch.tensor(each).float() for each in (true + noise, 0.06 * true, gap)))
    presence = infer_presence(strength, 1.0, LAYOUT, torch.arange(2.0), True, torch.Generator(), CPU)
    found, real = (np.diff(mask, axis=0).sum() for mask in (presence.probability.numpy() > 0.5, true >= 1))
    assert found == pytest.approx(real, rel=0.25)
