"""What look-aheads add, on histories where it is known how much they see."""

from dataclasses import replace

import numpy as np
import pytest

from tdyn.forecast.forecaster import Forecaster
from tdyn.forecast.look_ahead import LookAhead
from tests.tdyn.forecast.test_forecasters import brier, history_of, noise, plan_for, strengths, switches

CHANGES = 0.2 * noise(9)
STRENGTH = strengths(CHANGES)


@pytest.fixture(scope="module")
def forecaster():
    return Forecaster(history_of(STRENGTH[:-1]))


def look_ahead(steady, planned=None, ablated=(), intervenes=False):
    return LookAhead(steady, planned, 1.0, np.isin(np.arange(8), ablated), intervenes)


def skill(forecaster, steady):
    plan = plan_for(forecaster.history)
    with_weights, without = (brier(forecaster.default(plan, each), STRENGTH[-1]) for each in (look_ahead(steady), None))
    return 1 - with_weights / without


def test_look_aheads_that_see_half_of_the_variance_gain_what_theory_says(forecaster):
    # The Brier score goes with the standard deviation that is left.
    assert skill(forecaster, CHANGES[-3:] + 0.2 * noise(3, seed=2)) == pytest.approx(1 - 0.5**0.5, abs=0.06)


def test_look_aheads_that_see_nothing_cost_next_to_nothing(forecaster):
    assert skill(forecaster, 0.3 * noise(3, seed=2)) > -0.01


def test_what_all_look_aheads_get_wrong_alike_is_taken_out_by_the_control(forecaster):
    assert skill(forecaster, CHANGES[-3:] + noise(1, seed=2)) > 0.15


def test_a_look_ahead_with_none_to_rehearse_is_not_trusted(forecaster):
    assert skill(forecaster, noise(1, seed=2)) == 0


def test_with_no_training_planned_a_look_ahead_moves_nothing(forecaster):
    probability = forecaster.default(plan_for(forecaster.history, 0), look_ahead(CHANGES[-3:]))
    assert switches(forecaster, probability).mean() < 0.001


def test_a_frozen_component_keeps_its_edges_and_an_ablated_one_loses_them(forecaster):
    steady, plan = 0.2 * noise(3, seed=2), plan_for(forecaster.history)
    planned = steady[-1] * (np.arange(8) != 0)[:, None]
    usual = forecaster.default(plan, look_ahead(steady))
    held = forecaster.default(plan, look_ahead(steady, planned, ablated=[1], intervenes=True))
    assert switches(forecaster, held)[0].mean() < 0.001 < 0.03 < switches(forecaster, usual)[0].mean()
    assert held[1].max() < 0.001
    np.testing.assert_allclose(held[2:], usual[2:], atol=0.01)


def test_last_strength_is_corrected_for_a_code_that_has_seen_the_history_as_the_default_is(forecaster):
    seen = Forecaster(replace(forecaster.history, in_sample=True))
    plan = plan_for(forecaster.history)
    of_default, of_baseline = (
        getattr(seen, model)(plan) - getattr(forecaster, model)(plan) for model in ("default", "last_strength")
    )
    assert of_baseline.mean() == pytest.approx(of_default.mean(), rel=0.3)
    assert of_default.mean() > 0.002


def test_what_freezing_does_to_other_components_counts_no_more_than_a_steady_look_ahead(forecaster):
    steady, plan = 0.2 * noise(3, seed=2), plan_for(forecaster.history)
    strayed = replace(look_ahead(steady, steady[-1] + 0.1 * noise(1, seed=3)[0], intervenes=True), only_freezes=True)
    # These look-aheads foresee nothing, and the rehearsal shows it.
    assert np.abs(forecaster.default(plan, strayed) - forecaster.default(plan, look_ahead(steady))).max() < 0.06
