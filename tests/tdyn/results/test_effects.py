import numpy as np
import pandas as pd
import pytest
import xarray as xr

from tdyn import relative_indirect_effect
from tdyn.results.effects import audit_screen, feature_timeline
from tdyn.results.refinement import refine_events


def test_relative_effects_are_shares_and_undefined_without_an_effect(finished):
    effects = xr.DataArray(
        [[0.1, 0, 1e-5], [-0.3, 0, 1e-5], [0, 0, 0]], dims=["step", "feature"], attrs={"floor": 1e-3}
    )
    expected = [[0.25, np.nan, np.nan], [0.75, np.nan, np.nan], [0, np.nan, np.nan]]
    np.testing.assert_allclose(relative_indirect_effect(effects), expected)
    totals = finished.relative_effects("loss:sums", [0, 90, 150]).sum("step", skipna=False).values
    assert np.isnan(totals).any()
    assert totals[~np.isnan(totals)] == pytest.approx(1)


def test_the_audit_counts_effects_beyond_the_floor_either_way():
    effects = pd.DataFrame({"effect": [0.001, 0.003, -0.003, 0, 9], "audit": [True] * 4 + [False]})
    assert audit_screen(effects.assign(task="t", floor=0.002))["rate"].item() == 0.5


def test_the_timeline_brackets_the_start_of_use():
    present = np.array([[[0, 1, 0]], [[1, 1, 0]], [[1, 1, 0]], [[1, 1, 0]], [[1, 1, 0]]], bool)
    mask = xr.DataArray(present, [("step", [0, 10, 20, 30, 40]), ("component", ["L0.H0"]), ("feature", range(3))])
    rows = [(0, 10, "idle"), (0, 20, "undecided"), (0, 30, "used"), (0, 40, "idle"), (1, 0, "idle"), (1, 10, "idle")]
    effects = pd.DataFrame(rows, columns=["feature", "step", "verdict"]).assign(task="t", floor=0.002)
    effects["low"] = np.where(effects["verdict"] == "idle", 0, 0.1)
    jointly = effects[-1:].assign(verdict="used")
    timeline = feature_timeline(mask, effects, jointly)[["present", "idle", "matters", "used"]].fillna(-1)
    assert timeline.to_numpy().tolist() == [[10, 10, 20, 30], [0, 0, -1, 10], [-1] * 4]


@pytest.mark.parametrize(("after", "kind"), [(0.11, "split"), (0.4, "split"), (1.0, "undecided")])
def test_a_split_must_conserve_its_effect(after, kind):
    mask = xr.DataArray(np.ones((2, 1, 2), bool), [("step", [0, 10]), ("component", ["L0.H0"]), ("feature", range(2))])
    effects = pd.DataFrame({"step": [0, 0, 10, 10], "feature": [0, 1, 0, 1], "effect": [0.1, 0.1, 0.1, after]})
    effects = effects.assign(task="t", floor=0.002, low=effects["effect"] - 0.01, high=effects["effect"] + 0.01)
    events = pd.DataFrame([{"step": 10, "feature": 0, "kind": "split", "related": (1,), "evidence": ""}])
    refined = refine_events(events, effects, pd.DataFrame({"feature": [0, 1], "used": [10, 0]}), mask).iloc[0]
    assert (refined["kind"], refined["used"]) == (kind, 10)
    assert (refined["effect_before"], refined["effect_after"]) == pytest.approx((0.2, 0.1 + after))
