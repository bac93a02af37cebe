import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy.stats import spearmanr
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tdyn import InputError, relative_indirect_effect
from tdyn.confirmation import Confirmation
from tdyn.refinement import refine_events
from tdyn.usage import audit_screen, feature_timeline
from tdyn.verdicts import add_verdicts, estimate
from tests.conftest import pipeline


@pytest.fixture(scope="module")
def analysis(toy, finished, tmp_path_factory):
    out = shutil.copytree(finished.folder, tmp_path_factory.mktemp("experiments") / "out")
    return pipeline(toy, out, "intervene.tokens=512")


@pytest.mark.parametrize("to", ["mean", "probe_mean", "zero"])
def test_an_edge_effect_equals_the_same_edit_made_by_hand(toy, finished, analysis, to):
    with analysis.experiment("loss:facts", to=to) as experiment:
        feature = int(experiment.screen().query("component == 'L0.MLP'").nlargest(1, "effect")["feature"].item())
        found, trial = experiment.ablate([("L0.MLP", feature)]), experiment._trial
        ids, dictionary = trial.examples.ids, trial.dictionary
        code = dictionary.readout((trial.subject.read(ids) - dictionary.mean) * dictionary.inverse_scale)
    code = code[:, feature].view_as(ids)
    code -= {"mean": code[:, 1:].mean(), "probe_mean": dictionary.readout.mean[feature], "zero": 0}[to]
    code[:, 0] = 0
    write = code[..., None] * torch.from_numpy(finished.directions(150, "L0.MLP")[feature])
    model = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-150").requires_grad_(False)

    def loss():
        return cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:]).item()

    before = loss()
    model.gpt_neox.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out - write)
    assert experiment.loss.effect == pytest.approx(before, rel=1e-5)
    assert loss() - before > 1e-3
    assert found.effect == pytest.approx(loss() - before, rel=1e-2)


def test_the_splice_equals_the_same_edit_made_by_hand(toy, finished):
    analysis = pipeline(toy, finished.folder)
    with analysis.experiment("loss:sums") as experiment:
        trial = experiment._trial
        ids, dictionary, bases = trial.examples.ids, trial.dictionary, trial.subject.bases
        code = dictionary.readout((trial.subject.read(ids) - dictionary.mean) * dictionary.inverse_scale)
    rebuilt = (dictionary.mean + (code - dictionary.readout.mean) @ dictionary.decoders).unflatten(0, ids.shape)
    layout = finished.layout
    writes = {name: rebuilt[..., at] @ bases[name] for name, at in zip(layout.names, layout.columns, strict=True)}
    model = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-150").requires_grad_(False)
    for layer, block in enumerate(model.gpt_neox.layers):
        heads = writes[f"L{layer}.H0"] + writes[f"L{layer}.H1"] + block.attention.dense.bias
        for module, write in (block.attention.dense, heads), (block.mlp, writes[f"L{layer}.MLP"]):
            module.register_forward_hook(lambda _, __, out, write=write: torch.cat([out[:, :1], write[:, 1:]], 1))
    row = finished.losses.query("task == 'loss:sums' and step == 150").iloc[0]
    assert row["spliced"] == pytest.approx(cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:]).item(), rel=1e-4)
    assert 0.5 < row["recovered"] < 1.05


@pytest.mark.parametrize("task", ["loss:facts", "logit:facts"])
def test_the_screen_ranks_edges_as_exact_ablation_does(analysis, task):
    with analysis.experiment(task) as experiment:
        screened = experiment.screen()
        assert spearmanr(screened["effect"], experiment.ablate_each(screened)["effect"]).statistic > 0.85


def test_integrated_gradients_add_up_to_the_effect_of_a_components_edges(analysis):
    with analysis.experiment("loss:grammar", step=120) as experiment:
        together = experiment.ablate(experiment.screen().query("component == 'L0.MLP'")).effect
    effects = analysis.indirect_effects("loss:grammar", steps=[0, 120])
    assert float(effects.sel(step=120, component="L0.MLP").sum()) == pytest.approx(together, rel=0.02)
    shares, strongest = relative_indirect_effect(effects), effects.sel(step=120, drop=True).argmax(...)
    sizes = np.abs(effects.isel(strongest).values)
    np.testing.assert_allclose(shares.isel(strongest), sizes / sizes.sum())
    np.testing.assert_array_equal(shares.isnull().all("step"), abs(effects).max("step") <= 0.002)


def test_an_experiment_names_what_it_cannot_ablate(analysis, finished):
    component, feature = np.argwhere(~finished.mask.values[-1])[0]
    with analysis.experiment("loss") as experiment:
        for wrong, message in [
            ({"edges": [(finished.layout.names[component], feature)]}, "does not hold feature"),
            ({"features": [64]}, "no feature 64"),
            ({"components": ["L9.H0"]}, "no component 'L9.H0'"),
        ]:
            with pytest.raises(InputError, match=message):
                experiment.ablate(**wrong)
    for arguments, message in (("loss", 7), "no step 7"), (("loss", 0, "counterfactual"), "clean and corrupt"):
        with pytest.raises(InputError, match=message), analysis.experiment(*arguments):
            pass


def test_every_present_edge_has_an_interval_and_a_verdict(finished):
    effects = finished.effects
    assert ((effects["low"] <= effects["effect"]) & (effects["effect"] <= effects["high"])).all()
    assert set(effects["verdict"]) == {"used", "idle", "undecided"}
    assert set(effects.query("verdict == 'used'")["method"]) == {"exact"}
    assert (finished.coverage.merge(finished.onsets, on=["task", "component"]).groupby("step").size() == 8).all()
    assert finished.audit["audited"].sum() == effects["audit"].sum() > 20
    assert finished.audit["wrong"].sum() <= 0.1 * finished.audit["audited"].sum()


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
    found = feature_timeline(mask, effects, jointly)[["present", "idle", "matters", "used"]].fillna(-1)
    assert found.to_numpy().tolist() == [[10, 10, 20, 30], [0, 0, -1, 10], [-1] * 4]


@pytest.mark.parametrize(("after", "kind"), [(0.11, "split"), (0.4, "split"), (1.0, "undecided")])
def test_a_split_must_conserve_its_effect(after, kind):
    mask = xr.DataArray(np.ones((2, 1, 2), bool), [("step", [0, 10]), ("component", ["L0.H0"]), ("feature", range(2))])
    effects = pd.DataFrame({"step": [0, 0, 10, 10], "feature": [0, 1, 0, 1], "effect": [0.1, 0.1, 0.1, after]})
    effects = effects.assign(task="t", floor=0.002, low=effects["effect"] - 0.01, high=effects["effect"] + 0.01)
    events = pd.DataFrame([{"step": 10, "feature": 0, "kind": "split", "related": (1,), "evidence": ""}])
    refined = refine_events(events, effects, pd.DataFrame({"feature": [0, 1], "used": [10, 0]}), mask).iloc[0]
    assert (refined["kind"], refined["used"]) == (kind, 10)
    assert (refined["effect_before"], refined["effect_after"]) == pytest.approx((0.2, 0.1 + after))


def test_intervals_cover_the_truth():
    rng, tokens = np.random.default_rng(0), np.full(12, 10)
    intervals = [estimate(rng.normal(5, 3, 12), tokens) for _ in range(400)]
    assert np.mean([each.low < 0.5 < each.high for each in intervals]) == pytest.approx(0.95, abs=0.03)


def test_verdicts():
    rows = [
        ("exact", 0.05, 0.07, 1e-6, 0.9, "used"),
        ("exact", 0.05, 0.07, 0.4, 0.9, "undecided"),  # no worse than a random direction
        ("exact", -0.001, 0.001, 1.0, 0.9, "idle"),
        ("exact", -0.001, 0.001, 1.0, 0.01, "undecided"),  # hardly removed
        ("exact", -0.001, 0.05, 1.0, 0.9, "undecided"),
        ("gradient", 0.05, 0.07, np.nan, 0.9, "undecided"),
        ("gradient", -0.001, 0.001, np.nan, 0.9, "idle"),
    ]
    effects = pd.DataFrame(rows, columns=["method", "low", "high", "p_value", "readable", "expected"])
    effects = effects.assign(task="t", floor=0.002, steady=False)
    assert list(add_verdicts(effects)["verdict"]) == list(effects["expected"])
    assert "idle" not in set(add_verdicts(effects.assign(steady=True))["verdict"])


def test_looking_twice_decides_more_and_keeps_the_intervals_honest():
    rng, truth = np.random.default_rng(0), 0.006

    def trial(count):
        return SimpleNamespace(
            examples=SimpleNamespace(sizes=np.ones(count)),
            edges=lambda edges, generator=None: 0 if generator else truth,
            ablate=lambda means: rng.normal(
                np.array(means)[:, None], 0.01 * np.sign(means)[:, None], (len(means), count)
            ),
        )

    once = Confirmation(trial(32), SimpleNamespace(floor=0.002, reserve=None), torch.Generator())
    twice = Confirmation(trial(32), SimpleNamespace(floor=0.002, reserve=True), torch.Generator())
    twice._reserve = trial(64)
    once, twice = (each.ablate([[]] * 2000) for each in (once, twice))
    assert (twice["low"] > 0.002).mean() > 0.9 > 0.7 > (once["low"] > 0.002).mean()
    assert ((twice["low"] < truth) & (truth < twice["high"])).mean() > 0.94
