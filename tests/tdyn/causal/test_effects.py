import shutil

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from crosscoders.dictionary import fit_readout
from tdyn import InputError, relative_indirect_effect
from tdyn.causal.attribution import Screen
from tdyn.causal.measure import _leading_components
from tdyn.stages.readout import choose_tokens
from tests.conftest import pipeline


@pytest.fixture(scope="module")
def analysis(toy, finished, tmp_path_factory):
    out = shutil.copytree(finished.folder, tmp_path_factory.mktemp("experiments") / "out")
    return pipeline(toy, out, "intervene.tokens=512")


@pytest.mark.parametrize("to", ["mean", "probe_mean", "zero"])
def test_an_edge_effect_equals_the_same_edit_made_by_hand(toy, finished, analysis, to):
    with analysis.experiment("loss:facts", to=to) as experiment:
        feature = int(experiment.screen().query("component == 'L0.MLP'").nlargest(1, "effect")["feature"].item())
        ablated = experiment.ablate([("L0.MLP", feature)])
        runner = experiment._runner
        ids, dictionary = runner.examples.ids, runner.dictionary
        code = dictionary.readout((runner.hooked.read(ids) - dictionary.mean) * dictionary.inverse_scale)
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
    assert ablated.effect == pytest.approx(loss() - before, rel=1e-2)


def test_the_splice_equals_the_same_edit_made_by_hand(toy, finished):
    analysis = pipeline(toy, finished.folder)
    with analysis.experiment("loss:sums") as experiment:
        runner = experiment._runner
        ids, dictionary, bases = runner.examples.ids, runner.dictionary, runner.hooked.bases
        code = dictionary.readout((runner.hooked.read(ids) - dictionary.mean) * dictionary.inverse_scale)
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
    assert not effects.query("verdict == 'idle'")["rare"].any()


def test_the_largest_screened_effects_are_ablated(finished):
    features = finished.feature_effects.set_index(["task", "step"])["feature"]
    for key, rows in finished.effects.query("screened > floor").groupby(["task", "step"]):
        largest = rows.nlargest(2, "screened")
        assert set(largest["method"]) == {"exact"}
        assert features[key] == largest["feature"].iloc[0]


def test_a_component_whose_terms_cancel_still_leads():
    wholes = np.array([[[0.1, 0.1], [3.0, 3.0]], [[0.1, 0.1], [-3.1, -3.1]]])
    assert _leading_components(Screen(np.zeros((0, 2)), np.zeros((0, 2)), wholes), 1) == [1]


def test_an_event_has_the_effect_of_ablating_its_feature(toy, finished):
    event = finished.events.query("method_after == 'exact'").nlargest(1, "effect_after").iloc[0]
    with pipeline(toy, finished.folder).experiment(event["task"], int(event["step"])) as experiment:
        ablated = experiment.ablate(features=[event["feature"]])
    assert ablated.low <= event["effect_after"] <= ablated.high


@pytest.mark.parametrize(("width", "tokens"), [(512, 49_152), (18_432, 82_944), (200_000, 450_000)])
def test_the_readout_gets_enough_tokens_for_its_width(width, tokens):
    free = np.arange(500_000) % 10 > 0
    chosen = choose_tokens(free, 128, width)
    assert chosen.sum() == pytest.approx(tokens, abs=4096)
    assert free[chosen].all()


def test_the_memory_budget_does_not_change_the_readout(toy, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("tdyn.stages.readout._LEAST_TOKENS", 2000)
    monkeypatch.setattr("tdyn.stages.readout._BLOCK_TOKENS", 512)
    readable = []
    for memory in 4, 0.002:
        out = shutil.copytree(finished.folder, tmp_path / str(memory))
        with pipeline(toy, out, f"budget.memory={memory}").experiment("loss:facts") as experiment:
            readable.append(experiment.screen()["readable"])
    assert (readable[0] - readable[1]).abs().mean() < 0.005


def test_a_stored_readout_serves_until_it_is_damaged_or_the_text_differs(toy, out, monkeypatch):
    fitted = []
    monkeypatch.setattr("tdyn.stages.readout.fit_readout", lambda *given: fitted.append(1) or fit_readout(*given))

    def code(*overrides):
        with pipeline(toy, out, *overrides).experiment("loss:sums", 90) as experiment:
            return experiment._runner.code

    stored = code()
    assert not fitted
    (file,) = out.glob("cache/readout-90-*")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert code().equal(stored)
    assert code().equal(stored)
    assert len(fitted) == 1
    code("intervene.tokens=512")  # the tasks now take documents on which the stored readout was fitted
    assert len(fitted) == 2


def test_stored_readouts_keep_to_their_budget_and_the_latest_steps_stay(toy, out):
    size = next(out.glob("cache/readout-0-*")).stat().st_size
    with pipeline(toy, out, f"budget.disk={25 * size / 1e9:f}", "intervene.tokens=512").experiment("loss", 30):
        assert sorted(int(path.name.split("-")[1]) for path in out.glob("cache/readout-*")) == [30, 150]
