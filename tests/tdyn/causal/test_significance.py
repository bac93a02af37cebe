from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from tdyn.causal.significance import add_verdicts, estimate
from tdyn.causal.two_stage_test import TwoStageTest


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


def test_looking_twice_decides_more_and_keeps_the_intervals_honest():
    rng, truth = np.random.default_rng(0), 0.006

    def runner(count):
        return SimpleNamespace(
            examples=SimpleNamespace(sizes=np.ones(count)),
            edges=lambda edges, generator=None: 0 if generator else truth,
            ablate=lambda means: rng.normal(
                np.array(means)[:, None], 0.01 * np.sign(means)[:, None], (len(means), count)
            ),
        )

    once = TwoStageTest(runner(32), SimpleNamespace(floor=0.002, reserve=None), torch.Generator())
    twice = TwoStageTest(runner(32), SimpleNamespace(floor=0.002, reserve=True), torch.Generator())
    twice._reserve = runner(64)
    once, twice = (each.ablate([[]] * 2000) for each in (once, twice))
    assert (twice["low"] > 0.002).mean() > 0.9 > 0.7 > (once["low"] > 0.002).mean()
    assert ((twice["low"] < truth) & (truth < twice["high"])).mean() > 0.94
