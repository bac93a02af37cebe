import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

import tdyn.cutoff
from tdyn import InputError
from tdyn.config import ForecastConfig
from tdyn.cutoff import choose_targets
from tdyn.forecast import MODELS, History, Plan, default, markov
from tdyn.scoring import score_predictions
from tests.conftest import pipeline

CUTOFF = "forecast={until: 90, steps: [120, 150]}"


def forecast(series, out, *overrides):
    return pipeline(series, out, CUTOFF, *overrides).forecast().forecast.values.tobytes()


def replace_future(series):
    for step in 120, 150:
        path = series / f"checkpoint-{step}" / "model.safetensors"
        weights = load_file(series / "checkpoint-0" / "model.safetensors")
        save_file({name: 30 * each for name, each in weights.items()}, path, metadata={"format": "pt"})


@pytest.fixture(scope="module")
def intact(toy, tmp_path_factory):
    return forecast(toy, tmp_path_factory.mktemp("intact"))


def test_replacing_later_checkpoints_leaves_the_forecast_bit_identical(series, tmp_path, intact):
    replace_future(series)
    assert forecast(series, tmp_path / "out") == intact


def test_later_checkpoints_are_never_opened(series, tmp_path, intact):
    (series / "checkpoint-120" / "model.safetensors").write_bytes(b"rubbish")
    (series / "checkpoint-150" / "config.json").unlink()
    assert forecast(series, tmp_path / "out") == intact


@pytest.mark.parametrize("fit_first", [False, True])
def test_deleting_later_checkpoints_leaves_the_forecast_bit_identical(series, tmp_path, intact, fit_first):
    for step in 120, 150:
        shutil.rmtree(series / f"checkpoint-{step}")
    if fit_first:
        pipeline(series, tmp_path / "out").fit()
    assert forecast(series, tmp_path / "out") == intact


def test_a_fit_of_the_whole_series_does_not_reach_the_forecast(toy, finished, tmp_path, intact):
    assert forecast(toy, shutil.copytree(finished.folder, tmp_path / "out")) == intact


def test_the_disk_budget_does_not_change_the_forecast(toy, tmp_path, intact):
    assert forecast(toy, tmp_path, "budget.disk=0") == intact
    assert not list(tmp_path.glob("cache/*"))


def test_these_tests_would_catch_a_leak(series, tmp_path, monkeypatch):
    def learn_from_everything(source, surveys, folds, clock, *rest):
        everything = tdyn.cutoff.extract(source, pipeline(series, source.workspace.scratch)._store, 6)
        return learn_code(source, everything, folds, clock.new_tensor(range(6)), *rest)

    learn_code = tdyn.cutoff.learn_code
    monkeypatch.setattr(tdyn.cutoff, "learn_code", learn_from_everything)
    for out in "before", "after":
        pipeline(series, tmp_path / out).extract()
        forecast(series, tmp_path / out)
        replace_future(series)
    assert not tdyn.open_run(tmp_path / "before").forecast.equals(tdyn.open_run(tmp_path / "after").forecast)


def test_the_backtest_scores_the_forecast_that_would_have_been_made(series, finished, tmp_path):
    shutil.rmtree(series / "checkpoint-150")
    made = pipeline(series, tmp_path / "out").forecast().forecast.sel(step=150).to_series()
    predictions = finished.predictions.set_index(["component", "feature"])
    assert set(predictions["cutoff"]) == {120}
    np.testing.assert_array_equal(predictions["probability"].astype(np.float32), made[predictions.index])
    assert 0 < (predictions["outcome"] != predictions["was"]).mean() < 0.4


def history_of(strength):
    steps, _, features = strength.shape
    clock = np.arange(steps, dtype=float)
    return History(
        strength, 0.1 * strength, np.full(features, 0.01), np.zeros((features, 0)), clock, np.zeros((steps, 0))
    )


def test_markov_counts_transitions():
    strength = np.array([[[0, 0, 0, 2]], [[0, 0, 2, 2]]], dtype=float)
    np.testing.assert_allclose(markov(history_of(strength), Plan(1, 2, np.zeros(0))), [[0.375, 0.375, 0.75, 0.75]])


def test_each_model_gains_from_what_it_sees_on_edges_with_trends():
    rng = np.random.default_rng(0)
    level, trend = rng.standard_normal((2, 8, 500))
    strength = np.exp(level + 0.2 * trend * np.arange(-6, 4)[:, None, None] + 0.05 * rng.standard_normal((10, 8, 500)))
    history, plan = history_of(strength[:-1]), Plan(1, 9, np.zeros(0))
    brier = {name: np.mean((model(history, plan) - (strength[-1] >= 1)) ** 2) for name, model in MODELS.items()}
    assert brier["probability"] < 0.8 * brier["last_strength"] < 0.8 * brier["markov"]


def test_less_training_brings_fewer_switches():
    history = history_of(np.exp(0.3 * np.random.default_rng(0).standard_normal((6, 4, 200)).cumsum(0)))
    was = history.strength[-1] >= 1
    usual, quarter, none = (np.abs(default(history, Plan(1, 5 + x, np.zeros(0))) - was).sum() for x in (1, 0.25, 0))
    assert quarter == pytest.approx(usual / 2, rel=0.01)
    assert none < 0.1


def test_scores_have_their_textbook_values():
    columns = {"outcome": [True, False], "probability": [0.9, 0.1], "markov": 0.5, "last_strength": [0.8, 0.2]}
    score = score_predictions(pd.DataFrame(columns).assign(cutoff=0, horizon=1)).iloc[0]
    expected = {"brier": 0.01, "skill_over_markov": 0.96, "skill_over_last_strength": 0.75, "log_loss": -np.log(0.9)}
    assert score[list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("steps", "wanted", "expected"),
    [
        ([0, 10, 20, 30], {}, (4, {40: 1})),
        ([0, 10, 20, 30, 35], {"until": 33, "steps": [50, 40]}, (4, {40: 1, 50: 2})),
        ([0, 1, 2, 4, 8, 16], {"steps": [32, 64]}, (6, {32: 1, 64: 2})),
    ],
)
def test_targets_and_horizons(steps, wanted, expected):
    assert choose_targets(steps, ForecastConfig(**wanted)) == expected


@pytest.mark.parametrize(
    ("wanted", "message"),
    [({"until": 5}, "two checkpoints"), ({"steps": [20]}, "not after the cutoff"), ({"steps": [900]}, "nearer step")],
)
def test_impossible_forecasts_are_refused(wanted, message):
    with pytest.raises(InputError, match=message):
        choose_targets([0, 10, 20], ForecastConfig(**wanted))
