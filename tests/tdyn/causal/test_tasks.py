import json
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from crosscoders.data.folds import EXCLUDED, HELD_OUT
from tdyn import Config, InputError, Pipeline, load_config
from tdyn.causal.tasks.task import wanted_tasks
from tdyn.toy.language import SKILLS
from tests.conftest import SMALL, pipeline

SUMS = [(a, b) for a in range(10) for b in range(10)]
PROMPTS = [
    {"clean": f"{a} + {b} =", "corrupt": f"{(a + 3) % 10} + {b} =", "answer": f" {(a + b) % 10}", "wrong_answer": " ;"}
    for a, b in SUMS
]
SENTENCES = [
    {
        "sentence_good": f"{a} + {b} = {(a + b) % 10} ;",
        "sentence_bad": f"{a} + {b} = {(a + b + 1) % 10}" + " ;" * (b % 3),
    }
    for a, b in SUMS
]


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "out")


def with_tasks(toy, out, *tasks):
    config = load_config(toy / "tdyn.yaml", SMALL)
    return Pipeline(Config(**dict(config) | {"tasks": tasks}), out, progress=False)


def log_probability(model, tokenizer, text):
    start = [each for each in (tokenizer.bos_token_id, tokenizer.eos_token_id) if each is not None][:1]
    ids = torch.tensor(start + tokenizer(text, add_special_tokens=False)["input_ids"])
    return -cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum").item()


@pytest.mark.parametrize("records", [SENTENCES, PROMPTS], ids=["sentences", "prompts"])
def test_accuracy_on_pairs_equals_a_direct_computation(toy, out, tmp_path, records):
    run = with_tasks(toy, out, write(tmp_path / "pairs.jsonl", records)).intervene()
    tokenizer = AutoTokenizer.from_pretrained(toy)
    texts = [
        [record["clean"] + record[key] for key in ("answer", "wrong_answer")] if "clean" in record else record.values()
        for record in records
    ]
    for step in 0, 150:
        model = AutoModelForCausalLM.from_pretrained(toy / f"checkpoint-{step}").requires_grad_(False)
        margins = np.array(
            [log_probability(model, tokenizer, g) - log_probability(model, tokenizer, b) for g, b in texts]
        )
        row = run.losses.query("task == 'pairs' and step == @step").iloc[0]
        assert row["accuracy"] == (margins > 0).mean()
        assert abs(row["loss"] + margins.mean()) <= row["high"] - row["low"]
    assert set(run.effects["floor"]) == {0.02}


def test_a_counterfactual_last_stream_gives_the_corrupt_prompts_margin(toy, tmp_path):
    def margin(records, **ablation):
        task = {"path": str(write(tmp_path / "prompts.jsonl", records)), "to": "counterfactual"}
        streams = "components={layers: [1], heads: false, mlp: false, residual: true}"
        with pipeline(toy, tmp_path / "out", streams).experiment(task) as experiment:
            return experiment.loss.effect + experiment.ablate(**ablation).effect

    swapped = [record | {"clean": record["corrupt"], "corrupt": record["clean"]} for record in PROMPTS]
    assert margin(PROMPTS, components=["L1.RESID"]) == pytest.approx(margin(swapped), abs=1e-4)
    assert margin(PROMPTS) != pytest.approx(margin(swapped), abs=1e-3)


def mean_loss(logits, ids):
    return cross_entropy(logits[:, :-1].mT, ids[:, 1:], ignore_index=-1, reduction="none").mean(1)


def test_a_function_gives_the_effects_of_the_built_in_metric_that_it_copies(toy, out):
    run = with_tasks(toy, out, "loss:sums", {"metric": mean_loss, "domain": "sums"}).intervene()
    coverage = run.coverage.pivot(index=["step", "component"], columns="task", values="whole").dropna()
    assert len(coverage) > 5
    np.testing.assert_allclose(coverage["mean_loss:sums"], coverage["loss:sums"], atol=1e-5)


@pytest.mark.parametrize("in_a_file", [True, False])
def test_a_function_that_changes_only_on_real_logits_is_run_again(toy, out, tmp_path, in_a_file):
    def loss(least):
        text = f"def hinge(logits, ids):\n    return (logits.std((1, 2))).clamp_min({least})\n"
        (tmp_path / "mine.py").write_text(text)
        task = f"{tmp_path / 'mine.py'}:hinge" if in_a_file else runpy.run_path(tmp_path / "mine.py")["hinge"]
        return with_tasks(toy, out, task).intervene().losses.set_index(["task", "step"]).loc[("hinge", 0), "loss"]

    assert [loss(2), loss(2.5)] == pytest.approx([2, 2.5])


def test_text_outside_the_probe_gets_a_code(toy, out, tmp_path):
    tokenizer, ids = AutoTokenizer.from_pretrained(toy), SKILLS["facts"](np.random.default_rng(99), 64, 12)
    path = write(tmp_path / "new.jsonl", [{"text": " ".join(tokenizer.convert_ids_to_tokens(row))} for row in ids])
    run = with_tasks(toy, out, "loss:facts", {"metric": "loss", "path": path}).intervene()
    coverage = run.coverage.query("step == 150 and component == 'L0.MLP'").set_index("task")["coverage"]
    assert coverage["loss:new"] == pytest.approx(coverage["loss:facts"], abs=0.15)


def default_tasks(toy, usable, excluded=()):
    """Each argument says how many documents each domain has. A document has three tokens."""
    documents = [
        (domain, fold)
        for counts, fold in ((usable, HELD_OUT), (excluded, EXCLUDED))
        for domain, count in dict(counts).items()
        for _ in range(count)
    ]
    tokens = pd.DataFrame(documents, columns=["domain", "fold"]).reset_index(names="document")
    return [task.label for task in wanted_tasks(load_config(toy / "tdyn.yaml"), pd.concat([tokens] * 3))]


def test_the_default_tasks_are_the_eight_largest_domains(toy):
    sizes = {"a": 30, "b": 16, "c": 21, "d": 40, "e": 17, "f": 25, "g": 18, "h": 50, "i": 19, "j": 20}
    assert default_tasks(toy, sizes) == [f"loss:{domain}" for domain in "acdfghij"]


def test_the_default_tasks_leave_out_domains_with_too_few_documents(toy):
    assert default_tasks(toy, {"enough": 16, "few": 15}, excluded={"few": 5}) == ["loss:enough"]
    assert default_tasks(toy, {"few": 15, "fewer": 14}) == ["loss"]


def test_the_screen_and_the_test_share_no_document(toy, out):
    tasks = pipeline(toy, out)._tasks
    assert [task.name for task in tasks] == ["loss:copy", "loss:facts", "loss:grammar", "loss:sums"]
    for task in tasks:
        assert len(set(task.documents)) == len(task.screen.ids) + len(task.test.ids) + len(task.reserve.ids) == 64


@pytest.mark.parametrize(
    ("records", "to", "message"),
    [
        ([*SENTENCES, {"sentence_good": "1 + 1"}], "mean", "line 101 must have the strings"),
        ([{"sentence_good": "1 + 1", "sentence_bad": "1  + 1"}], "mean", "line 1: its two texts have the same tokens"),
        ([{"clean": "the cats", "answer": "run", "wrong_answer": "runs"}], "mean", "write ' run'"),
        ([{"sentence_good": "1 " * 40, "sentence_bad": "1 2"}], "mean", "takes at most 16"),
        (SENTENCES[:3] * 9, "mean", "needs 8 different pairs, and has 3"),
        ([], "mean", "needs 8 different pairs, and has 0"),
        (SENTENCES, "counterfactual", "line 1 needs a `corrupt` prompt"),
        ([*PROMPTS, PROMPTS[0] | {"corrupt": "1 ="}], "counterfactual", "line 101 needs a `corrupt` prompt"),
    ],
)
def test_bad_pairs_are_refused_before_any_work(toy, tmp_path, records, to, message):
    with pytest.raises(InputError, match=message):
        with_tasks(toy, tmp_path / "out", {"path": write(tmp_path / "pairs.jsonl", records), "to": to}).intervene()
    assert not (tmp_path / "out" / "extract").exists()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logits, ids: logits.mean(), "a loss for each sequence"),
        (lambda logits, ids: logits[:, 0, 0] / 0, "NaN or an infinite"),
        (lambda logits, ids: (logits.argmax(2) == ids).float().mean(1), "differentiable"),
        (lambda logits: logits, "failed on"),
    ],
)
def test_a_bad_function_is_refused_before_any_work(toy, tmp_path, function, message):
    with pytest.raises(InputError, match=message):
        with_tasks(toy, tmp_path / "out", function).intervene()
    assert not (tmp_path / "out" / "extract").exists()


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ("[los]", "there is no task 'los'"),
        ("[absent.jsonl]", "cannot read the task"),
        ("[absent.py:f]", "cannot run the task file"),
        ("[loss, {metric: logit, name: loss}]", "two tasks are called 'loss'"),
        ("[{metric: loss, too: zero}]", "did you mean 'to'"),
    ],
)
def test_a_bad_task_is_named(toy, tmp_path, tasks, message):
    with pytest.raises(InputError, match=message):
        pipeline(toy, tmp_path, f"tasks={tasks}").intervene()
