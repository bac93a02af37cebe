from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from tdyn.causal.significance import add_verdicts, estimate, is_rare
from tdyn.causal.two_stage_test import TwoStageTest
from tdyn.results.derived.effects import audit_screen


def test_intervals_cover_the_truth():
    rng, tokens = np.random.default_rng(0), np.full(12, 10)
    intervals = [estimate(rng.normal(5, 3, 12), tokens) for _ in range(400)]
    assert np.mean([each.low < 0.5 < each.high for each in intervals]) == pytest.approx(0.95, abs=0.03)


def test_verdicts():
    rows = [
        ("exact", 0.05, 0.07, 1e-6, 0.9, "used"),
        ("exact", 0.05, 0.07, 0.4, 0.9, "undecided"),  # no worse than a random direction
        ("exact", -0.001, 0.001, 1.0, 0.9, "idle"),
        ("exact", -0.001, 0.001, 1.0, 0.01, "undecided"),  # hardly removed
        ("exact", -0.001, 0.05, 1.0, 0.9, "undecided"),
        ("gradient", 0.05, 0.07, np.nan, 0.9, "undecided"),
        ("gradient", -0.001, 0.001, np.nan, 0.9, "idle"),
    ]
    effects = pd.DataFrame(rows, columns=["method", "low", "high", "p_value", "readable", "expected"])
    effects = effects.assign(task="t", floor=0.002, steady=False)
    assert list(add_verdicts(effects)["verdict"]) == list(effects["expected"])
    assert "idle" not in set(add_verdicts(effects.assign(steady=True))["verdict"])


def two_stage_test(test, reserve):
    runners = SimpleNamespace(test=test, reserve=reserve, task=SimpleNamespace(floor=0.002, reserve=reserve))
    return TwoStageTest(runners, torch.Generator(), 0.0)


def test_looking_twice_decides_more_and_keeps_the_intervals_honest():
    rng, truth = np.random.default_rng(0), 0.006

    def runner(count):
        return SimpleNamespace(
            examples=SimpleNamespace(sizes=np.ones(count)),
            fires=np.ones((1, count), bool),
            edges=lambda edges, generator=None: 0 if generator else truth,
            ablate=lambda means: rng.normal(
                np.array(means)[:, None], 0.01 * np.sign(means)[:, None], (len(means), count)
            ),
        )

    once, twice = two_stage_test(runner(32), None), two_stage_test(runner(32), runner(64))
    once, twice = (each.ablate([[(0, 0)]] * 2000) for each in (once, twice))
    assert (twice["low"] > 0.002).mean() > 0.9 > 0.7 > (once["low"] > 0.002).mean()
    assert ((twice["low"] < truth) & (truth < twice["high"])).mean() > 0.94


@pytest.mark.parametrize(("firings", "examples", "rare"), [(0, 32, True), (4, 32, True), (5, 32, False), (4, 4, False)])
def test_a_feature_is_rare_unless_enough_examples_show_it(firings, examples, rare):
    assert is_rare(np.arange(examples)[None] < firings).item() == rare


@pytest.mark.parametrize(
    ("firings", "harm", "verdict", "wrong", "unchecked"),
    [(0, 0.0, "undecided", 0, 1), (3, 1.0, "undecided", 1, 0), (20, 1e-5, "idle", 0, 0), (20, 1.0, "used", 1, 0)],
)
def test_the_audit_of_a_feature_that_its_first_examples_miss(firings, harm, verdict, wrong, unchecked):
    def runner(count, firings):
        fires = np.arange(count)[None] < firings
        return SimpleNamespace(
            examples=SimpleNamespace(sizes=np.ones(count)),
            fires=fires,
            edges=lambda edges, generator=None: 0.0 if generator else harm,
            ablate=lambda harms: np.array(harms)[:, None] * fires,
        )

    test = two_stage_test(runner(32, 0), runner(64, firings))
    row = test.ablate([[(0, 0)]]).assign(task="t", method="exact", floor=0.002, readable=1, steady=False, audit=True)
    assert add_verdicts(row)["verdict"].item() == verdict
    assert audit_screen(row)[["wrong", "unchecked"]].to_numpy().tolist() == [[wrong, unchecked]]
