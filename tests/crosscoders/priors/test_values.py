"""Known values of the priors, from the closed forms and from the samplers. There are 12 components, and α = 3."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import beta, betainc, gammaln
from scipy.stats import kstest

from crosscoders import InputError, Layout
from crosscoders.planted import SMALL_CASE, plant
from crosscoders.priors import (
    DependentBuffet,
    Family,
    Finite,
    IndianBuffet,
    MarkovBuffet,
    OneParameter,
    Prior,
    Refresh,
    Setting,
    StickBreaking,
    Sticky,
)

LAYOUT = Layout.of({f"L{layer}.H{head}": 1 for layer in range(4) for head in range(3)})
FIRST_STEP = Setting(LAYOUT, [])
ALL_DYNAMICS = [Refresh(0.3), MarkovBuffet(), DependentBuffet(0.1), Sticky(3, upstream=1, layer=-1)]


def assert_mean(samples, expected):
    samples = np.asarray(samples, float)
    assert abs(samples.mean() - expected) < 4 * samples.std() / len(samples) ** 0.5


def number(value):
    return torch.tensor(value, dtype=torch.float64)


def test_the_indian_buffet():
    buffet = IndianBuffet(3)
    rng = np.random.default_rng(0)
    assert (buffet.occupied(12), buffet.more_than(16, 12)) == pytest.approx((9.310, 0.0149), abs=4e-4)
    masks = [buffet.sample(12, rng) for _ in range(4000)]
    assert_mean([mask.shape[1] for mask in masks], 9.310)
    assert_mean([mask.shape[1] > 16 for mask in masks], 0.0149)
    assert_mean([mask[-1].sum() for mask in masks], 3)


@pytest.mark.parametrize(
    ("allocation", "occupied", "per_component"),
    [
        (OneParameter(16, 3), 6.830, 2.53),
        (OneParameter(50, 3), 8.381, 2.83),
        (OneParameter(1000, 3), 9.259, 2.99),
        (StickBreaking(16, 3), 8.974, 2.97),
    ],
)
def test_expected_counts(allocation, occupied, per_component):
    prior = Prior(allocation)
    rng = np.random.default_rng(0)
    counts = prior.counts(LAYOUT)
    assert (counts.occupied, counts.dropped) == pytest.approx((occupied, 9.310 - occupied), abs=1.5e-3)
    assert counts.per_component == pytest.approx(per_component, abs=5e-3)
    masks = [prior.sample(FIRST_STEP, rng)[0].numpy() for _ in range(2000)]
    assert_mean([mask.any(0).sum() for mask in masks], occupied)
    assert_mean([mask.sum(1).mean() for mask in masks], per_component)


@pytest.mark.parametrize("allocation", [Finite(16, 3, b=0.4), StickBreaking(16, 3)])
def test_hierarchical_counts_agree_with_the_sampler_and_with_a_longer_truncation(allocation):
    prior = Prior(allocation, {"head": 2})
    rng = np.random.default_rng(0)
    counts = prior.counts(LAYOUT)
    assert_mean([prior.sample(FIRST_STEP, rng)[0].any(0).sum() for _ in range(2000)], counts.occupied)
    long = Prior(type(allocation)(**vars(allocation) | {"features": 20_000}), {"head": 2}).counts(LAYOUT)
    assert counts.occupied + counts.dropped == pytest.approx(long.occupied, rel=2e-3)


def test_the_finite_prior_scores_a_mask_as_the_beta_binomial_does():
    prior = Prior(Finite(16, 3, b=2))
    mask = prior.sample(FIRST_STEP, np.random.default_rng(0))[0].numpy()
    a, held = prior.allocation.a, mask.sum(0)
    expected = np.log(beta(a + held, 14 - held) / beta(a, 2)).sum()
    assert prior.log_probability(mask, LAYOUT) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("kind", [OneParameter, StickBreaking])
def test_a_long_truncation_scores_a_mask_as_the_buffet_does(kind):
    mask = IndianBuffet(3).sample(12, np.random.default_rng(1))
    features = 5000
    padded = np.pad(mask, ((0, 0), (0, features - mask.shape[1])))
    orders = gammaln(features + 1) - gammaln(np.unique(padded, axis=1, return_counts=True)[1] + 1).sum()
    truncated = Prior(kind(features, 3)).log_probability(padded, LAYOUT) + orders
    assert truncated == pytest.approx(IndianBuffet(3).log_probability(mask), abs=0.05)


@pytest.mark.parametrize("concentration", [None, {"head": 1.5}])
@pytest.mark.parametrize("allocation", [Finite(2, 1, b=0.7), StickBreaking(2, 1.5)])
def test_scores_are_the_samplers_frequencies(allocation, concentration):
    layout = Layout.of({"L0.H0": 1, "L0.H1": 1, "L1.H0": 1})
    prior = Prior(allocation, concentration)
    rng = np.random.default_rng(0)
    masks = np.array(list(product([False, True], repeat=6))).reshape(-1, 3, 2)
    chances = np.exp([prior.log_probability(mask, layout) for mask in masks])
    drawn = np.array([rng.permutation(prior.sample(Setting(layout, []), rng)[0].numpy(), axis=1) for _ in range(4000)])
    assert chances.sum() == pytest.approx(1, abs=1e-4)
    assert np.abs((drawn[:, None] == masks).all((2, 3)).mean(0) - chances).max() < 0.02


def test_the_hierarchy_has_a_betas_mean_variance_and_predictive():
    # So narrow an allocation fixes the shared prevalence at 0.3.
    shared = 0.3
    concentration = 4
    prior = Prior(Finite(20_000, 20_000 * 3 / 7, b=7e3), {"head": concentration})
    groups = prior.sample_prevalences(LAYOUT, np.random.default_rng(0))
    assert_mean(groups[0], shared)
    assert_mean((groups[0] - shared) ** 2, shared * (1 - shared) / (concentration + 1))
    mask = prior.sample(FIRST_STEP, np.random.default_rng(0))[0].numpy()
    one = Prior(Finite(1, 3 / 7, b=7e3), {"head": concentration})
    for held in range(3):
        predictive = (concentration * shared + held) / (concentration + 2)
        assert_mean(mask[2, mask[:2].sum(0) == held], predictive)
        columns = (np.array([held > 0, held > 1, last] + [False] * 9)[:, None] for last in (True, False))
        on, off = (np.exp(one.log_probability(column, LAYOUT)) for column in columns)
        assert on / (on + off) == pytest.approx(predictive, abs=2e-3)
    alike = Prior(prior.allocation, {"head": 400}).sample_prevalences(LAYOUT, np.random.default_rng(0))
    assert (alike[0] - alike[-1]).std() < 0.2 * (groups[0] - groups[-1]).std()


def paths(dynamics, prevalence, rate, intervals, features=4000):
    arguments = number(prevalence).expand(12, features), number(rate).expand(features)
    return dynamics.sample(Setting(LAYOUT, intervals), *arguments, np.random.default_rng(0)).numpy()


@pytest.mark.parametrize(
    ("dynamics", "prevalence", "rate", "kept"),
    [
        *((Sticky(stickiness), 0.0248, 1, kept) for stickiness, kept in ((2, 0.16), (4, 0.58), (6, 0.91))),
        *((DependentBuffet(), prevalence, -np.log(0.9), kept) for prevalence, kept in ((0.025, 0.59), (0.2, 0.75))),
        (MarkovBuffet(), 0.025, -np.log(10 / 11), 10 / 11),
        (Refresh(), 0.2, np.log(2), 0.6),
    ],
)
def test_persistence(dynamics, prevalence, rate, kept):
    exact = float(dynamics.persistence(number(prevalence), number(rate)))
    assert exact == pytest.approx(kept, abs=6e-3)
    before, after = paths(dynamics, prevalence, rate, [1], features=20_000)
    assert_mean(after[before], exact)


@pytest.mark.parametrize(
    ("dynamics", "prevalence", "rate", "stationary"),
    [
        (Sticky(2), 0.2, 1, 0.36),
        (Sticky(4), 0.2, 1, 0.75),
        (MarkovBuffet(), 0.025, -np.log(10 / 11), 0.22),
        (DependentBuffet(), 0.2, 0.1, 0.2),
        (Refresh(), 0.2, 0.1, 0.2),
    ],
)
def test_stationary_prevalence(dynamics, prevalence, rate, stationary):
    exact = float(dynamics.stationary(number(prevalence), number(rate)))
    assert exact == pytest.approx(stationary, abs=6e-3)
    assert_mean(paths(dynamics, prevalence, rate, [1] * 60)[-1].ravel(), exact)


def test_the_markov_buffets_features_drift_from_three_toward_nine():
    prior = Prior(OneParameter(2000, 3), None, MarkovBuffet(10, 1))
    rng = np.random.default_rng(0)
    assert 2000 * prior.long_run(LAYOUT)["stationary_prevalence"] == pytest.approx(9.04, abs=0.06)
    held = np.array([prior.sample(Setting(LAYOUT, [1e5]), rng).sum(2).float().mean(1) for _ in range(600)])
    assert_mean(held[:, 0], 3)
    assert_mean(held[:, 1], 9.04)
    stays = np.exp(-np.exp(prior.dynamics.log_rate(rng.standard_normal(2000))))
    assert kstest(stays, lambda stay: betainc(10, 1, stay)).pvalue > 0.01


@pytest.mark.parametrize(("term", "moved"), [("upstream", [3, 11]), ("layer", [1]), ("exposure", [1, 3, 11])])
def test_each_sticky_term_moves_the_edges_that_it_should(term, moved):
    prevalence = torch.full((12, 4000), 0.1, dtype=torch.float64)
    prevalence[0] = 1 - 1e-9
    setting = Setting(LAYOUT, [1], exposure=torch.ones(1, 4000))
    plain, pushed = (
        dynamics.sample(setting, prevalence, torch.ones(4000), np.random.default_rng(0))[1].float().mean(1)
        for dynamics in (Sticky(1), Sticky(1, **{term: 4}))
    )
    gains = pushed - plain
    unmoved = [component for component in (1, 3, 11) if component not in moved]
    assert gains[moved].min() > 0.1
    assert (gains[unmoved] < 0.09).all()


@pytest.mark.parametrize("dynamics", ALL_DYNAMICS, ids=lambda dynamics: dynamics.name)
def test_the_planted_generator_draws_from_any_prior(dynamics):
    prior = Prior(StickBreaking(16, 3), {"head": 5, "mlp": 5}, dynamics)
    planted = plant(**SMALL_CASE | {"prior": prior, "tokens": 256})
    assert planted.mask.shape == (64, 12, 16)
    assert torch.equal(planted.strength > 0, planted.mask)
    assert 0 < (planted.mask[1:] != planted.mask[:-1]).float().mean() < 0.2
    assert all(write.isfinite().all() for write in planted.checkpoints[-1].values())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Finite(16, 0), "mass must be positive"),
        (lambda: Refresh(rate=-1), "rate must be positive"),
        (lambda: Family(dynamics="slow"), "dynamics must be one of refresh"),
        (lambda: Setting(LAYOUT, [-1]), "intervals must be"),
        (lambda: Prior(Finite(16, 3), {"mlp": 1}).counts(LAYOUT), "no concentration for the kind 'head'"),
        (lambda: Prior(Finite(16, 3)).log_probability(np.ones((12, 3), bool), LAYOUT), r"\(12, 16\)"),
    ],
)
def test_impossible_priors_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
