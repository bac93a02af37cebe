"""The forecast and backtest stages."""

import json
import re
import shutil

import numpy as np
import pytest

from tdyn import brier_skill, open_run
from tdyn.findings import findings
from tdyn.model.activations import ModelActivations
from tdyn.stages.backtest import backtest_series
from tdyn.toy.config import ToyConfig
from tdyn.toy.training import train_toy
from tests.conftest import pipeline, redone


def set_aside(series, *steps):
    for step in steps:
        (series / f"checkpoint-{step}").rename(series / f"aside-{step}")


def arrive(series, step):
    (series / f"aside-{step}").rename(series / f"checkpoint-{step}")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def backtested(toy, finished, tmp_path_factory):
    return pipeline(toy, shutil.copytree(finished.folder, tmp_path_factory.mktemp("all") / "run")).backtest()


def test_a_forecast_is_kept_and_scored_when_its_checkpoints_arrive(series, backtested, tmp_path, monkeypatch):
    out = tmp_path / "out"
    set_aside(series, 120, 150)
    first = pipeline(series, out, "forecast.steps=[120, 150]").forecast()
    said, saved = first.forecast, files(out / "forecast")
    assert (said.attrs["cutoff"], said.attrs["prospective"], first.novelty.shape) == (90, True, (2, 6))
    assert first.outcome_scores.empty

    arrive(series, 120)
    models_run, run_model = [], ModelActivations._run
    monkeypatch.setattr(ModelActivations, "_run", lambda *given: models_run.append(given[2]) or run_model(*given))
    written = redone(out, pipeline(series, out).forecast)
    assert sorted(name.split("/")[0] for name in written) == ["extract", "forecast", "outcomes"]
    assert models_run == [4]
    assert redone(out, pipeline(series, out).forecast) == set()

    arrive(series, 150)
    run = pipeline(series, out, "forecast.steps=[120, 150]").forecast()
    assert saved.items() <= files(out / "forecast").items()
    assert [each.about["cutoff"] for each in run.stored_forecasts] == [90, 120, 150]
    assert run.stored_forecasts[0].probability.equals(said)
    assert run.forecast.attrs["cutoff"] == 150
    scores = run.outcome_scores.query("model == 'default'")
    assert scores[["cutoff", "step"]].to_numpy().tolist() == [[90, 120], [90, 150], [120, 150]]
    columns = ["cutoff", "step", "component", "feature", "was", "outcome", "probability", "last_strength"]
    assert run.outcomes[columns].equals(backtested.predictions.query("cutoff >= 90")[columns].reset_index(drop=True))
    np.testing.assert_allclose(run.outcome_novelty["rise"], backtested.backtest_novelty.query("cutoff >= 90")["rise"])
    assert any(f"stored forecast {run.stored_forecasts[0].name}, of step 120" in each for each in findings(run))


def test_a_forecast_is_scored_after_its_own_checkpoints_are_deleted(series, tmp_path):
    pipeline(series, tmp_path / "out", "forecast.until=90").forecast()
    set_aside(series, 0, 30, 60, 90)
    assert set(pipeline(series, tmp_path / "out").forecast().outcomes["step"]) == {120}


def test_a_forecast_with_a_fixed_cutoff_is_scored_by_the_next_call(series, tmp_path, caplog):
    def again():
        return pipeline(series, tmp_path / "out", "forecast={until: 90, steps: [120, 150]}").forecast()

    assert again().outcomes.empty
    (series / "checkpoint-150" / "model.safetensors").write_bytes(b"half written")
    assert set(again().outcomes["step"]) == {120}
    assert "not scored at step 150" in caplog.text


@pytest.mark.parametrize("cause", ["its checkpoint 90 was another", "in another place", "its probe was another"])
def test_a_forecast_is_not_scored_against_another_series(cause, series, tmp_path, caplog):
    pipeline(series, tmp_path / "out", "forecast.until=90").forecast()
    if "checkpoint" in cause:
        shutil.copy(series / "checkpoint-60" / "model.safetensors", series / "checkpoint-90")
    if "place" in cause:
        set_aside(series, 30, 60, 90)
        series = series.rename(tmp_path / "elsewhere")
    run = pipeline(series, tmp_path / "out", f"seed={int('probe' in cause)}").forecast()
    assert (len(run.outcomes), len(run.stored_forecasts)) == (0, 2)
    assert cause in caplog.text


def test_another_question_at_the_same_cutoff_overwrites_nothing(toy, tmp_path):
    asked = ["forecast.until=90"], ["forecast.until=90", "forecast.steps=[150]"], ["forecast.until=90"]
    hashes = [pipeline(toy, tmp_path, *each).forecast().forecast.attrs["hash"] for each in asked]
    assert hashes[0] == hashes[2] != hashes[1]
    assert len(open_run(tmp_path).stored_forecasts) == 2


def test_a_series_too_short_to_learn_from_gets_last_strength_and_says_so(toy, backtested, tmp_path):
    run = pipeline(toy, tmp_path, "forecast.until=30").forecast()
    assert run.forecast.attrs["from_last_strength"] == [60]
    assert re.search("too short to learn from.*this is last strength", (tmp_path / "summary.json").read_text())
    rows = backtested.predictions.query("cutoff == 30 and horizon == 1").set_index(["component", "feature"])
    np.testing.assert_array_equal(rows["last_strength"], run.forecast.sel(step=60).to_series()[rows.index])


def test_with_no_exposure_the_forecast_says_that_it_has_steps_alone(toy, tmp_path):
    run = pipeline(toy, tmp_path, "exposure=").forecast()
    assert any("from steps alone" in sentence for sentence in findings(run))


def test_the_backtest_takes_every_cutoff_and_horizon_and_goes_early_to_late(backtested):
    taken = backtested.predictions.groupby("cutoff")["horizon"].unique().map(list).to_dict()
    assert taken == {30: [1, 2, 4], 60: [1, 2], 90: [1, 2], 120: [1]}
    assert backtested.cases["early_to_late"][["cutoff", "step"]].drop_duplicates().to_numpy().tolist() == [[30, 150]]
    assert set(backtested.cases["mix_change"].query("horizon == 1")["cutoff"]) == {60}
    assert not backtested.scores.duplicated(["model", "horizon"]).any()
    summary = json.loads((backtested.folder / "summary.json").read_text())
    assert {row["case"] for row in summary["case_scores"]} == set(backtested.cases)
    assert len(backtested.cases) == 4
    gains = backtested.input_gains.set_index("input")
    assert list(gains.index) == ["mask", "older history", "strength", "exposure", "weights"]
    assert (gains.loc["mask", ["skill_low", "walk_skill_low"]] > 0.2).all()


def test_a_later_start_leaves_out_earlier_cutoffs_but_for_early_to_late(toy, backtested, tmp_path):
    out = shutil.copytree(backtested.folder, tmp_path / "out")
    assert redone(out, pipeline(toy, out, "backtest.start=90").backtest) == set()
    run = open_run(out)
    assert set(run.predictions["cutoff"]) == set(run.cases["random_walk"]["cutoff"]) == {90, 120}
    assert set(run.cases["early_to_late"]["cutoff"]) == {30}


def test_a_cutoff_reads_a_bounded_number_of_checkpoints(tmp_path, monkeypatch):
    config = ToyConfig(steps=30, save_every=1, width=16, heads=2, layers=1, context=16, probe_documents=40)
    series, read, whole = train_toy(config, tmp_path / "s", progress=False).parent, set(), ModelActivations.read_packed
    job = pipeline(series, tmp_path / "out", "dictionary.anchors=3")
    job.fit()
    monkeypatch.setattr(ModelActivations, "read_packed", lambda *given: read.add(given[1]) or whole(*given))
    with job._locked():
        backtest_series(job._context(), [], [29])
    assert 10 < len(read) <= 10 + 3 + 1


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    """Two runs that are one until step 200."""
    folder, trunk = tmp_path_factory.mktemp("branches"), {"grammar": 1, "facts": 1}
    sizes = {"steps": 240, "save_every": 40, "width": 32, "context": 16, "probe_documents": 256}
    toys = {"same": ToyConfig(mix={0: trunk}, **sizes), "sums": ToyConfig(mix={0: trunk, 200: {"sums": 1}}, **sizes)}
    return {name: train_toy(toy, folder / name, progress=False).parent for name, toy in toys.items()}


def test_each_branch_is_forecast_better_with_its_own_plan(branches, tmp_path):
    plans = {name: str(folder / "exposure.csv") for name, folder in branches.items()}
    sizes = "dictionary.features=128"
    trunk = pipeline(branches["same"], tmp_path, sizes, "forecast.until=200", f"forecast.plans={plans}").forecast()
    compared = trunk.plan_comparison.set_index("plan")
    assert compared.loc["same", "difference"] < 1e-3
    assert (compared.loc["sums", ["switch_on", "novelty"]] > compared.loc["same", ["switch_on", "novelty"]]).all()
    for own, other in ("same", "sums"), ("sums", "same"):
        outcomes = pipeline(branches[own], tmp_path, sizes).forecast().outcomes
        assert brier_skill(outcomes, f"plan:{own}", f"plan:{other}")["skill"] > 0


def test_a_pilot_lets_a_short_series_learn(toy, branches, tmp_path):
    pipeline(branches["sums"], tmp_path / "pilot").fit()
    run = pipeline(toy, tmp_path / "out", "forecast.until=30", f"pilots=[{tmp_path / 'pilot'}]").forecast()
    assert (run.forecast.attrs["learned"], run.forecast.attrs["pilots"]) == (True, ["pilot"])
