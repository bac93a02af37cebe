"""Links in a whole run, and circuits and readings in an experiment."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

from tdyn import InputError
from tdyn.findings.circuits import describe_links
from tdyn.results.circuits import _formation, _handovers
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.store import Store
from tdyn.stages.interventions.mechanisms import MechanismAblations
from tests.conftest import pipeline, redone

LINK = ["source", "target", "via"]


@pytest.fixture(scope="module")
def experiment(toy, finished, tmp_path_factory):
    out = shutil.copytree(finished.folder, tmp_path_factory.mktemp("circuits") / "out")
    with pipeline(toy, out).experiment("loss:sums") as held:
        yield held


def test_every_link_is_screened_and_only_a_patched_one_has_an_effect(finished):
    links = finished.links
    assert (links.groupby(["task", "step"]).size() == 3 * (2 * 3 + 1)).all()
    assert set(links["step"]) == set(finished.about["steps"])
    assert (links["effect"].notna() == (links["method"] == "exact")).all()
    assert (links["low"][links["confirmed"]] > 0.002).all()


def test_a_confirmed_link_is_followed_through_the_series_and_reported(finished):
    followed = finished.link_onsets
    histories = finished.links.merge(followed[["task", *LINK]])
    assert len(histories) == 6 * len(followed) > 0
    assert (histories["method"] == "exact").all()
    summary = json.loads((finished.folder / "summary.json").read_text())
    assert [row["effect"] for row in summary["links"]] == followed["effect"].tolist()
    largest = followed.iloc[0]
    opening = f"On {largest['task']}, {largest['target']} "
    assert any(text.startswith(opening) and largest["source"] in text for text in summary["findings"])
    for mechanism in finished.mechanisms.itertuples():
        wanted = followed[followed["target"].isin(mechanism.components)]
        assert mechanism.inputs == tuple(wanted[LINK].itertuples(index=False, name=None))


def test_the_stage_and_an_experiment_agree_on_links_and_their_features(finished, experiment):
    last = "task == 'loss:sums' and step == 150"
    for row in finished.links.query(f"{last} and method == 'exact'").itertuples():
        assert experiment.patch(row.source, row.target, row.via).effect == pytest.approx(row.effect, abs=1e-5)
    carried = finished.link_features.query(last)
    assert len(carried) > 0
    for row in carried.itertuples():
        patched = experiment.patch(row.source, row.target, row.via, [row.feature])
        assert patched.effect == pytest.approx(row.effect, abs=1e-5)
    assert experiment.links(3).iloc[0][LINK].tolist() == finished.links.query(last).iloc[0][LINK].tolist()


def test_a_link_is_patched_with_each_mechanism_of_its_source(finished, experiment):
    links = finished.links.query("task == 'loss:sums' and step == 150").assign(confirmed=True)
    store = Store(finished.folder)
    table = MechanismAblations(store, StoredFit(store)).on_links(experiment._runners, links)
    edges = {number: finished.edges_of(number) for number in finished.mechanisms["mechanism"]}
    sources = {(number, name) for number in edges for name, _ in edges[number] if name.startswith("L0")}
    assert set(zip(table["mechanism"], table["source"], strict=True)) == sources != set()
    for row in table.nlargest(3, "effect").itertuples():
        features = [feature for name, feature in edges[row.mechanism] if name == row.source]
        assert experiment.patch(row.source, row.target, row.via, features).effect == pytest.approx(row.effect, abs=1e-5)


def test_links_are_added_to_a_run_without_redoing_its_ablations(toy, out):
    work = redone(out, pipeline(toy, out, "links.count=2").intervene)
    assert {name.split("/")[0] for name in work} == {"links", "mechanism-effects"}


def test_links_that_are_no_longer_sought_are_kept_as_earlier(toy, finished, out):
    analysis = pipeline(toy, out, "links.count=0", "lineage.second_seed=false")
    analysis.lineage()
    analysis.intervene()
    run = analysis.report()
    assert not run.has("links")
    assert run.earlier[-1].links.equals(finished.links)


@pytest.mark.parametrize(("earlier", "verb"), [(0.01, "began to read"), (0.5, "came to rely more on")])
def test_a_link_that_another_task_had_before_is_not_said_to_begin(earlier, verb):
    link = {"task": "new", "source": "L0.H0", "target": "L1.H1", "via": "k", "effect": 1.0, "screened": 0.3}
    links = pd.DataFrame([link | {"step": 30}, link | {"task": "old", "step": 10, "effect": earlier}])
    links = links.assign(method="exact", low=0.9, high=1.1)
    run = SimpleNamespace(links=links, link_onsets=links[:1].assign(before=10, after=20), has=lambda _: False)
    (finding,) = describe_links(run)
    assert finding.text.startswith(f"On new, L1.H1 {verb} L0.H0 through its key between steps 10 and 20. Cutting")


def test_a_link_is_dated_by_its_exact_effects():
    assert _formation(pd.Series([0, 0.01, 0.2, 0.8, 1], [0, 10, 20, 30, 40])) == (10, 25, 30)
    assert _formation(pd.Series([0.6, 0.7, 1], [0, 10, 20])) == (None, None, None)
    assert _formation(pd.Series([0, np.nan, 1], [0, 10, 20])) == (None, None, None)


@pytest.mark.parametrize(
    ("left", "final", "unclear", "steps"),
    [(0.2, 2, 0, [20]), (0.9, 2, 0, []), (np.nan, 2, 0, [20]), (0.3, 0.2, 0.3, [])],
)
def test_a_job_is_handed_over_only_if_the_first_head_gives_it_up(left, final, unclear, steps):
    effects = {"L0.H0": [0, 1, 0.9, left], "L1.H0": [0, 0.1, 1.2, final], "L1.H1": [0.01, 0, 0, 0]}
    table = pd.DataFrame(effects, [0, 10, 20, 30]).melt(var_name="component", value_name="whole", ignore_index=False)
    table = table.reset_index(names="step").dropna()
    found = _handovers(table.assign(coverage=np.where(table["whole"] == unclear, np.nan, 1)))
    assert [row[:5] for row in found] == [("L0.H0", "L1.H0", step, 10, 1) for step in steps]


def test_a_circuit_has_the_faithfulness_that_ablation_gives_it(finished, experiment):
    circuit = experiment.circuit(0.7)
    present = finished.mask[-1].to_series().loc[lambda held: held].index
    outside = present.difference(pd.MultiIndex.from_frame(circuit.edges))
    measured = 1 - experiment.ablate(outside).effect / experiment.ablate(present).effect
    assert circuit.faithfulness.effect == pytest.approx(measured, abs=1e-4)
    assert measured > 0.6 > circuit.random
    assert len(circuit.edges) <= 0.5 * len(present)
    assert circuit.curve.iloc[-1][["edges", "faithfulness"]].tolist() == [len(present), 1]
    assert {*circuit.links["source"], *circuit.links["target"]} <= set(circuit.edges["component"])
    assert str(circuit).startswith(f"{len(circuit.edges)} of the {len(present)} present edges keep")
    with pytest.raises(InputError, match="at most 1"):
        experiment.circuit(80)


def test_within_names_one_feature_in_one_component(finished, experiment, caplog):
    feature = int(np.flatnonzero(finished.mask[-1].all("component"))[0])
    alone = experiment.ablate(features=[feature], within="L1.H1").effect
    assert alone == experiment.ablate([("L1.H1", feature)]).effect
    assert not caplog.text
    assert experiment.ablate(features=[feature], components=["L1.H1"]).effect != alone
    assert "give `within`" in caplog.text


def test_logits_under_an_ablation_give_its_effect(experiment):
    def loss(**ablated):
        return cross_entropy(experiment.logits(**ablated)[:, :-1].mT, experiment.ids[:, 1:]).item()

    assert loss() == pytest.approx(experiment.loss.effect, rel=1e-5)
    both = {"components": ["L0.H1", "L1.MLP"]}
    assert loss(**both) - loss() == pytest.approx(experiment.ablate(**both).effect, rel=1e-3)


def test_downstream_does_not_count_a_parallel_heads_ablation_as_the_mlps_change(experiment):
    alone, both = (experiment.downstream(components=names) for names in (["L0.H0"], ["L0.H0", "L1.H0"]))
    pd.testing.assert_frame_equal(alone.query("component != 'L1.H0'").reset_index(drop=True), both, atol=1e-4)


def test_downstream_finds_a_change_that_is_planted_in_a_later_write(experiment, monkeypatch):
    table = experiment.downstream(components="L0.MLP")
    assert set(table["component"]) == {"L1.H0", "L1.H1", "L1.MLP"}
    runner, (component, feature) = experiment._runner, table.nlargest(1, "size").iloc[0][:2]
    index, writes = runner.hooked.layout.names.index(component), runner.writes.clone()
    edge = runner.edges([(index, feature)])[index].amount(torch.arange(len(writes)))
    writes[..., runner.hooked.layout.columns[index]] -= edge
    monkeypatch.setattr(runner.hooked, "writes_in", lambda _: writes.flatten(0, 1))
    first = experiment.downstream(components="L0.MLP").iloc[0]
    assert first[:3].tolist() == [component, feature, pytest.approx(-1, abs=0.03)]
