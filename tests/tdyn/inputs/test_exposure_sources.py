"""Where exposure comes from, and the plans that change it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import get_scheduler

from tdyn import InputError
from tdyn.config.schema import ForecastConfig
from tdyn.inputs.exposure.sources import Schedule, read_given_exposure
from tdyn.inputs.exposure.table import Exposure
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.stages.cutoff.request import choose_targets, make_request

TABLE = Exposure(pd.DataFrame({"step": [10.0, 40], "learning_rate": [0.1, 0.2], "a": [1, 0.5], "b": [0, 0.5]}))


def planned(plan, exposure=TABLE):
    schedule = Schedule(exposure, [Checkpoint(step, "/none") for step in (0, 10, 20)])
    return make_request([0, 10, 20], ForecastConfig(plans={"x": plan}), schedule, ["a", "C"]).plans["x"]


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ({"learning_rate": 0.05}, [3.5, 2.25, 1.25, 0]),
        ({"mix": {"B": 3, "c": 1}}, [5, 2, 2.5, 0.5]),
        ({"mix": {"a": 1}, "learning_rate": 0}, [3, 2, 1, 0]),
    ],
)
def test_a_plan_changes_only_what_it_names_and_only_after_the_cutoff(plan, expected):
    clocks = planned(plan).clocks([15, 20, 30], ["a", "b", "c"])
    np.testing.assert_allclose(clocks, [[2, 1.5, 0.5, 0], [3, 2, 1, 0], expected])


def test_a_plan_may_be_a_table(tmp_path):
    (tmp_path / "plan.csv").write_text("step,tokens\n10,5\n25,65\n30,70\n")
    exposure = planned(tmp_path / "plan.csv", Exposure(pd.DataFrame({"step": [40.0], "tokens": [400.0]})))
    np.testing.assert_allclose(exposure.clock([20, 25, 30, 50]), [200, 220, 225, 245])


def test_a_plans_tokens_go_on_from_those_at_the_cutoff(tmp_path):
    tokens = Exposure(pd.DataFrame({"step": [20.0], "tokens": [200.0]}))
    path = tmp_path / "plan.csv"
    path.write_text("step,tokens\n30,600\n40,1000\n")
    np.testing.assert_allclose(planned(path, tokens).clock([20, 25, 40]), [200, 400, 1000])
    with pytest.raises(InputError, match="changes nothing: training is measured in summed learning rate"):
        planned(path)
    path.write_text("step,tokens\n30,100\n")
    with pytest.raises(InputError, match="must count from the start"):
        planned(path, tokens)


@pytest.mark.parametrize(
    ("plan", "message"), [({"mix": {"a": 1}}, "mix so far"), ({"learning_rate": 1}, "rate so far")]
)
def test_a_plan_cannot_change_what_is_not_known(plan, message):
    with pytest.raises(InputError, match=message):
        planned(plan, None)


def trainer_state(folder, step, rates, tokens=0):
    logs = [{"step": at, "learning_rate": rates[at - 1], "loss": 1} for at in range(20, step + 1, 20)]
    state = {"global_step": step, "max_steps": len(rates), "num_input_tokens_seen": tokens}
    (folder / "trainer_state.json").write_text(
        json.dumps(state | {"log_history": [*logs, {"step": 1, "eval_loss": 1}]})
    )
    return Schedule(None, [Checkpoint(step, str(folder))]).as_of(1)


@pytest.mark.parametrize("warm_up", [0, 100])
@pytest.mark.parametrize("kind", ["linear", "cosine", "constant_with_warmup"])
def test_a_trainers_schedule_is_followed_past_its_log(kind, warm_up, tmp_path):
    scheduler = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], lr=1), warm_up, 1000)
    rates = [3e-4 * scheduler.lr_lambdas[0](step) for step in range(1000)]
    exposure = trainer_state(tmp_path, 410, rates)
    assert exposure.unit == "summed learning rate"
    steps = np.array([0, 200, 410, 600, 800])
    np.testing.assert_allclose(np.diff(exposure.clock(steps)), np.diff(np.r_[0, np.cumsum(rates)][steps]), rtol=0.03)


def test_two_logged_rates_are_enough_to_see_a_decay(tmp_path):
    exposure = trainer_state(tmp_path, 40, np.linspace(1, 0, 61)[1:].tolist())
    assert np.diff(exposure.clock([40, 60])) == pytest.approx(19 / 6)
    assert exposure.origin == "trainer_state.json, with its linear decay continued"


def test_a_trainer_that_has_logged_no_rate_gives_tokens_or_else_steps(tmp_path):
    assert trainer_state(tmp_path, 10, [1] * 50, tokens=640).clock([10, 20]) == pytest.approx([640, 1280])
    assert trainer_state(tmp_path, 10, [1] * 50).origin == "steps alone"


def test_a_state_that_counts_other_steps_is_not_used(tmp_path):
    trainer_state(tmp_path, 100, [1] * 200)
    assert Schedule(None, [Checkpoint(3, str(tmp_path))]).as_of(1).origin == "steps alone"


def test_a_broken_state_is_refused(tmp_path):
    (tmp_path / "state.json").write_text('{"log_history": []}')
    with pytest.raises(InputError, match=r"cannot read .*state\.json as a Trainer's state.*global_step"):
        read_given_exposure(tmp_path / "state.json")


def test_pythias_schedule_is_known_by_its_name():
    exposure = Schedule(None, [Checkpoint(512, "EleutherAI/pythia-160m-deduped", "step512")]).as_of(1)
    rates = np.diff(exposure.clock([714, 715, 1429, 1430, 142_999, 143_000]))[::2]
    np.testing.assert_allclose(rates, [3e-4, 6e-4, 6e-5], rtol=1e-3)
    assert Schedule(None, [Checkpoint(0, "EleutherAI/pythia-160m", "step512")]).as_of(1).origin == "steps alone"


@pytest.mark.parametrize(
    ("steps", "wanted", "expected"),
    [
        ([0, 10, 20, 30], {}, (4, {40: 1})),
        ([0, 10, 20, 30, 35], {"until": 33, "steps": [50, 40, 900]}, (4, {40: 1, 50: 2, 900: 87})),
        ([0, 1, 2, 4, 8, 16], {"steps": [32, 64]}, (6, {32: 1, 64: 2})),
        ([500], {}, (1, {1000: 1})),
        ([0, 10], {"until": 0, "steps": [10]}, (1, {10: 1})),
    ],
)
def test_targets_and_horizons(steps, wanted, expected):
    assert choose_targets(steps, ForecastConfig(**wanted)) == expected


@pytest.mark.parametrize(
    ("steps", "wanted", "message"),
    [
        ([10], {"until": 5}, "before the first"),
        ([0, 20], {"steps": [20]}, "not after the cutoff"),
        ([0], {}, "give the"),
    ],
)
def test_impossible_forecasts_are_refused(steps, wanted, message):
    with pytest.raises(InputError, match=message):
        choose_targets(steps, ForecastConfig(**wanted))
