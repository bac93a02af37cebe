"""Running again and again beside a training job that deletes its old checkpoints."""

import json
import shutil

import numpy as np
import pytest

from tdyn import open_run
from tests.conftest import pipeline, redone

STEPS = [0, 30, 60, 90, 120, 150]
ONE_TASK = "tasks=[loss]"


@pytest.fixture
def keep_only(toy, series):
    def keep_only(*steps):
        for folder in series.glob("checkpoint-*"):
            shutil.rmtree(folder)
        for step in steps:
            shutil.copytree(toy / f"checkpoint-{step}", series / f"checkpoint-{step}")

    return keep_only


def test_a_window_that_moves_on_keeps_its_features_and_scores_its_forecasts(series, keep_only, tmp_path):
    out, runs = tmp_path / "out", []
    for start in range(4):
        keep_only(*STEPS[start : start + 3])
        run = pipeline(series, out, ONE_TASK).run()
        runs.append((run.presence, run.effects, run.events, run.directions(0, "L1.MLP")))
    assert (run.about["steps"], run.about["features_until"], run.untraced, run.earlier) == (STEPS, 60, [], [])
    for presence, effects, events, directions in runs:
        last = presence["step"].max().item()
        assert run.presence.sel(step=slice(last)).equals(presence)
        assert run.effects.query(f"step <= {last}").equals(effects)
        assert run.events.query(f"step <= {last}").equals(events)
        np.testing.assert_array_equal(run.directions(0, "L1.MLP"), directions)
    assert run.losses["step"].tolist() == STEPS
    assert sorted(set(run.outcomes["step"])) == [90, 120, 150]
    assert run.forecast.attrs["shares_fit"]
    assert redone(out, pipeline(series, out, ONE_TASK).run) == set()
    assert "step 60" in " ".join(json.loads((out / "summary.json").read_text())["findings"])


def test_an_added_checkpoint_is_measured_as_tracking_would(toy, series, keep_only, tmp_path):
    keep_only(0, 30, 60)
    tracked = pipeline(series, tmp_path / "out").track(str(toy), tmp_path / "tracked")
    keep_only(60, 90)
    added = pipeline(series, tmp_path / "out").fit()
    np.testing.assert_allclose(added.strength.sel(step=90), tracked.strength.sel(step=90), atol=1e-5)


def test_with_no_checkpoint_in_common_the_first_new_step_has_no_events(series, keep_only, tmp_path):
    keep_only(0, 30, 60)
    pipeline(series, tmp_path / "out").lineage()
    keep_only(120, 150)
    run = pipeline(series, tmp_path / "out").lineage()
    assert (run.about["steps"], run.untraced) == ([0, 30, 60, 120, 150], [120])
    assert 120 not in set(run.events["step"])


def test_features_that_saw_deleted_later_checkpoints_reach_no_forecast(series, keep_only, out, tmp_path):
    keep_only(0, 30, 60, 90)
    run, fresh = (pipeline(series, folder).forecast() for folder in (out, tmp_path / "fresh"))
    assert run.forecast.equals(fresh.forecast)
    assert run.about["steps"] == STEPS


def test_another_setting_after_a_deletion_keeps_the_deleted_steps_in_earlier(series, keep_only, finished, out):
    keep_only(90, 120, 150)
    run = pipeline(series, out, "seed=1").fit()
    assert run.about["steps"] == [90, 120, 150]
    assert open_run(out).earlier[-1].presence.equals(finished.presence)


def test_queries_read_the_checkpoints_that_are_left(series, keep_only, out):
    keep_only(120, 150)
    effects = pipeline(series, out).indirect_effects("loss", method="gradient")
    assert list(effects["step"]) == [120, 150]
