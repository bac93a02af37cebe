"""Nothing after a cutoff reaches its forecast."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import tdyn.stages.cutoff.look_back
import tdyn.stages.fitting.learning
import tdyn.stages.forecast
from tdyn import InputError
from tdyn.findings import findings
from tdyn.run_folder.pieces.extraction import StoredExtraction
from tdyn.run_folder.store import Store
from tdyn.stages.cutoff.look_ahead import LookAheads
from tdyn.stages.interpretation.roles import RoleReader
from tests.conftest import pipeline

CUTOFF = "forecast={until: 90, steps: [120, 150]}"


def forecast(series, out, *overrides):
    run = pipeline(series, out, CUTOFF, *overrides).forecast()
    assert run.forecast.attrs["learned"]
    assert run.forecast.attrs["look_ahead"]
    arrays = run.forecast, run.forecast_without_weights, run.novelty
    return {"onsets": run.onset_forecast.to_csv()} | dict(enumerate(array.values.tobytes() for array in arrays))


def replace_future(series, steps=(120, 150)):
    for step in steps:
        path = series / f"checkpoint-{step}" / "model.safetensors"
        weights = load_file(series / "checkpoint-0" / "model.safetensors")
        save_file({name: step / 4 * each for name, each in weights.items()}, path, metadata={"format": "pt"})


@pytest.fixture(scope="module")
def intact(toy, tmp_path_factory):
    return forecast(toy, tmp_path_factory.mktemp("intact"))


def test_replacing_later_checkpoints_leaves_the_forecast_bit_identical(series, tmp_path, intact):
    replace_future(series)
    assert forecast(series, tmp_path / "out") == intact


def test_later_checkpoints_are_never_opened(series, tmp_path, intact):
    (series / "checkpoint-120" / "model.safetensors").write_bytes(b"rubbish")
    (series / "checkpoint-120" / "optimizer.pt").write_bytes(b"rubbish")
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
    assert not list(tmp_path.glob("cache/step-*"))


def leak_into_the_code(monkeypatch, later):
    whole = tdyn.stages.fitting.learning.learn_code

    def learn_code(source, series_stats, folds, clock, *rest):
        return whole(source, later(), folds, clock.new_tensor(range(6)), *rest)

    monkeypatch.setattr(tdyn.stages.fitting.learning, "learn_code", learn_code)


def leak_into_the_scales(monkeypatch, later):
    whole = tdyn.stages.forecast.look_back

    def look_back(context, pilots, series_stats, horizon):
        return whole(context, pilots, [replace(each, scale=later()[-1].scale) for each in series_stats], horizon)

    monkeypatch.setattr(tdyn.stages.forecast, "look_back", look_back)


def leak_into_the_training_rows(monkeypatch, later):
    whole = tdyn.stages.cutoff.look_back.StrengthMeter.measure_series

    def measure_series(meter, series_stats):
        return whole(meter, {index: later()[index] for index in [5, *list(series_stats)[1:]]})

    monkeypatch.setattr(tdyn.stages.cutoff.look_back.StrengthMeter, "measure_series", measure_series)


def leak_into_the_look_ahead(monkeypatch, later):
    """It starts from the weights of the checkpoint after each."""
    whole = LookAheads._change

    def change(self, index, *rest):
        self._stats, self._before = later(), self._before | {120: 90}
        return whole(self, index + 1, *rest)

    monkeypatch.setattr(LookAheads, "_change", change)


def leak_into_the_roles(monkeypatch, later):
    whole = RoleReader.measure

    def measure(reader, index, _):
        following = min(index + 1, 5)  # scoring also measures the last checkpoint
        return whole(reader, following, later()[following])

    monkeypatch.setattr(RoleReader, "measure", measure)


@pytest.mark.parametrize(
    "leak",
    [
        leak_into_the_code,
        leak_into_the_scales,
        leak_into_the_training_rows,
        leak_into_the_look_ahead,
        leak_into_the_roles,
    ],
)
def test_replacing_later_checkpoints_would_catch_a_leak(leak, series, tmp_path, monkeypatch):
    series_stats, made = [], []
    leak(monkeypatch, lambda: series_stats)
    for out in "before", "after":
        whole = pipeline(series, tmp_path / out)
        whole.extract()
        series_stats[:] = [StoredExtraction(Store(tmp_path / out), step).stats for step in whole.source.steps]
        made.append(forecast(series, tmp_path / out))
        replace_future(series)
    assert made[0] != made[1]


def test_attention_sinks_after_the_cutoff_do_not_reach_it(toy, tmp_path, intact):
    pipeline(toy, tmp_path).extract()
    path = tmp_path / "extract" / "step-120" / "survey.safetensors"
    stats = {name: each.clone() for name, each in load_file(path).items()}
    stats["sinks"][::3] = True
    save_file(stats, path)
    pipeline(toy, tmp_path).fit()
    assert forecast(toy, tmp_path) == intact


def test_a_later_trainer_state_does_not_reach_it(series, tmp_path):
    made = []
    for out, later_rate in ("steady", 1e-3), ("cut", 1e-5):
        for step in 30, 60, 90, 120, 150:
            logs = [{"step": at, "learning_rate": 1e-3 if at <= 90 else later_rate} for at in range(10, step + 1, 10)]
            state = {"global_step": step, "max_steps": 150, "log_history": logs}
            (series / f"checkpoint-{step}" / "trainer_state.json").write_text(json.dumps(state))
        pipeline(series, tmp_path / out, "exposure=").fit()
        made.append(forecast(series, tmp_path / out, "exposure="))
    assert made[0] == made[1]
    run = tdyn.open_run(tmp_path / "cut")
    assert run.has("fit")
    assert run.forecast.attrs["exposure_source"] == "trainer_state.json, with its last rate held"


def test_a_pilot_that_is_this_very_run_is_left_out(toy, finished, tmp_path, intact):
    assert forecast(toy, tmp_path, f"pilots=[{finished.folder}]") == intact
    assert any("1 pilot(s) were left out" in sentence for sentence in findings(tdyn.open_run(tmp_path)))


def test_a_pilot_that_is_this_very_run_would_show_in_the_onsets_and_in_the_mask(
    toy, finished, tmp_path, intact, monkeypatch
):
    monkeypatch.setattr(tdyn.stages.cutoff.look_back, "usable_pilots", lambda pilots, *_: pilots)
    leaked = forecast(toy, tmp_path, f"pilots=[{finished.folder}]")
    assert leaked["onsets"] != intact["onsets"]
    assert leaked[0] != intact[0]


def test_a_pilot_made_of_the_later_checkpoints_is_refused(toy, tmp_path):
    pipeline(toy, tmp_path / "pilot", "series=[checkpoint-120, checkpoint-150]", "exposure=").fit()
    with pytest.raises(InputError, match=r"holds checkpoint 1\d0 .* after the cutoff 90"):
        forecast(toy, tmp_path / "out", f"pilots=[{tmp_path / 'pilot'}]")


def test_later_checkpoints_do_not_reach_a_backtests_forecasts(series, finished, tmp_path):
    replace_future(series, [150])
    changed = pipeline(series, tmp_path / "out", "backtest.start=120").backtest()
    models = ["probability", "no_weights", "prior", "strength_history", "last_strength", "markov", "shuffled_plan"]
    assert changed.predictions[models].equals(finished.predictions[models])
    assert not changed.predictions["outcome"].equals(finished.predictions["outcome"])
    said = ["view", "probability", "step", "components"]
    assert changed.backtest_onsets[said].equals(finished.backtest_onsets[said])
    for case in "other_documents", "random_walk":
        assert changed.cases[case]["probability"].equals(finished.cases[case]["probability"])


def test_the_backtest_scores_the_forecast_that_would_have_been_made(series, finished, tmp_path):
    shutil.rmtree(series / "checkpoint-150")
    made = pipeline(series, tmp_path / "out").forecast().forecast.sel(step=150).to_series()
    predictions = finished.predictions.set_index(["component", "feature"])
    assert set(predictions["cutoff"]) == {120}
    np.testing.assert_array_equal(predictions["probability"].astype(np.float32), made[predictions.index])
    assert 0 < (predictions["outcome"] != predictions["was"]).mean() < 0.4
