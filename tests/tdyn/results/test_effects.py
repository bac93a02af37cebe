import numpy as np
import pandas as pd
import pytest
import xarray as xr

from tdyn import relative_indirect_effect
from tdyn.results.derived.effects import audit_screen, component_onsets, edge_effects, feature_timeline
from tdyn.results.derived.refinement import refine_events
from tdyn.results.derived.removals import feature_removals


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
    assert audit_screen(effects.assign(task="t", floor=0.002, low=-1, high=1))["rate"].item() == 0.5


def test_the_timeline_brackets_the_start_of_use():
    present = np.array([[[0, 1, 0]], [[1, 1, 0]], [[1, 1, 0]], [[1, 1, 0]], [[1, 1, 0]]], bool)
    mask = xr.DataArray(present, [("step", [0, 10, 20, 30, 40]), ("component", ["L0.H0"]), ("feature", range(3))])
    rows = [(0, 10, "idle"), (0, 20, "undecided"), (0, 30, "used"), (0, 40, "idle"), (1, 0, "idle"), (1, 10, "idle")]
    effects = pd.DataFrame(rows, columns=["feature", "step", "verdict"]).assign(task="t", floor=0.002)
    effects["low"] = np.where(effects["verdict"] == "idle", 0, 0.1)
    jointly = effects[-1:].assign(verdict="used")
    timeline = feature_timeline(mask, effects, jointly)[["present", "idle", "matters", "used"]].fillna(-1)
    assert timeline.to_numpy().tolist() == [[10, 10, 20, 30], [0, 0, -1, 10], [-1] * 4]


MASK = xr.DataArray(np.ones((3, 9, 4), bool), [("step", [0, 10, 20]), ("component", range(9)), ("feature", range(4))])


def table(rows, method="gradient", **columns):
    """Make effects from rows of a step, a feature and an effect. A feature's edges are in consecutive components."""
    rows = pd.DataFrame(rows, columns=["step", "feature", "effect"]).astype({"step": int, "feature": int})
    rows = rows.assign(effect=rows["effect"].astype(float), component=rows.groupby(["step", "feature"]).cumcount())
    interval = {"low": rows["effect"] - 0.01, "high": rows["effect"] + 0.01}
    return rows.assign(**{"task": "t", "floor": 0.002, "method": method, **interval, **columns})


def refined(effects, events, ablated=(), steps=(0, 10, 20)):
    losses = pd.DataFrame({"task": "t", "step": steps})
    removals = feature_removals(effects, table(list(ablated), "exact"), losses, MASK)
    events = pd.DataFrame(events, columns=["step", "feature", "kind", "related"]).assign(evidence="")
    return refine_events(events, effects, removals)


def test_an_event_has_an_effect_only_where_it_was_measured():
    edges = [(10, 0, 15), (10, 0, 14), (10, 0, 13), (10, 1, 2), (10, 1, -3), (10, 2, 0.5), (10, 3, 0)]
    effects = table(edges, rare=[False] * 6 + [True])
    births = [(10, feature, "birth", ()) for feature in range(4)]
    events = refined(effects, [*births, (20, 0, "death", ()), (0, 0, "innate", ())], [(10, 0, 16)], steps=(0, 10))
    np.testing.assert_array_equal(events["effect_before"], [0, 0, 0, 0, 16, np.nan])
    np.testing.assert_array_equal(events["effect_after"], [16, np.nan, 0.5, np.nan, np.nan, 0])
    np.testing.assert_array_equal(events["edge_after"], [15, -3, 0.5, 0, np.nan, 0])
    assert events["method_after"].fillna("").tolist() == ["exact", "", "gradient", "", "", "absent"]
    unmeasured = refined(effects, [(0, 0, "innate", ())], steps=(10,))
    assert unmeasured[["task", "effect_before", "effect_after", "method_after"]].isna().all(axis=None)


@pytest.mark.parametrize(("after", "kind"), [(0.11, "split"), (0.4, "split"), (1.0, "undecided")])
@pytest.mark.parametrize("columns", [{}, {"rare": False}])
def test_a_split_must_conserve_its_effect(after, kind, columns):
    effects = table([(0, 0, 0.1), (0, 1, 0.1), (10, 0, 0.1), (10, 1, after)], **columns)
    event = refined(effects, [(10, 1, "split", (0,))]).iloc[0]
    assert event["kind"] == kind
    assert (event["effect_before"], event["effect_after"]) == pytest.approx((0.1, after))
    assert refined(effects.query("step == 10"), [(10, 1, "split", (0,))], steps=(10,))["kind"].item() == "split"


@pytest.mark.parametrize(
    ("rare", "kind"), [([False] * 10, "split"), ([None] + [False] * 9, "split"), (None, "undecided")]
)
def test_overlapping_edges_do_not_undo_a_split_unless_it_was_stored_so(rare, kind):
    effects = table([(0, 0, 0.1), *[(10, 1, 0.1)] * 9], rare=rare)
    assert refined(effects, [(10, 1, "split", (0,))])["kind"].item() == kind


def test_a_step_that_was_not_measured_has_no_share_and_hides_the_onset():
    losses = pd.DataFrame({"task": "t", "step": [10, 20]})
    shares = relative_indirect_effect(edge_effects(table([(20, 0, 0.3)]), losses, MASK, "t"), 0.002)
    np.testing.assert_array_equal(shares.sel(component=0, feature=0), [np.nan, 0, 1])
    coverage = losses.assign(component="L0.H0", effect=1.0, whole=1.0, coverage=1.0)
    assert component_onsets(coverage, [10, 20])["onset"].item() == 10
    assert component_onsets(coverage, [0, 10, 20])["onset"].isna().all()
