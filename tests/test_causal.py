import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tdyn.causal import Trial
from tdyn.intervene import checkpoint_dictionary
from tdyn.tasks import choose_tasks
from tdyn.verdicts import add_verdicts, estimate
from tests.conftest import pipeline


@pytest.fixture(scope="module")
def setting(toy, finished):
    source = pipeline(toy, finished.folder).source
    (task,) = choose_tasks(["loss:facts"], source.table, 512, seed=0)
    dictionary, ids = checkpoint_dictionary(source, finished, 5, [task]), source.ids[task.test]
    with source.subject(5) as subject:
        yield subject, dictionary, ids, Trial(subject, dictionary, ids, (torch.arange(16) > 0).expand_as(ids))


def test_an_edge_effect_equals_the_same_edit_made_by_hand(toy, finished, setting):
    subject, dictionary, ids, trial = setting
    feature = int(trial.screen()[0][2].argmax())
    code = dictionary.readout((subject.read(ids) - dictionary.mean) * dictionary.inverse_scale)[:, feature].view_as(ids)
    code[:, 0] = 0
    write = code[..., None] * torch.from_numpy(finished.directions(150, "L0.MLP")[feature])
    model = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-150").requires_grad_(False)

    def loss():
        return cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:]).item()

    before = loss()
    model.gpt_neox.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out - write)
    assert trial.loss.effect == pytest.approx(before, rel=1e-5)
    assert loss() - before > 1e-3
    assert trial.ablate_edge(2, feature).sum() / trial.tokens.sum() == pytest.approx(loss() - before, rel=1e-2)


def test_the_screen_ranks_edges_as_exact_ablation_does(setting):
    _, dictionary, _, trial = setting
    edges = np.argwhere(dictionary.mask)[::2]
    exact = [trial.ablate_edge(*edge).sum() for edge in edges]
    assert spearmanr(trial.screen()[0][tuple(edges.T)], exact).statistic > 0.65


def test_the_screen_and_the_test_share_no_document(finished):
    table = finished.code.table
    tasks = choose_tasks(None, table, 512, seed=0)
    assert [task.name for task in tasks] == ["loss:copy", "loss:facts", "loss:grammar", "loss:sums"]
    for task in tasks:
        screen, test = (table[table["sequence"].isin(each)] for each in (task.screen, task.test))
        assert not set(screen["document"]) & set(test["document"])
        assert {f"loss:{domain}" for domain in [*screen["domain"], *test["domain"]]} == {task.name}


def test_intervals_cover_the_truth():
    rng, tokens = np.random.default_rng(0), np.full(12, 10)
    intervals = [estimate(rng.normal(5, 3, 12), tokens).interval for _ in range(400)]
    assert np.mean([low < 0.5 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.03)


def test_verdicts():
    rows = [
        ("exact", 0.05, 0.07, 1e-6, 0.9, "used"),
        ("exact", 0.05, 0.07, 0.4, 0.9, "undecided"),  # no worse than a random direction
        ("exact", -0.001, 0.001, 1.0, 0.9, "idle"),
        ("exact", -0.001, 0.001, 1.0, 0.01, "undecided"),  # hardly removed
        ("exact", -0.001, 0.05, 1.0, 0.9, "undecided"),
        ("gradient", np.nan, np.nan, np.nan, 0.9, "undecided"),
    ]
    effects = pd.DataFrame(rows, columns=["method", "low", "high", "p_value", "readable", "expected"]).assign(task="t")
    assert list(add_verdicts(effects, floor=0.002)["verdict"]) == list(effects["expected"])
