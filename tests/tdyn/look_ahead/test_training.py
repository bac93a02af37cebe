"""The short training, its text, its size and the optimiser's saved state."""

from collections import Counter
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tdyn import InputError
from tdyn.config.schema import ComponentsConfig
from tdyn.inputs.probe.conversion import Document
from tdyn.look_ahead.held_weights import HeldWeights
from tdyn.look_ahead.optimizer_state import read_adam_state
from tdyn.look_ahead.size import LookAheadSize, ModelCost
from tdyn.look_ahead.text import TrainingText
from tdyn.look_ahead.training import SavedOptimizer, rate_from_movement, train_ahead
from tdyn.model.hooked import HookedCheckpoint

IDS = torch.randint(2, 40, (12, 4, 16), generator=torch.Generator().manual_seed(0))


def load(toy, step=90):
    return AutoModelForCausalLM.from_pretrained(toy / f"checkpoint-{step}").eval().requires_grad_(False)


def trained(model, frozen=(), ablated=(), saved=None, rate=1e-3):
    copy = deepcopy(model)
    train_ahead(copy, IDS, rate, HeldWeights(HookedCheckpoint(model, ComponentsConfig()), frozen, ablated), saved)
    return copy


def writes(model):
    hooked = HookedCheckpoint(model, ComponentsConfig())
    by_name = zip(hooked.layout.names, hooked.layout.columns, strict=True)
    return {name: hooked.read(IDS[0])[:, columns] @ hooked.bases[name] for name, columns in by_name}


def test_it_learns_its_text_and_padding_teaches_nothing(toy):
    model, ids = load(toy), IDS.flatten(0, 1)
    after = trained(model)
    assert after(ids, labels=ids).loss < model(ids, labels=ids).loss - 0.1
    padded, held = deepcopy(model), HeldWeights(HookedCheckpoint(model, ComponentsConfig()), ())
    train_ahead(padded, torch.nn.functional.pad(IDS, (0, 3), value=-1), 1e-3, held)
    assert padded(ids, labels=ids).loss.item() == pytest.approx(after(ids, labels=ids).loss.item(), abs=1e-3)


def test_frozen_components_alone_keep_their_weights(toy):
    model = load(toy)
    after = trained(model, frozen=["L0.H1", "L1.MLP"])
    kept = {name: weights == after.get_parameter(name) for name, weights in model.named_parameters()}
    assert all(same.all() for name, same in kept.items() if "layers.1.mlp" in name)
    assert kept["gpt_neox.layers.0.attention.query_key_value.weight"].all(1).tolist() == [False] * 48 + [True] * 48
    assert kept["gpt_neox.layers.0.attention.dense.weight"].all(0).tolist() == [False] * 16 + [True] * 16
    assert not any(same.all() for name, same in kept.items() if "layers.1.mlp" not in name)


def test_ablated_components_alone_write_nothing(toy):
    silent = [
        name for name, write in writes(trained(load(toy), ablated=["L1.H0", "L0.MLP"])).items() if not write.any()
    ]
    assert silent == ["L0.MLP", "L1.H0"]


def test_the_learning_rate_is_told_from_how_far_the_weights_moved(toy):
    assert 0.5 < rate_from_movement(load(toy, 120), load(toy, 150), 30) / 1.5e-3 < 3


@pytest.fixture(scope="module")
def by_trainer(toy, tmp_path_factory):
    """A Trainer's optimiser after some steps, with the embeddings left out, and the file that it would save."""
    folder, model = tmp_path_factory.mktemp("trainer"), load(toy).requires_grad_()
    arguments = TrainingArguments(folder, weight_decay=0.1, adam_beta2=0.95, learning_rate=1e-3, use_cpu=True)
    optimiser = Trainer(model, arguments).create_optimizer()
    for ids in IDS:
        model(ids, labels=ids).loss.backward()
        model.get_input_embeddings().weight.grad = None
        optimiser.step()
        optimiser.zero_grad()
    torch.save(optimiser.state_dict(), folder / "optimizer.pt")
    return model, optimiser, folder / "optimizer.pt"


def test_a_trainers_state_is_matched_to_the_parameters(by_trainer):
    model, optimiser, path = by_trainer
    states = read_adam_state(path, model)
    assert {name for name, _ in model.named_parameters()} - set(states) == {"gpt_neox.embed_in.weight"}
    for name, state in states.items():
        own = optimiser.state[model.get_parameter(name)]
        torch.testing.assert_close(state.momentum, own["exp_avg"] / (1 - 0.9**12))
        assert (state.betas, state.weight_decay) == ((0.9, 0.95), 0.1 * (state.momentum.ndim > 1))


def test_the_saved_momentum_carries_on_and_what_was_not_trained_stays(by_trainer):
    model, optimiser, path = deepcopy(by_trainer[0]).requires_grad_(False), *by_trainer[1:]
    after = trained(model, saved=SavedOptimizer(read_adam_state(path, model), 1e-3, 1.0), rate=0)
    name = "gpt_neox.layers.0.mlp.dense_h_to_4h.weight"
    moved, own = (
        after.get_parameter(name) - model.get_parameter(name),
        optimiser.state[by_trainer[0].get_parameter(name)],
    )
    assert (moved.sign() == -own["exp_avg"].sign()).float().mean() > 0.99
    after = trained(model, saved=SavedOptimizer(read_adam_state(path, model), 1e-3, 1.0))
    assert after.get_input_embeddings().weight.equal(model.get_input_embeddings().weight)


def test_a_state_that_is_not_this_models_adam_is_refused(toy, tmp_path):
    model, other = load(toy), torch.nn.Linear(2, 2)
    other(torch.ones(2)).sum().backward()
    for optimiser, message in (torch.optim.Adam, "cannot be matched"), (torch.optim.RMSprop, "not the saved state"):
        (stepped := optimiser(other.parameters())).step()
        torch.save(stepped.state_dict(), tmp_path / "optimizer.pt")
        with pytest.raises(ValueError, match=message):
            read_adam_state(tmp_path / "optimizer.pt", model)


def test_text_is_drawn_by_the_mix_and_each_domain_in_one_order(toy):
    tokenizer = AutoTokenizer.from_pretrained(toy)
    words = {"Sums": "1", "grammar": "the"}
    documents = [
        Document(f"{word} {a} {b}", name) for name, word in words.items() for a in range(10) for b in range(10)
    ]
    text, one = TrainingText(documents, tokenizer, 4, 40, seed=0), tokenizer.convert_tokens_to_ids("1")
    even, tilted = text.draw({"sums": 1, "grammar": 1}), text.draw({"sums": 3, "grammar": 1, "absent": 9})
    assert [Counter(ids[:, 0].tolist())[one] for ids in (even, tilted, tilted[:8])] == [20, 30, 6]
    assert even[even[:, 0] == one].equal(tilted[tilted[:, 0] == one][:20])
    assert len(text.draw({"absent": 1})[:, 0].unique()) == 2


def test_a_look_ahead_keeps_to_its_cost_and_to_the_real_interval():
    model = ModelCost(parameters=10**6, body_operations=10**6, head_operations=10**6)
    size = LookAheadSize.within(2, 2**18, 128, model, 10**9, real_steps=200, real_batch=2**15)
    assert 0.95 < size.steps * size.rows * 128 * 3 * 2 / (2 * 2**18) <= 1
    assert size.rate_share == pytest.approx(1.5 / 32**0.5)
    assert LookAheadSize.within(2, 2**18, 128, model, 10**9, real_steps=20, real_batch=512) == LookAheadSize(
        20, 4, 1, 1
    )
    with pytest.raises(InputError, match=r"needs 0\.02 GB"):
        LookAheadSize.within(2, 2**18, 128, model, 10**7, 200, None)
    with pytest.raises(InputError, match="under 8 steps"):
        LookAheadSize.within(0.001, 2**18, 128, model, 10**9, 200, None)
