import numpy as np
import pytest
import torch

from crosscoders import Layout
from crosscoders.presence.inference import infer_presence
from crosscoders.presence.likelihood import StrengthDensity
from crosscoders.priors import Family, Finite, Prior, Refresh, Setting
from crosscoders.strength.jackknife import Strength

CPU = torch.device("cpu")
LAYOUT = Layout.of({f"L{layer}.H{head}": 1 for layer in range(4) for head in range(4)})


def draw_masks(rng, intervals, features):
    prior = Prior(Finite(features, 0.4 * features, b=5), {"head": 3}, Refresh(0.2, 0))
    return prior.sample(Setting(LAYOUT, intervals / intervals.mean()), rng).numpy()


@pytest.mark.parametrize("overlap", [0, 0.4])
def test_much_evidence_is_read_from_a_table_with_no_loss(overlap):
    generator = torch.Generator().manual_seed(0)
    true, relative, noise = torch.randn(3, 300_000, generator=generator)
    error = (1.5 * true + 1.5 * relative - 2).exp()
    value = (1.5 * true).exp() + error * noise
    density = StrengthDensity.fit(value, error, generator)
    table, direct = density.evidence(value, error, overlap), density.evidence(value[:50_000], error[:50_000], overlap)
    misses = (table.alone[:50_000].sigmoid() - direct.alone.sigmoid()).abs()
    assert misses.quantile(0.999) < 0.005


def test_evidence_grows_with_distance_from_the_threshold_and_with_precision():
    true = torch.randn(5000, generator=torch.Generator().manual_seed(0)).exp()
    density = StrengthDensity.fit(true, torch.full_like(true, 0.1), torch.Generator())
    values = torch.tensor([-0.3, 0.5, 0.9, 1.1, 2.0, 500.0])
    sharp, vague = (density.evidence(values, torch.full_like(values, error)).log_ratio for error in (0.1, 1000.0))
    assert sharp[0] < -5
    assert (sharp[1:].diff() >= 0).all()
    assert torch.equal(sharp > 0, values > 1)
    assert vague.abs().max() < 0.01


def strength_of(value, error, deviation):
    return Strength(*(torch.tensor(array).float() for array in (value, error, deviation)))


def presence_of(mask, clock, noise, deviation):
    strength = strength_of(0.5 + mask + noise, np.full(mask.shape, 0.4), deviation)
    return infer_presence(
        strength, 1.0, LAYOUT, torch.tensor(clock), Family(dynamics="refresh"), torch.Generator(), CPU
    )


def test_errors_that_recur_over_time_are_discounted():
    rng = np.random.default_rng(0)
    mask = draw_masks(rng, np.ones(11), features=128)
    fresh, recurring = 0.4 * rng.standard_normal((2, *mask.shape)), 0.4 * rng.standard_normal((2, 1, 16, 128))
    clock = np.arange(12.0)
    assert presence_of(mask, clock, *fresh).power > presence_of(mask, clock, *recurring.repeat(12, 1)).power


def test_the_clock_is_warped_when_early_training_changes_more():
    rng = np.random.default_rng(0)
    clock = np.arange(10.0) ** 2
    for warp in 1.0, 0.5:
        mask = draw_masks(rng, np.diff(clock**warp), features=128)
        assert presence_of(mask, clock, *0.4 * rng.standard_normal((2, *mask.shape))).warp == warp


def test_one_interval_leaves_the_clock_as_it_is():
    rng = np.random.default_rng(0)
    mask = draw_masks(rng, np.ones(1), features=128)
    assert presence_of(mask, np.arange(2.0), *0.4 * rng.standard_normal((2, *mask.shape))).warp == 1


def test_the_hierarchy_uses_what_a_component_holds_when_errors_recur():
    rng = np.random.default_rng(0)
    true = np.exp(
        rng.standard_normal((16, 1)) + rng.standard_normal((16, 256)) + 0.1 * rng.standard_normal((6, 16, 256))
    )
    noise, deviation = 0.5 * rng.standard_normal((2, 1, 16, 256)).repeat(6, 1)
    strength = strength_of(true + noise, np.full(true.shape, 0.5), deviation)
    hierarchical, flat = (
        infer_presence(strength, 1.0, LAYOUT, torch.arange(6.0), Family(hierarchy=hierarchy), torch.Generator(), CPU)
        for hierarchy in (True, False)
    )
    assert hierarchical.tilt > 0.2
    assert flat.tilt == 0
    briers = [np.mean((presence.probability.numpy() - (true >= 1)) ** 2) for presence in (hierarchical, flat)]
    assert briers[0] < 0.95 * briers[1]


def test_small_precise_crossings_are_not_smoothed_away():
    rng = np.random.default_rng(0)
    true = np.exp(1.5 * rng.standard_normal((16, 256)) - 1.5 + 0.15 * rng.standard_normal((2, 16, 256)))
    noise, deviation = 0.06 * true * rng.standard_normal((2, *true.shape))
    strength = strength_of(true + noise, 0.06 * true, deviation)
    presence = infer_presence(strength, 1.0, LAYOUT, torch.arange(2.0), Family(), torch.Generator(), CPU)
    inferred, real = (np.diff(mask, axis=0).sum() for mask in (presence.probability.numpy() > 0.5, true >= 1))
    assert inferred == pytest.approx(real, rel=0.25)
