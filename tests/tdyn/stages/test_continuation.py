"""Running again and again beside a training job that deletes its old checkpoints."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tdyn import open_run
from tdyn.stages.cutoff.pilots import Pilot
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
        assert run.events.query(f"step <= {last}").drop(columns="used").equals(events.drop(columns="used"))
        np.testing.assert_array_equal(run.directions(0, "L1.MLP"), directions)
    assert run.losses["step"].tolist() == STEPS
    assert len(run.about["limited"]["tokens"]) == len(run.about["precision"]) == len(STEPS)
    assert sorted(set(run.outcomes["step"])) == [90, 120, 150]
    assert run.forecast.attrs["shares_fit"]
    assert redone(out, pipeline(series, out, ONE_TASK).run) == set()
    assert "step 60" in " ".join(json.loads((out / "summary.json").read_text())["findings"])


def test_attention_and_the_sizes_of_mechanisms_follow_a_continued_series(series, keep_only, finished, tmp_path):
    keep_only(0, 30, 60, 90)
    before = pipeline(series, tmp_path / "out").lineage().mechanisms
    keep_only(90, 120, 150)
    run = pipeline(series, tmp_path / "out").lineage()
    pd.testing.assert_frame_equal(run.attention_scores, finished.attention_scores)
    assert len(before) > 0
    assert run.mechanisms[: len(before)].equals(before)
    assert (before["known_until"] == 90).all()
    name, feature = run.mechanism_edges.query("mechanism == 0")[["component", "feature"]].to_xarray().values()
    sizes = run.strength.sel(component=name, feature=feature).clip(0).values @ run.firing_rate[feature]
    np.testing.assert_allclose(run.mechanism_sizes[0] / run.mechanism_sizes[0][90], sizes / sizes[3], rtol=1e-4)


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


def test_a_list_that_has_lost_its_first_folders_is_continued(series, keep_only, tmp_path):
    def fitted(*steps):
        listed = f"series=[{', '.join(f'checkpoint-{step}' for step in steps)}]"
        return pipeline(series, tmp_path / "out", listed).fit().about["steps"]

    assert fitted(0, 30, 60) == [0, 30, 60]
    assert fitted(30, 60) == [30, 60]  # the user's choice, because checkpoint 0 is still there
    keep_only(60, 90)
    assert fitted(60, 90) == fitted(60, 90) == [30, 60, 90]


def test_a_branch_that_shares_only_the_start_is_not_added(series, keep_only, tmp_path):
    branch = shutil.copytree(series, tmp_path / "branch", ignore=shutil.ignore_patterns("checkpoint-[36]0"))
    keep_only(0, 30, 60)
    pipeline(series, tmp_path / "out").fit()
    assert pipeline(branch, tmp_path / "out").fit().about["steps"] == [0, 90, 120, 150]


def test_a_new_job_in_the_same_folder_is_neither_added_nor_scored(series, keep_only, tmp_path, caplog):
    keep_only(0, 30, 60)
    pipeline(series, tmp_path / "out", "tasks=[]").run()
    keep_only(90)
    torch.manual_seed(1)
    config = AutoConfig.from_pretrained(series / "checkpoint-90")
    AutoModelForCausalLM.from_config(config).save_pretrained(series / "checkpoint-90")
    run = pipeline(series, tmp_path / "out", "tasks=[]", "forecast.steps=[120]").run()
    assert (run.about["steps"], len(run.outcomes)) == ([90], 0)
    assert "is of another run" in caplog.text


def test_a_forecast_is_scored_at_a_step_that_count_leaves_out(series, keep_only, tmp_path):
    few = "series={path: ., count: 3, spacing: linear}"
    keep_only(0, 30, 60)
    pipeline(series, tmp_path / "out", few, "forecast.steps=[90, 120]").forecast()
    keep_only(*STEPS)
    analysis = pipeline(series, tmp_path / "out", few)
    assert sorted(set(analysis.forecast().outcomes["step"])) == [90, 120]
    assert not {90, 120} <= set(analysis.source.steps)


def test_a_forecast_whose_step_was_never_seen_is_not_passed_over_in_silence(series, keep_only, tmp_path, caplog):
    keep_only(0, 30, 60)
    pipeline(series, tmp_path / "out").forecast()
    keep_only(0, 30, 60, 120)
    pipeline(series, tmp_path / "out").forecast()
    assert "is not scored at step 90: the series has gone past" in caplog.text


def test_a_folder_of_format_2_is_continued_with_all_its_results(series, keep_only, tmp_path):
    keep_only(0, 30, 60, 90)
    out = (old := pipeline(series, tmp_path / "out", ONE_TASK).run()).folder
    events, scores = old.events.drop(columns="used"), old.scores
    inputs = {}
    for path in out.glob("[!j]*/**/record.json"):
        inputs |= json.loads(path.read_text())["inputs"]
    (out / "run.json").write_text(json.dumps({"tdyn_format": 2, "inputs": inputs}))
    (out / "backtest" / "backtest.json").write_text('{"start": 0}')
    keep_only(90, 120)
    run = pipeline(series, out, ONE_TASK).run()
    assert run.events.query("step <= 90").drop(columns="used").equals(events)
    assert (run.scores.equals(scores), run.untraced, run.earlier) == (True, [], [])


def test_forecasts_go_by_the_whole_history_when_only_the_best_and_the_last_are_left(series, keep_only, tmp_path):
    keep_only(30, 60)
    pipeline(series, tmp_path / "out", "tasks=[]").run()
    keep_only(30, 90)
    assert pipeline(series, tmp_path / "out").forecast().forecast.attrs["shares_fit"]
    keep_only(120)
    run = pipeline(series, tmp_path / "out", "tasks=[]").run()
    assert [stored.about["steps"] for stored in run.stored_forecasts] == [[90], [120], [150]]
    assert sorted(set(run.outcomes["step"])) == [90, 120]


def test_a_forecast_whose_past_is_gone_is_not_made_again(series, keep_only, tmp_path):
    keep_only(0, 30, 60)
    pipeline(series, tmp_path / "out", "tasks=[]", "forecast.until=60").run()
    keep_only(90, 120)
    run = pipeline(series, tmp_path / "out", "tasks=[]", "forecast.until=60").run()
    assert (len(run.stored_forecasts), set(run.outcomes["step"])) == (1, {90})


def test_an_open_run_is_undisturbed_by_added_steps_and_other_tasks(series, keep_only, tmp_path):
    keep_only(0, 30, 60)
    run = pipeline(series, tmp_path / "out", ONE_TASK).run()
    assert (run.about["steps"], set(run.effects["task"])) == ([0, 30, 60], {"loss"})
    keep_only(60, 90)
    for tasks in ONE_TASK, "tasks=[loss:facts]":
        pipeline(series, tmp_path / "out", tasks).run()
    assert run.presence.sizes["step"] == run.readable.sizes["step"] == run.removals.sizes["step"] == 3
    assert (set(run.losses["task"]), run.events["step"].max()) == ({"loss"}, 60)


def test_a_log_that_revises_its_past_does_not_stop_the_continuation(series, keep_only, tmp_path):
    keep_only(30, 60)
    pipeline(series, tmp_path / "out").fit()
    table = pd.read_csv(series / "exposure.csv")
    table.assign(learning_rate=table["learning_rate"] * 1.003).to_csv(series / "exposure.csv", index=False)
    keep_only(60, 90)
    assert pipeline(series, tmp_path / "out").fit().about["steps"] == [30, 60, 90]


def test_lent_features_are_not_continued_once_the_lender_has_others(toy, series, keep_only, out, tmp_path, caplog):
    keep_only(30, 60)
    pipeline(series, tmp_path / "tracked", f"features_of={out}").fit()
    lender = pipeline(toy, out, "series={path: ., steps: [0, 90]}").fit()
    keep_only(60, 90)
    assert pipeline(series, tmp_path / "tracked", f"features_of={out}").fit().code.same_as(lender.code)
    assert "not continued, because its features_of differs" in caplog.text


def test_a_pilot_that_gains_steps_is_another_pilot(series, keep_only, tmp_path):
    keep_only(30, 60)
    before = Pilot.open(pipeline(series, tmp_path / "out").fit().folder)
    keep_only(60, 90)
    assert Pilot.open(pipeline(series, tmp_path / "out").fit().folder).identity != before.identity
