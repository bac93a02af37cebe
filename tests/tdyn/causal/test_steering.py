import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tdyn import InputError
from tdyn.causal.steering import Steering
from tdyn.model.hooks.twin_pass import in_two_passes
from tests.conftest import pipeline
from tests.tdyn.model.test_hooked import ARCHITECTURES, IDS, build, runner_of


@pytest.fixture(scope="module")
def analysis(toy, finished, tmp_path_factory):
    return pipeline(toy, shutil.copytree(finished.folder, tmp_path_factory.mktemp("steered") / "out"))


@pytest.fixture(scope="module")
def plain(toy):
    return AutoModelForCausalLM.from_pretrained(toy / "checkpoint-150").requires_grad_(False)


def loss(model, ids):
    return cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:]).item()


def test_a_factor_of_zero_is_the_ablation_to_zero(analysis, finished, plain):
    mechanism = int(finished.mechanisms["effect"].idxmax())
    with analysis.experiment(finished.mechanisms["task"][mechanism], to="zero") as experiment:
        features, ids = experiment.screen().nlargest(3, "effect")["feature"].unique().tolist(), experiment.ids
        wanted = experiment.ablate(features=features).effect, experiment.ablate(finished.edges_of(mechanism)).effect
    for asked, effect in zip(
        [{"scale": dict.fromkeys(features, 0)}, {"mechanisms": {mechanism: 0}}], wanted, strict=True
    ):
        with analysis.steer(**asked) as model:
            assert abs(effect) > 0.01
            assert loss(model, ids) - loss(plain, ids) == pytest.approx(effect, rel=1e-3)
        assert loss(model, ids) == pytest.approx(loss(plain, ids))


def test_adding_an_edge_adds_its_direction_at_the_positions_asked_for(analysis, finished, plain):
    feature, ids = int(finished.mask[-1].sel(component="L0.MLP").argmax("feature")), torch.arange(5, 13)[None]
    write = 3 * torch.from_numpy(finished.directions(150, "L0.MLP")[feature]) * (torch.arange(8) == 4)[:, None]
    with plain.gpt_neox.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out + write):
        wanted = plain(ids).logits
    with analysis.steer(add={("L0.MLP", feature): 3}, positions=[4]) as model:
        torch.testing.assert_close(model(ids).logits, wanted, atol=1e-4, rtol=1e-4)
    assert (wanted - plain(ids).logits).abs().max() > 0.01


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_generation_is_the_same_with_a_cache_with_beams_and_with_padding(kind, toy, tmp_path):
    plain, hooked = build(kind, ARCHITECTURES[kind][0], tmp_path)
    dictionary, model = runner_of(hooked, "zero").dictionary, hooked.model
    steering = Steering(hooked.layout, dictionary.mask, [(0, 6)], {("L0.H1", 0): 1}, None)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def logits(model, ids, **more):
        return torch.stack(model.generate(ids, **{"attention_mask": torch.ones_like(ids)} | options | more).logits)

    with in_two_passes(model, partial(steering.hooks, hooked, dictionary, AutoTokenizer.from_pretrained(toy))):
        for beams in 3, 1:
            cached = logits(model, IDS[:, :5], num_beams=beams)
            torch.testing.assert_close(
                cached, logits(model, IDS[:, :5], num_beams=beams, use_cache=False), atol=1e-3, rtol=0
            )
        mask = (torch.arange(7) >= 2).long().expand(3, 7)
        padded = logits(model, torch.cat([IDS[:, -2:], IDS[:, :5]], 1), attention_mask=mask)
        torch.testing.assert_close(padded, cached, atol=1e-3, rtol=0)
    assert (cached - logits(plain, IDS[:, :5])).abs().max() > 0.1


def test_scaling_what_is_absent_is_not_silent(analysis, finished, caplog, monkeypatch):
    with analysis.steer(0, scale={int(finished.mask[0].any("component").argmin("feature")): 0}):
        assert "changes nothing" in caplog.text
    monkeypatch.setattr(type(finished), "edges_of", lambda *_: [])
    with pytest.raises(InputError, match="no present edge at step 0"), analysis.steer(0, mechanisms={0: 0}):
        pass


def test_what_cannot_be_steered_is_named(analysis, finished):
    component, feature = np.argwhere(~finished.mask.values[-1])[0]
    for asked, message in [
        ({"scale": {64: 0}}, "no feature 64"),
        ({"scale": {"7": 0}}, "no feature '7'"),
        ({"scale": {7: float("nan")}}, "finite number"),
        ({"add": {(finished.layout.names[component], feature): 1}}, "does not hold feature"),
        ({"mechanisms": {99: 0}}, "no mechanism 99"),
        ({"scale": {7: 0}, "positions": [-1]}, "whole numbers from 1"),
        ({"step": 7}, "no step 7"),
    ]:
        with pytest.raises(InputError, match=message), analysis.steer(**asked):
            pass
