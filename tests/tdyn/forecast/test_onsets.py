"""Onset forecasts, on made-up runs in which a role grows once there has been enough of one domain."""

import numpy as np
import pytest
from scipy.special import expit

from crosscoders import Layout
from tdyn.forecast.onsets.forecaster import OnsetForecaster, Teachers
from tdyn.forecast.onsets.roles import Course, RoleHistory, RoleRun, find_onset

LAYOUT = Layout.of(dict.fromkeys(["L0.H0", "L0.H1", "L1.H0", "L1.H1", "L1.H2", "L1.MLP"], 4))
VIEWS = ["token", "previous", "induction", "next"]
STEPS = np.arange(0, 2001, 50)


def course(joins=400, share=0.5, rate=1e-3, unit="summed learning rate"):
    steps = np.arange(0, 8001, 10)
    looped = (steps - joins).clip(0) * rate * share
    return Course(steps, steps * rate, {"prose": steps * rate - looped, "looped": looped}, unit)


def run(needs, head=3, seed=0, warning=0.1, **plan):
    """Induction is half grown after so much looped training, and a previous-token head a `warning` before that."""
    training = course(**plan)
    looped = np.interp(STEPS, training.steps, training.clock_by_domain["looped"])
    by_domain = np.random.default_rng(seed).uniform(0, 0.008, (len(STEPS), 2, 6, 4))
    by_domain[..., 0] = 0.9
    by_domain[:, 1, 0, 1] += 0.15 + 0.6 * expit((looped + warning - needs) / 0.03)
    by_domain[:, 1, head, 2] += 0.4 * expit((looped - needs) / 0.02)
    return RoleRun(RoleHistory(LAYOUT, VIEWS, ["prose", "looped"], STEPS, by_domain.mean(1), by_domain), training)


def forecast(own, cutoff, teachers, plan=None, by=2000, held=()):
    forecaster = OnsetForecaster(own.history.up_to(int((cutoff >= STEPS).sum())), teachers)
    return {said.view: said for said in forecaster.forecast(plan or own.course, by, held)}


@pytest.fixture(scope="module")
def many():
    needs = np.random.default_rng(1).uniform(0.2, 0.6, 12)
    return Teachers([run(need, 2 + seed % 3, seed, joins=100 * (seed % 4 + 1)) for seed, need in enumerate(needs)])


def test_an_onset_is_where_the_largest_role_reaches_a_tenth():
    roles = np.array([[0.0, 0.01], [0.05, 0.02], [0.11, 0.25]])
    assert find_onset(np.array([0, 100, 200]), roles) == (pytest.approx(125), 1, 2)
    assert find_onset(np.array([0, 100]), roles[:2]) is find_onset(np.array([200]), roles[2:]) is None


def test_one_pilot_dates_the_onset_by_the_training_on_its_domain():
    own, pilot = run(0.3, joins=800, share=0.4), Teachers([run(0.3, seed=1, joins=200, share=0.8)])
    said = forecast(own, 600, pilot)
    assert set(said) == {"induction", "next"}
    assert (said["induction"].basis, said["induction"].domains) == ("pilots", ("looped",))
    assert said["induction"].step == pytest.approx(own.history.onset("induction").step, abs=100)
    assert 800 < said["induction"].low < said["induction"].step < said["induction"].high
    assert said["next"].probability < 0.1 < 0.6 < said["induction"].probability
    assert np.isnan(said["next"].step)


def test_a_plan_without_the_driving_domain_makes_the_onset_unlikely(many):
    own = run(0.3, joins=800)
    with_it, without = (forecast(own, 600, many, course(800, share))["induction"] for share in (0.5, 0))
    assert without.probability < 0.1 < 0.7 < with_it.probability
    assert without.components == ()


def test_the_chance_grows_with_the_step_asked_for(many):
    chances = [forecast(run(0.4), 600, many, by=step)["induction"].probability for step in (601, 900, 1300, 3000)]
    assert chances == sorted(chances)
    assert chances[0] < 0.01 < 0.85 < chances[-1]


def test_pilots_show_which_role_feeds_another_and_it_tells_an_early_run_from_a_late_one(many):
    assert many.analogues("induction", VIEWS, course()).feeders[0] == "previous"
    early, late = (forecast(run(needs), 800, many)["induction"] for needs in (0.31, 0.55))
    assert early.high < late.step
    assert early.low < run(0.31).history.onset("induction").step < early.high


def test_the_component_in_which_the_role_stirs_is_named_unless_the_plan_holds_it(many):
    own = run(0.3, head=4)
    assert forecast(own, 850, many)["induction"].components[0] == "L1.H2"
    held = forecast(own, 850, many, held=["L1.H2"])["induction"]
    assert set(held.components) == {"L1.H0", "L1.H1"}
    assert forecast(own, 850, many, held=LAYOUT.names)["induction"].probability == 0


def test_with_no_pilot_a_growing_role_is_extrapolated_and_a_flat_one_gets_a_base_rate():
    own = run(0.3, share=0.25)
    growing, flat = (forecast(own, cutoff, Teachers())["induction"] for cutoff in (1450, 800))
    assert (growing.basis, growing.components[0], flat.basis) == ("extrapolation", "L1.H1", "base rate")
    assert growing.low < own.history.onset("induction").step < growing.high
    assert flat.probability < 0.25 < 0.5 < growing.probability


def test_a_pilot_whose_training_is_known_in_another_unit_is_compared_by_steps():
    own, pilot = run(0.3), run(0.3 * 1e3, seed=1, rate=1.0, unit="tokens", warning=100)
    said = forecast(own, 500, Teachers([pilot]))["induction"]
    assert said.low < own.history.onset("induction").step < said.high
