"""Look-aheads, plans that intervene, and onsets, through the pipeline."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from transformers import AutoModelForCausalLM

import tdyn.stages.cutoff.look_ahead
from tdyn import InputError, brier_skill
from tdyn.findings import findings
from tdyn.results.derived.scores import score_onsets
from tdyn.stages.cutoff.onsets import with_outcomes
from tdyn.toy.config import ToyConfig
from tdyn.toy.training import train_toy
from tests.conftest import pipeline, written

PLANS = "{frozen: {freeze: [L0.H0, L0.MLP]}, cut: {ablate: L1.H1}, new: {add: {text: %s, share: 0.5}}}"


@pytest.fixture(scope="module")
def planned(toy, tmp_path_factory):
    """The toy has never seen copying, which the added text is. The second call scores the forecast."""
    folder = tmp_path_factory.mktemp("plans")
    rows = map(json.loads, (toy / "probe.jsonl").read_text().splitlines())
    text = written(folder, "new.txt", "\n\n".join(row["text"] for row in rows if row["domain"] == "copy"))
    overrides = "forecast.until=120", f"forecast.plans={PLANS % text}"
    pipeline(toy, folder / "out", *overrides).forecast()
    return pipeline(toy, folder / "out", *overrides).forecast()


def test_each_intervention_shows_in_the_forecast(planned):
    probability, was = planned.forecast_plans["probability"].sel(step=150), planned.stored_forecasts[0].strength
    switches = abs(probability - (was >= planned.forecast.attrs["threshold"])).sum("feature")
    # A frozen head's strengths still move with its inputs.
    assert switches.sel(plan="frozen", component="L0.H0") < 0.8 * switches.sel(plan="default", component="L0.H0")
    assert probability.sel(plan="cut", component="L1.H1").max() < 0.001
    assert switches.sel(plan="new").sum() > 1.2 * switches.sel(plan="default").sum()
    assert planned.plan_comparison["novelty"].isna().tolist() == [False, True, True, True]


def test_the_weights_add_skill_and_the_forecast_without_them_is_kept(toy, planned, tmp_path):
    assert brier_skill(planned.outcomes, "default", "no_weights")["skill"] > 0
    assert planned.forecast.attrs["look_ahead"]["optimizer_state"] is False
    blind = pipeline(toy, tmp_path, "forecast.until=120", "look_ahead.passes=0").forecast()
    np.testing.assert_array_equal(blind.forecast, planned.forecast_without_weights)
    assert any("no look-ahead" in sentence and "passes is 0" in sentence for sentence in findings(blind))


def test_a_branch_that_freezes_is_forecast_better_with_its_own_plan(toy, planned, tmp_path):
    config = ToyConfig.model_validate_json((toy / "toy.json").read_text())
    branch = train_toy(config.model_copy(update={"freeze": {120: ["L0.H0", "L0.MLP"]}}), tmp_path / "s", progress=False)
    out = shutil.copytree(planned.folder, tmp_path / "out")
    outcomes = pipeline(branch.parent, out, "forecast.until=120").forecast().outcomes
    frozen, usual = (
        table[table["forecast"] == planned.stored_forecasts[0].name] for table in (outcomes, planned.outcomes)
    )
    assert (
        brier_skill(frozen, "plan:frozen", "default")["skill"]
        > 0
        > brier_skill(usual, "plan:frozen", "default")["skill"]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["forecast.plans={a: {freeze: L7.H0}}"], "forecast.plans.a: 'L7.H0' is no head or whole MLP"),
        (["forecast.plans={a: {ablate: L0.H0}}", "look_ahead.passes=0"], "needs a look-ahead, but look_ahead.passes"),
        (["forecast.plans={a: {ablate: L0.H0}}", "budget.memory=1e-4"], "needs a look-ahead, but training needs"),
        (["forecast.plans={a: {add: {text: absent.txt, share: 0.1}}}"], "forecast.plans.a: .*absent.txt"),
        (["look_ahead.text=absent.txt"], "look_ahead.text: .*absent.txt"),
    ],
)
def test_what_a_look_ahead_cannot_do_is_refused_before_any_work(overrides, message, toy, tmp_path):
    with pytest.raises(InputError, match=message):
        pipeline(toy, tmp_path / "out", *overrides).forecast()
    assert not (tmp_path / "out").exists()


def test_a_look_ahead_trains_on_nothing_that_it_measures_and_resumes_the_optimiser(series, tmp_path, monkeypatch):
    seen, train = [], tdyn.stages.cutoff.look_ahead.train_ahead
    monkeypatch.setattr(
        tdyn.stages.cutoff.look_ahead, "train_ahead", lambda *given: seen.append(given) or train(*given)
    )
    model, ids = AutoModelForCausalLM.from_pretrained(series / "checkpoint-120"), torch.arange(2, 130).view(8, 16) % 60
    optimiser = torch.optim.AdamW(model.parameters())
    model(ids, labels=ids).loss.backward()
    optimiser.step()
    torch.save(optimiser.state_dict(), series / "checkpoint-120" / "optimizer.pt")
    job = pipeline(series, tmp_path / "out", "forecast.until=120", "look_ahead.text=probe.jsonl")
    about = job.forecast().forecast.attrs["look_ahead"]
    assert (about["text"], about["optimizer_state"]) == ("look_ahead.text", True)
    assert [given[4] is not None for given in seen] == [False, False, True]
    folds = job.source.folds.view_as(job.source.ids)[:, 1]
    measured = set(map(tuple, job.source.ids[(folds >= 0) & (folds < 4)].tolist()))
    assert not measured & {tuple(row) for given in seen for row in given[1].flatten(0, 1).tolist()}


def test_onset_forecasts_are_stored_for_each_plan_and_scored(planned, finished):
    said, roles = planned.onset_forecast, finished.roles.max("component")
    assert list(said)[:7] == ["plan", "view", "probability", "step", "low", "high", "components"]
    assert said["plan"].unique().tolist() == ["default", "frozen", "cut", "new"]
    np.testing.assert_allclose(said["role"], roles.sel(step=120, view=said["view"].to_numpy()), atol=1e-6)
    assert "induction" in set(said["view"])
    for scored in planned.onset_outcomes, finished.backtest_onsets:
        assert scored["formed"].tolist() == (roles.sel(step=150, view=scored["view"].to_numpy()) >= 0.1).values.tolist()
    own = said[said["plan"] == "default"]
    assert finished.backtest_onsets["probability"].tolist() == pytest.approx(own["probability"].tolist())
    assert planned.onset_scores[["of", "forecasts"]].to_numpy().tolist() == [["stored", len(own)]]


def test_onsets_are_dated_and_scored_from_the_later_roles():
    said = pd.DataFrame(
        {
            "view": ["early", "late", "never"],
            "probability": [0.9, 0.2, 0.6],
            "step": [140, np.nan, 300],
            "low": [120, np.nan, 200],
            "high": [160, np.nan, 400],
            "components": [("L0.H1",), (), ("L0.H0",)],
            "role": [0.05, 0.0, 0.0],
        }
    )
    roles = [[[0, 0, 0], [0.15, 0, 0]], [[0, 0.2, 0], [0.3, 0, 0.09]]]
    later = xr.DataArray(roles, [("step", [200, 300]), ("component", ["L0.H0", "L0.H1"]), ("view", said["view"])])
    scored = with_outcomes(said, 100, later)
    assert scored["onset"].tolist()[:2] == [150, 250]
    assert scored["component"].tolist()[:2] == ["L0.H1", "L0.H0"]
    counts = {"forecasts": 3, "onsets": 2, "foreseen": 1, "false_alarms": 1}
    scores = {"brier": (0.01 + 0.64 + 0.36) / 3, "median_error": 10, "covered": 0.5, "named": 0.5}
    assert score_onsets(scored) == pytest.approx(counts | scores)


def test_a_rate_that_is_not_the_weights_own_does_not_wreck_the_look_ahead(series, tmp_path, monkeypatch):
    exposure = pd.read_csv(series / "exposure.csv")
    exposure.assign(learning_rate=exposure["learning_rate"] / 1.5e-3).to_csv(series / "exposure.csv", index=False)
    rates = []
    monkeypatch.setattr(tdyn.stages.cutoff.look_ahead, "train_ahead", lambda *given: rates.append(given[2]))
    pipeline(series, tmp_path / "out", "forecast.until=120").forecast()
    assert len(rates) == 3
    assert 1e-3 < max(rates) < 1.5e-2
