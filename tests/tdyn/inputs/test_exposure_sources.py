"""Where exposure comes from, and the plans that change it."""

import json
from itertools import product
from types import SimpleNamespace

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
from tests.conftest import written

TABLE = Exposure(pd.DataFrame({"step": [10.0, 40], "learning_rate": [0.1, 0.2], "a": [1, 0.5], "b": [0, 0.5]}))


def planned(plan, exposure=TABLE):
    schedule = Schedule(exposure, [Checkpoint(step, "/none") for step in (0, 10, 20)])
    source = SimpleNamespace(steps=[0, 10, 20], table=pd.DataFrame({"domain": ["a", "C"]}))
    return make_request(source, ForecastConfig(plans={"x": plan}), schedule).plans["x"].exposure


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


def test_a_plan_must_go_past_the_cutoff(tmp_path, caplog):
    with pytest.raises(InputError, match=r"plans\.x: .* ends at step 20, so it says nothing of the training after"):
        planned(written(tmp_path, "plan.csv", "step,lr\n10,0.1\n20,0.05"))
    assert planned(written(tmp_path, "plan.csv", "step,lr\n25,0.1")).clock([30]) == pytest.approx(4)
    assert "ends at step 25" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [("10,0.1", "ends at step 10, before checkpoint 20"), ("10,0\n20,0", "gives no training from step 10 to 20")],
)
def test_a_record_must_tell_of_training_up_to_the_last_checkpoint(rows, message, tmp_path):
    written(tmp_path, "tdyn-exposure.csv", f"step,learning_rate\n{rows}")
    with pytest.raises(InputError, match=message):
        Schedule(None, [Checkpoint(step, str(tmp_path / f"checkpoint-{step}")) for step in (10, 20)]).as_of(2)


def test_a_first_step_at_rate_zero_is_sound(caplog):
    exposure = Exposure(pd.DataFrame({"step": [1.0, 2], "learning_rate": [0, 0.1]}))
    for steps in [0, 1], [0, 1, 2]:
        Schedule(exposure, [Checkpoint(step, "/none") for step in steps])
    assert not caplog.text


def scheduled_rates(kind, warm_up, length, **options):
    scheduler = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], lr=3e-4), warm_up, length, options)
    return np.array([3e-4 * scheduler.lr_lambdas[0](step) for step in range(length)])


def trainer_state(folder, step, rates, tokens=0, every=20):
    logs = [{"step": at, "learning_rate": rates[at - 1], "loss": 1} for at in range(every, step + 1, every)]
    state = {"global_step": step, "max_steps": len(rates), "num_input_tokens_seen": tokens, "save_steps": 500}
    (folder / "trainer_state.json").write_text(
        json.dumps(state | {"log_history": [*logs, {"step": 1, "eval_loss": 1}]})
    )
    return Schedule(None, [Checkpoint(step, str(folder))]).as_of(1)


@pytest.mark.parametrize("warm_up", [0, 100])
@pytest.mark.parametrize("kind", ["linear", "cosine", "constant_with_warmup"])
def test_a_trainers_schedule_is_followed_past_its_log(kind, warm_up, tmp_path):
    rates = scheduled_rates(kind, warm_up, 1000)
    exposure = trainer_state(tmp_path, 410, rates)
    assert exposure.unit == "summed learning rate"
    steps = np.array([0, 200, 410, 600, 800])
    np.testing.assert_allclose(np.diff(exposure.clock(steps)), np.diff(np.r_[0, np.cumsum(rates)][steps]), rtol=0.03)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine_with_restarts", {}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("polynomial", {}),
        ("inverse_sqrt", {}),
        ("constant_with_warmup", {}),
    ],
)
def test_a_scheduler_is_recognised_from_a_few_rates(kind, options, tmp_path):
    for length, share, every in product([1800, 12_345], [0, 0.03, 0.2], [50, 500]):
        warm_up = int(share * length)
        rates = scheduled_rates(kind, warm_up, length, **options)
        first = (warm_up // 500 + 1) * 500
        for now in first, first + 1000:
            clock = trainer_state(tmp_path, now, rates, every=every).clock([500, now, length])
            expected = [rates[500:now].sum(), rates[now:].sum()]
            np.testing.assert_allclose(np.diff(clock), expected, rtol=0.02, err_msg=f"{length, warm_up, every, now}")


@pytest.mark.parametrize(
    ("rates", "now"),
    [
        (lambda: scheduled_rates("cosine_with_min_lr", 300, 5000, min_lr=7e-5), 1500),
        (lambda: scheduled_rates("warmup_stable_decay", 100, 5000, num_decay_steps=1700), 4000),
        (lambda: np.r_[np.zeros(4), scheduled_rates("cosine", 700, 5000)[:-4]], 2000),
    ],
    ids=["any floor", "stable", "skipped steps"],
)
def test_rarer_decays_are_continued(rates, now, tmp_path):
    rates = rates()
    remaining = np.diff(trainer_state(tmp_path, now, rates, every=500).clock([now, 5000]))
    assert remaining == pytest.approx(rates[now:].sum(), rel=0.02)


@pytest.mark.parametrize("now", [500, 1000])
def test_a_warm_up_that_has_not_ended_is_held_and_said_to_be(now, tmp_path):
    rates = scheduled_rates("cosine", 1300, 9000)
    exposure = trainer_state(tmp_path, now, rates, every=500)
    assert exposure.clock([now]) == pytest.approx(rates[:now].sum(), rel=0.01)
    assert "warm-up may go on" in exposure.origin
    with pytest.raises(InputError, match=f"ends at step {now}, before checkpoint 2000"):
        Schedule(read_given_exposure(tmp_path / "trainer_state.json"), [Checkpoint(2000, "/none")]).as_of(1)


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
    steps = np.array([715, 1430, 72_930, 115_000, 143_000])
    rates = exposure.clock(steps.tolist()) - exposure.clock((steps - 1).tolist())
    np.testing.assert_allclose(rates, [3e-4, 6e-4, 3e-4, 6.055e-5, 6e-5], rtol=1e-3)
    larger = Schedule(None, [Checkpoint(512, "EleutherAI/pythia-1b", "step512")]).as_of(1)
    assert larger.table["learning_rate"].max() == pytest.approx(2.5e-4)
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
