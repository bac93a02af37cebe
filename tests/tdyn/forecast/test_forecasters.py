"""The models, on histories whose dynamics are known."""

from dataclasses import replace

import numpy as np
import pytest

from crosscoders import Layout
from tdyn.forecast.baselines import markov, mask_history
from tdyn.forecast.controls import random_walk
from tdyn.forecast.forecaster import Forecaster
from tdyn.forecast.history import FLOOR, History, Plan
from tdyn.forecast.volatility import VolatilityModel, changes_mix

START = 100.0


def history_of(strength, mixes=None):
    """With mixes, the first half of the features belongs to the first domain, and the rest to the second."""
    steps, components, features = strength.shape
    strength = strength.astype(np.float32)
    mixes = np.zeros((steps, 0)) if mixes is None else np.array(mixes, float)
    return History(
        layout=Layout.of({f"L{index // 2}.H{index % 2}": 4 for index in range(components)}),
        strength=strength,
        error=0.05 * (np.abs(strength) + FLOOR),
        direction_change=np.zeros_like(strength),
        fvu=np.full((steps, components), 0.2),
        firing_rate=np.full(features, 0.01),
        domain_shares=np.eye(2).repeat(features // 2, 0)[:, : mixes.shape[1]],
        clock=START + np.arange(steps),
        clock_by_domain=mixes.cumsum(0),
        in_sample=False,
    )


def plan_for(history, amount=1.0, mix=(), horizon=1):
    return Plan(horizon, history.clock[-1] + amount, history.clock_by_domain[-1] + amount * np.array(mix))


def strengths(changes, seed=0):
    start = np.random.default_rng([seed, 1]).standard_normal(changes.shape[1:])
    return np.exp(start + changes.cumsum(0)) - FLOOR


def noise(steps, seed=0):
    return np.random.default_rng(seed).standard_normal((steps, 8, 500))


def brier(probability, strength):
    return np.mean((probability - (strength >= 1).astype(float)) ** 2)


def switches(forecaster, probability):
    return np.abs(probability - (forecaster.history.strength[-1] >= 1))


def test_markov_counts_transitions():
    history = history_of(np.array([[[0, 0, 0, 2]], [[0, 0, 2, 2]]]))
    np.testing.assert_allclose(markov(history, 1), [[0.375, 0.375, 0.75, 0.75]])


def test_mask_history_sees_an_alternation_that_the_markov_chain_cannot():
    strength = np.zeros((8, 1, 200))
    strength[::2, :, :100] = 2
    history = history_of(strength)
    np.testing.assert_allclose(mask_history(history, 1)[0, [0, -1]], [1, 0], atol=0.1)
    assert np.ptp(markov(history, 1)) == 0


@pytest.mark.parametrize("horizon", [1, 2])
def test_each_model_gains_from_what_it_sees_on_edges_with_trends(horizon):
    strength = strengths(0.2 * noise(1, seed=1) + 0.05 * noise(10))
    forecaster = Forecaster(history_of(strength[:-horizon]))
    plan = plan_for(forecaster.history, horizon, horizon=horizon)
    score = {name: brier(forecast, strength[-1]) for name, forecast in forecaster.baselines(plan).items()}
    assert brier(forecaster.default(plan), strength[-1]) < 0.75 * score["last_strength"]
    assert 1.1 * score["last_strength"] < score["markov"] < 0.5 * score["base_rate"]


def test_on_a_random_walk_it_is_calibrated_and_gains_nothing_over_last_strength():
    walk, after = random_walk(history_of(strengths(0.3 * noise(10))), 1, [0])
    assert np.diff(walk.level, axis=0)[walk.strength[:-1] > 0.5].std() == pytest.approx(0.3, rel=0.05)
    forecaster, plan = Forecaster(walk), plan_for(walk)
    probability = forecaster.default(plan)
    assert brier(probability, after) == pytest.approx(
        brier(forecaster.baselines(plan)["last_strength"], after), rel=0.02
    )
    happened = ((after >= 1) != (walk.strength[-1] >= 1)).sum()
    assert switches(forecaster, probability).sum() == pytest.approx(happened, rel=0.15)


@pytest.mark.parametrize("model", ["default", "prior"])
def test_more_training_brings_more_switches_and_none_brings_none(model):
    forecaster = Forecaster(history_of(strengths(0.3 * noise(6))))
    plans = [plan_for(forecaster.history, amount) for amount in (0, 0.25, 1, 4)]
    none, quarter, usual, more = (switches(forecaster, getattr(forecaster, model)(plan)).mean() for plan in plans)
    assert none < quarter < usual < more
    assert none < (0.001 if model == "default" else 0.5 * usual)
    novelty = [forecaster.novelty(plan) for plan in plans]
    assert (novelty[0] == 0).all()
    assert (np.diff(novelty, axis=0) > 0).all()


def test_a_domain_that_arrives_unsettles_its_own_features_most():
    forecaster = Forecaster(history_of(strengths(0.1 * noise(8)), [[1, 0]] * 8))
    same, new = (plan_for(forecaster.history, mix=mix) for mix in ([1, 0], [0.8, 0.2]))
    before, after = (
        switches(forecaster, forecaster.default(plan)).reshape(8, 2, -1).mean((0, 2)) for plan in (same, new)
    )
    assert after[1] > 1.5 * after[0] > 2 * before[0]
    assert [changes_mix(forecaster.history, plan) for plan in (same, new)] == [False, True]


def test_more_of_a_known_domain_moves_its_features_more_and_less_moves_them_less():
    history = history_of(strengths(0.1 * noise(8)), [[0.5, 0.5]] * 8)
    model = VolatilityModel(history)
    same, tilted = (model.coming(plan_for(history, mix=mix)).total for mix in ([0.5, 0.5], [0.8, 0.2]))
    assert tilted[0] > same[0] == same[-1] > tilted[-1]


def test_a_change_of_mix_counts_when_the_probe_has_no_domains():
    history = history_of(strengths(0.1 * noise(8)), [[1, 0]] * 8)
    model = VolatilityModel(replace(history, domain_shares=0 * history.domain_shares))
    variance = model.coming(plan_for(history, mix=[0, 1]))
    assert variance.mix_change.min() == variance.mix_change.max() > variance.base.max()


def test_the_volatility_model_learns_how_hard_a_change_of_mix_hits_and_does_not_expect_it_again():
    def coming_size(history):
        return np.sqrt(VolatilityModel(history).coming(plan_for(history, mix=[0.8, 0.2])).total)

    mixes = [[1, 0]] * 3 + [[0.8, 0.2]] * 2 + [[1, 0]] * 2 + [[0.8, 0.2]]
    expected = {}
    for size in 0.2, 1.0:
        changes = 0.1 * noise(8)
        changes[[3, 7], :, 250:] *= size / 0.1
        before, after = (history_of(strengths(changes)[:count], mixes[:count]) for count in (7, 8))
        expected[size] = coming_size(before)[-1]
        assert coming_size(after) == pytest.approx(0.08, abs=0.025)
    assert expected[1.0] > 1.7 * expected[0.2]


@pytest.mark.parametrize("checkpoints", [1, 2, 3])
def test_a_short_history_gets_last_strength_and_one_checkpoint_the_priors_forecast(checkpoints):
    strength = strengths(0.3 * noise(checkpoints + 1))
    forecaster = Forecaster(history_of(strength[:-1]))
    plan = plan_for(forecaster.history)
    assert not forecaster.learned(plan)
    stand_in = forecaster.baselines(plan)["last_strength"] if checkpoints > 1 else forecaster.prior(plan)
    np.testing.assert_array_equal(forecaster.default(plan), stand_in)
    assert brier(forecaster.default(plan), strength[-1]) < brier(strength[-2] >= 1, strength[-1])


def test_a_history_in_which_nothing_moved_is_forecast_to_stay():
    forecaster = Forecaster(history_of(strengths(0 * noise(6))))
    plan = plan_for(forecaster.history)
    assert not forecaster.learned(plan)
    assert switches(forecaster, forecaster.default(plan)).mean() < 0.02


def test_a_pilot_teaches_what_a_short_history_cannot():
    strength, pilot = (
        strengths(0.2 * noise(1, seed + 5) + 0.05 * noise(n, seed), seed) for seed, n in ((0, 4), (1, 8))
    )
    alone, taught = (Forecaster(history_of(strength[:-1]), pilots) for pilots in ([], [history_of(pilot)]))
    plan = plan_for(alone.history)
    assert taught.learned(plan)
    assert brier(taught.default(plan), strength[-1]) < 0.6 * brier(alone.default(plan), strength[-1])


def test_a_forecast_does_not_depend_on_how_much_older_history_was_measured():
    history = history_of(strengths(0.3 * noise(14)))
    made = [Forecaster(measured).default(plan_for(history)) for measured in (history, history.latest(10))]
    np.testing.assert_array_equal(*made)
