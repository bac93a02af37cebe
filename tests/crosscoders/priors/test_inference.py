"""Chains, and inference over whole masks."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from crosscoders import Layout
from crosscoders.priors import (
    DependentBuffet,
    Family,
    Finite,
    MarkovBuffet,
    MaskModel,
    Prior,
    Refresh,
    Setting,
    StickBreaking,
    Sticky,
    learn_prior,
)
from crosscoders.priors.coupled import CoupledModel

ONE = Layout.of({"L0.H0": 1})
LAYOUT = Layout.of({f"L{layer}.{kind}{index}": 1 for layer in range(3) for kind in ("H", "MLP") for index in range(4)})
ALL_DYNAMICS = [Refresh(0.2, 0.5), MarkovBuffet(), DependentBuffet(0.1, 0.5), Sticky(3, upstream=1, layer=-1)]
by_name = pytest.mark.parametrize("dynamics", ALL_DYNAMICS, ids=lambda dynamics: dynamics.name)


def column(values):
    return torch.tensor(values, dtype=torch.float64).view(-1, 1, 1)


def passes(dynamics, intervals, prevalence, rate, evidence):
    """Return the log likelihood, and the filtered and smoothed probabilities, at the first point."""
    ratio = column(evidence).exp()
    chain = dynamics.chain(Setting(ONE, intervals), column(prevalence), column(rate), ratio)
    filtered = [on[0].item() for on, _ in chain.filter(ratio)]
    smoothed = [on[0].item() for on in chain.backward(ratio)]
    return chain.log_likelihood(ratio)[0].item(), filtered, smoothed[::-1]


def assert_enumerated(computed, on, weights, evidence):
    """Compare `passes` with sums over every path, whose [path, step] states and prior weights are given."""
    so_far = weights[:, None] * np.exp((on * evidence).cumsum(1))
    expected = (
        np.log(so_far[:, -1].sum()),
        (so_far * on).sum(0) / so_far.sum(0),
        so_far[:, -1] @ on / so_far[:, -1].sum(),
    )
    for actual, wanted in zip(computed, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-7)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 6), st.floats(0.01, 0.6), st.integers(0, 99), st.sampled_from(["refresh", "markov", "sticky"]))
def test_forward_backward_equals_enumeration(steps, prevalence, seed, kind):
    rng = np.random.default_rng(seed)
    rate = 0.3
    evidence = 3 * rng.standard_normal(steps)
    intervals = rng.integers(1, 4, steps - 1)
    dynamics, turn_on, stay = {
        "refresh": (Refresh(), prevalence * -np.expm1(-rate), 1 + (1 - prevalence) * np.expm1(-rate)),
        "markov": (MarkovBuffet(), prevalence, np.exp(-rate)),
        "sticky": (Sticky(2), prevalence, 1 / (1 + np.exp(-2) * (1 - prevalence) / prevalence)),
    }[kind]
    paths = np.array(list(product([0, 1], repeat=steps)))
    weights = np.where(paths[:, 0], prevalence, 1 - prevalence)
    for step, interval in enumerate(intervals):
        matrix = np.linalg.matrix_power([[1 - turn_on, turn_on], [1 - stay, stay]], interval)
        weights = weights * matrix[paths[:, step], paths[:, step + 1]]
    assert_enumerated(passes(dynamics, intervals.tolist(), [prevalence], [rate], evidence), paths, weights, evidence)


def test_the_latent_chain_equals_enumeration_and_has_the_processs_persistence():
    evidence = np.array([1.0, -2, 0.5, 3])
    intervals = [1, 0.5, 2]
    prevalences = [0.2, 0.05, 0.5]
    dynamics = DependentBuffet()
    chain = dynamics.chain(Setting(ONE, intervals), column(prevalences), column([0.3] * 3), column(evidence))
    paths = np.array(list(product(range(4), repeat=4)))
    weights = np.array([0.05, 0.15, 0.3, 0.5])[paths[:, 0]]
    for step in range(3):
        weights = weights * chain.transition(step)[0].numpy()[paths[:, step], paths[:, step + 1]]
    assert_enumerated(passes(dynamics, intervals, prevalences, [0.3] * 3, evidence), paths < 2, weights, evidence)
    _, (_, kept), _ = passes(dynamics, [1], prevalences, [-np.log(0.9)] * 3, [30, 0])
    assert kept == pytest.approx(0.75, abs=0.005)


def test_the_refresh_chain_keeps_prevalence_and_one_interval_equals_two_halves():
    np.testing.assert_allclose(passes(Refresh(), [0.3, 5], [0.2], [0.4], [0, 0, 0])[1:], 0.2)
    whole, halves = passes(Refresh(), [2], [0.2], [0.4], [2, -1]), passes(Refresh(), [1, 1], [0.2], [0.4], [2, 0, -1])
    np.testing.assert_allclose([whole[0], *whole[2]], [halves[0], *halves[2][::2]])


def drawn(prior, intervals, seed=0):
    """Draw a mask, and evidence from measurements two standard errors from off to on."""
    rng = np.random.default_rng(seed)
    setting = Setting(LAYOUT, intervals)
    mask = prior.sample(setting, rng)
    return setting, mask, (2 * (2 * mask + torch.from_numpy(rng.standard_normal(mask.shape))) - 2).float()


def calibration_error(probability, mask):
    misses = (probability - mask.float()).flatten()[probability.flatten().argsort()]
    return np.mean([abs(part.mean()) for part in misses.tensor_split(20)])


def test_hyperparameters_are_recovered_and_presence_is_calibrated():
    prior = Prior(Finite(1000, 300, b=2), {"head": 2, "mlp": 5}, Refresh(0.2, 0.5))
    setting, mask, evidence = drawn(prior, [0.5, 0.5, 1, 2, 0.5, 1, 1.5, 1, 1] * 2)
    (learned, hierarchical), (_, flat) = (
        learn_prior(Family("finite", hierarchy, "refresh").guess(LAYOUT, 1000), setting, evidence)
        for hierarchy in (True, False)
    )
    assert (learned.allocation.mass, learned.dynamics.rate) == pytest.approx((300, 0.2), rel=0.2)
    assert learned.concentration == pytest.approx(prior.concentration, rel=0.2)
    assert hierarchical > flat
    model = MaskModel(learned, setting)
    presence = model.smooth(evidence).probability
    assert calibration_error(presence, mask) < 0.01
    alone = torch.sigmoid(evidence + np.log(3 / 10))
    assert (presence - mask.float()).square().mean() < 0.6 * (alone - mask.float()).square().mean()
    thinned = (model.smooth(evidence, exact=False).probability - presence).abs()
    assert thinned.mean() < 0.003
    assert thinned.max() < 0.2


@by_name
def test_each_dynamics_is_the_best_account_of_its_own_masks(dynamics):
    setting, mask, evidence = drawn(Prior(StickBreaking(100, 30), {"head": 4, "mlp": 4}, dynamics), [1] * 11)
    evidence = 2 * evidence + 2 * (2 * mask - 1)  # sharper, so that a mean field is nearly the mask
    families = {name: Family("stick-breaking", dynamics=name) for name in {dynamics.name, "refresh", "markov"}}
    learned = {name: learn_prior(family.guess(LAYOUT, 100), setting, evidence) for name, family in families.items()}
    assert max(learned, key=lambda name: learned[name][1]) == dynamics.name
    assert learned[dynamics.name][0].long_run(LAYOUT) == pytest.approx(
        Prior(StickBreaking(100, 30), {"head": 4, "mlp": 4}, dynamics).long_run(LAYOUT), rel=0.2
    )


@by_name
def test_filtering_reads_no_later_step_and_sampled_paths_average_to_smoothing(dynamics):
    prior = Prior(Finite(3, 1.5), {"head": 3, "mlp": 3}, dynamics)
    setting, _, evidence = drawn(prior, [1, 2, 1, 0.5])
    model, shorter = MaskModel(prior, setting), MaskModel(prior, Setting(LAYOUT, [1, 2]))
    filtered, smoothed = model.filter(evidence).probability, model.smooth(evidence).probability
    torch.testing.assert_close(filtered[2], shorter.smooth(evidence[:3]).probability[-1])
    unseen = model.filter(torch.cat([evidence[:3], 0 * evidence[3:]])).probability
    torch.testing.assert_close(unseen[3], shorter.predict(evidence[:3], 1))
    paths = model.sample(evidence, 300, torch.Generator().manual_seed(0))
    assert (paths.float().mean(0) - smoothed).abs().max() < 0.13
    # Whole paths switch less often than steps drawn one by one would.
    apart = smoothed[1:] * (1 - smoothed[:-1]) + smoothed[:-1] * (1 - smoothed[1:])
    assert (paths[:, 1:] != paths[:, :-1]).float().mean() < 0.9 * apart.mean()


@by_name
@pytest.mark.parametrize("interval", [0, 1e-6, 1e6])
def test_certain_evidence_that_defies_the_prior_is_followed(dynamics, interval):
    on = torch.tensor([1, 1, 1, 1, 0, 1, 0, 0, 0, 1.0])[:, None, None].expand(-1, 24, 2)
    model = MaskModel(Prior(Finite(2, 1), None, dynamics), Setting(LAYOUT, [interval] * 9))
    presence = model.smooth(100 * (2 * on - 1)).probability
    assert model.log_likelihood(100 * (2 * on - 1)).isfinite().all()
    assert presence.isfinite().all()
    assert presence[:3].min() > 0.9


def test_the_grid_scores_a_first_step_nearly_as_the_prior_does():
    prior = Prior(Finite(200, 60, b=2), {"head": 3, "mlp": 3})
    setting, mask, _ = drawn(prior, [])
    on_grid = MaskModel(prior, setting).log_likelihood(14 * (2 * mask.double() - 1)).sum() - 14 * mask.sum()
    assert float(on_grid) == pytest.approx(prior.log_probability(mask[0].numpy(), LAYOUT), rel=0.005)


def test_coupled_inference_equals_enumeration():
    rng = np.random.default_rng(0)
    codes = rng.standard_normal((6, 2)) @ [[1, 0.8], [0, 0.6]]
    writes = rng.standard_normal((3, 6, 2))
    prevalence = np.array([0.3, 0.6])
    keep = np.array([[0.5, 0.9], [0.7, 0.2]])
    paths = np.array(list(product([0, 1], repeat=6))).reshape(-1, 3, 2)
    weights = []
    for path in paths:
        fresh = np.where(path, prevalence, 1 - prevalence)
        weight = fresh[0].prod() * (keep * (path[1:] == path[:-1]) + (1 - keep) * fresh[1:]).prod()
        for held, write in zip(path, writes, strict=True):
            weight *= (
                multivariate_normal(cov=0.8**2 * (codes * held) @ codes.T + 0.7**2 * np.eye(6)).pdf(write.T).prod()
            )
        weights.append(weight)
    model = CoupledModel(torch.from_numpy(codes.T @ codes), signal=0.8, noise=0.7)
    smoothed = model.smooth(*map(torch.from_numpy, (codes.T @ writes, prevalence, keep))).probability
    np.testing.assert_allclose(smoothed, np.average(paths, axis=0, weights=weights))


def test_with_orthogonal_codes_edge_by_edge_is_exact():
    model = CoupledModel(torch.diag(torch.tensor([4.0, 9])), signal=0.5, noise=1)
    cross = 3 * torch.randn(5, 2, 3, generator=torch.Generator().manual_seed(0))
    exact = model.smooth(cross, torch.tensor([0.3, 0.3]), torch.full((4, 2), np.exp(-0.2))).probability
    np.testing.assert_allclose(
        exact[:, 1], passes(Refresh(), [1] * 4, [0.3], [0.2], model.edge_evidence(cross)[:, 1].tolist())[2], atol=1e-6
    )
