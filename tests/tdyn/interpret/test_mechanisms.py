import json

import numpy as np
import pytest
from scipy.sparse import csr_array

import tdyn
from tdyn.interpret.arrivals import Course
from tdyn.interpret.mechanisms import share_spanned
from tests.conftest import pipeline
from tests.tdyn.interpret.scripted import scripted_pipeline, scripted_series


def traced(folder, **script):
    return scripted_pipeline(scripted_series(folder / "series", **script), folder / "out").lineage()


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("scripted"))


def test_each_job_is_one_mechanism_with_its_view_place_and_step(scripted):
    table = scripted.mechanisms
    assert table["view"].tolist() == ["previous", "induction", "none"]
    assert table["components"].tolist() == [("L0.H0",), ("L1.H1",), ("L1.MLP",)]
    np.testing.assert_allclose(table["onset"], [150, 450, 750], atol=10)
    assert table["recurs"].all()
    assert not table["transient"].any()
    assert set(table["origin"]) == {"new"}


def test_the_findings_lead_with_the_mechanisms(scripted):
    summary = json.loads((scripted.folder / "summary.json").read_text(encoding="utf-8"))
    assert [row["name"] for row in summary["mechanisms"]] == scripted.mechanisms["name"].tolist()
    assert all(any(name in text for text in summary["findings"][:3]) for name in scripted.mechanisms["name"])


def test_roles_rise_where_and_when_the_job_is_taken_up(scripted):
    roles = scripted.roles
    assert roles.dims == ("step", "component", "view")
    previous, induction = roles.sel(component="L0.H0", view="previous"), roles.sel(component="L1.H1", view="induction")
    assert previous.sel(step=100) < 0.02
    assert previous.sel(step=200) > 0.85
    assert induction.sel(step=400) < 0.02
    assert induction.sel(step=500) > 0.7
    assert (roles.sel(component="L0.MLP", view="token") > 0.85).all()
    assert roles.sel(component="L1.MLP").drop_sel(view="token").max() < 0.02


def test_changes_name_the_features_that_arrive_between_two_steps(scripted):
    changes = scripted.changes(400, 500)
    assert changes["change"].is_monotonic_decreasing
    assert set(changes["components"][:10]) == {("L1.H1",)}
    assert set(changes["feature"][:10]) <= set(scripted.mechanisms["features"][1])
    assert scripted.changes(500, 600)["change"].max() < 0.05 * changes["change"].max()
    assert not scripted.changes(500, 500)["change"].any()
    with pytest.raises(tdyn.InputError, match="no step 450"):
        scripted.changes(400, 450)


def test_two_runs_are_compared_by_what_their_mechanisms_do(scripted, tmp_path):
    other = traced(tmp_path, previous=100, induction=700, seed=1)
    pairs = tdyn.compare(scripted, other.folder).set_index(["kind", "view"])
    assert pairs.loc["mechanism"].index.sort_values().tolist() == ["induction", "previous"]
    for kind in "mechanism", "role":
        pair = pairs.loc[kind, "induction"]
        assert pair["components"] == pair["other_components"] == ("L1.H1",)
        assert [pair["onset"], pair["other_onset"]] == pytest.approx([450, 650], abs=10)


def test_where_nothing_is_learned_there_is_no_mechanism(tmp_path, scripted):
    run = traced(tmp_path, previous=0, induction=0, hidden=0)
    assert run.mechanisms.empty
    assert any(text.startswith("No mechanism forms") for text in tdyn.findings.findings(run))
    assert set(tdyn.compare(run, scripted)["kind"]) == {"role"}


@pytest.mark.parametrize(
    ("sizes", "onset", "faded", "transient"),
    [
        ([0, 0, 0.2, 1, 1, 1], 2.375, None, False),
        ([1, 1, 1.5, 2, 2, 2], 2, None, False),
        ([0, 0, 1, 0, 0, 0], 1.5, 3, True),
        ([0, 0, 1, 1, 1, 0], 1.5, 5, False),
    ],
)
def test_the_onset_is_where_half_of_the_rise_is_made(sizes, onset, faded, transient):
    course = Course.of(np.array(sizes, float), slice(0, 4))
    assert (course.onset, course.faded, course.transient) == (onset, faded, transient)


def test_other_tiles_of_one_continuum_span_the_same_write():
    rng = np.random.default_rng(0)
    angle, unrelated = rng.uniform(0, 2 * np.pi, (2, 4000, 1))
    centres = np.arange(8) * np.pi / 4

    def tiles(angles):
        return csr_array((np.cos(angles - centres) - 0.7).clip(0))

    decoders = np.stack([np.cos(centres), np.sin(centres)], 1)
    assert share_spanned(tiles(angle), decoders, tiles(angle + np.pi / 8)) > 0.95
    assert share_spanned(tiles(angle), decoders, tiles(unrelated)) < 0.02


def test_a_mechanisms_effect_is_that_of_ablating_its_present_edges(toy, finished, out):
    effects = finished.mechanism_effects.query("step == 150")
    assert len(effects) == len(finished.mechanisms) * finished.losses["task"].nunique() > 0
    largest = effects.loc[effects["effect"].idxmax()]
    edges = finished.mechanism_edges.query("mechanism == @largest.mechanism")[["component", "feature"]]
    present = [edge for edge in edges.itertuples(False, None) if finished.mask.loc[150, *edge]]
    with pipeline(toy, out).experiment(largest["task"]) as experiment:
        assert experiment.ablate(edges=present).effect == pytest.approx(largest["effect"], rel=0.2)
    assert finished.mechanisms["effect"][largest["mechanism"]] == largest["effect"]
