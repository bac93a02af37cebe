"""Configs, probes, exposure tables and series, as users write them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import AutoTokenizer

from crosscoders.folds import EXCLUDED
from tdyn import InputError, load_config
from tdyn.config_file import read_config
from tdyn.exposure import read_exposure
from tdyn.probe import PADDING, Document, read_documents, tokenize_probe
from tdyn.series import find_series
from tdyn.toy.config import ToyConfig
from tests.conftest import pipeline

CONFIGS = Path(__file__).parent.parent / "configs"


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


def test_paths_are_relative_to_the_config_and_overrides_apply(tmp_path):
    (tmp_path / "run").mkdir()
    path = written(tmp_path, "c.yaml", "\ufeffseries: run\r\nprobe: p.jsonl\r\ndictionary:\r\n")
    config = load_config(path, ["probe.tokens=4096", "dictionary.threshold=1e-3", "tasks=[loss]"])
    assert (config.series, config.probe.path) == (str(tmp_path / "run"), tmp_path / "p.jsonl")
    assert (config.probe.tokens, config.dictionary.threshold, config.tasks[0].label) == (4096, 0.001, "loss")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("series: a\nprobe: p\ndictionary: {feature: 3}", "dictionary: unknown key 'feature'; did you mean 'features'"),
        ("series: a\nprobe: p\nseed: 1\nseed: 2", "'seed' is given twice"),
        ("series: a", "`series` and `probe` are required"),
        ("series: a\nprobe: p\nactivations: b", "`activations` has no model"),
        ("series: a\nprobe: {path: p, tokens: -1}", "probe.tokens: Input should be greater than 0"),
        ("series: a\nprobe: p\ndictionary: {active: yes}", "dictionary: active is True"),
        ("series: [{path: a, stepp: 1}]\nprobe: p", "did you mean 'step'"),
        ("series: a\nprobe: p\nprior: {dynamics: slow}", "should be 'refresh'"),
        ("series: [a", "cannot read the config"),
        ("", "must hold `key: value` lines"),
    ],
)
def test_bad_configs_name_their_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_config(written(tmp_path, "c.yaml", text))


def test_example_configs_are_valid():
    assert read_config(ToyConfig, CONFIGS / "toy.yaml").shares(601) == [0.25, 0.25, 0.5, 0]
    configs = {path.stem: load_config(path) for path in CONFIGS.glob("*.yaml") if path.stem != "toy"}
    assert [each.on_hub for each in find_series(configs["smollm2"].series)] == [True, True]


def test_checkpoints_are_in_numeric_order(tmp_path):
    for name in "checkpoint-1000", "checkpoint-200", "step-30", "logs":
        (tmp_path / name).mkdir()
    assert [each.step for each in find_series(str(tmp_path))] == [30, 200, 1000]
    (tmp_path / "step200").mkdir()
    with pytest.raises(InputError, match="have the same step"):
        find_series(str(tmp_path))


def test_documents_are_read_as_saved(tmp_path):
    lines = '\ufeff{"Text": "a\u2028b", "domain": "x"}\r\n\r\n{"text": "c"}\r\n{"text": "c"}\r\n{"text": " "}'
    assert read_documents(written(tmp_path, "p.jsonl", lines)) == [Document("a\u2028b", "x"), Document("c")]
    assert read_documents(written(tmp_path, "p.txt", "a\r\nb\r\n \r\nc\r\n")) == [Document("a\nb"), Document("c")]
    with pytest.raises(InputError, match='line 2 must be an object with a "text" string'):
        read_documents(written(tmp_path, "p.jsonl", '{"text": "a"}\n{"body": "b"}'))
    with pytest.raises(InputError, match="spell them alike"):
        read_documents(written(tmp_path, "p.jsonl", '{"text": "a", "domain": "x"}\n{"text": "b", "domain": "X"}'))


def test_position_zero_padding_and_special_tokens_are_left_out(toy):
    tokenizer = AutoTokenizer.from_pretrained(toy, bos_token="<|endoftext|>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<B> $A", special_tokens=[("<B>", 0)])
    documents = [Document(f"the cat <|endoftext|> {digit} ;") for digit in range(10)]
    table = tokenize_probe(documents, tokenizer, None, 8, seed=0)
    for _, sequence in table.groupby("sequence"):
        assert list(sequence["fold"] != EXCLUDED) == [False, True, True, False, True, True, False, False]
        assert sequence["token_id"].iloc[[0, -1]].tolist() == [0, PADDING]
        assert "".join(sequence["token"]) == documents[sequence["document"].iloc[0]].text


def test_a_long_document_stays_in_one_fold(toy):
    documents = [Document(f"{n % 10} + {n // 10} = 1 ; " * 7) for n in range(40)]
    table = tokenize_probe(documents, AutoTokenizer.from_pretrained(toy), 1024, 8, seed=0)
    assert len(table) == 1024
    assert (table["token_id"] != PADDING).all()
    assert (table[table["fold"] != EXCLUDED].groupby("document")["fold"].nunique() == 1).all()


@pytest.mark.parametrize(
    "text",
    [
        "step,learning_rate,a,b\n10,0.1,1,0\n20,0.3,0.5,0.5\n",
        '\ufeff"Step"; LR ;A;B;\r\n\r\n20;3e-1;0.5;0.5;\r\n10;0.1;1;0;\r\n;;;;\r\n',
    ],
)
def test_exposure_sums_the_learning_rate(text, tmp_path):
    exposure = read_exposure(written(tmp_path, "e.csv", text))
    np.testing.assert_allclose(exposure.clock([0, 10, 15, 30]), [0, 1, 2.5, 7])
    np.testing.assert_allclose(exposure.clock_by_domain([20], ["B", "absent"]), [[1.5, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokens\n5", "`step` among them"),
        ("step,learning_rate\n1,0.1\n2,", "row 2: learning_rate"),
        ("step,a,b\n1,50%,50%", "a is '50%'"),
        ("step,tokens\n1,9\n2,5", "step 2 has fewer tokens"),
        ("step,loss\n1,3.2", r"domain shares \(loss\) that do not add up to 1"),
        ("step\n1\n1", "step 1 has two rows"),
    ],
)
def test_bad_exposure_tables_name_their_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_exposure(written(tmp_path, "e.csv", text))


def edit_weights(change):
    def damage(series):
        path = series / "checkpoint-60" / "model.safetensors"
        weights = load_file(path)
        change(weights, "gpt_neox.layers.0.mlp.dense_h_to_4h.weight")
        save_file(weights, path, metadata={"format": "pt"})

    return damage


def truncate(series):
    path = series / "checkpoint-60" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def drop_a_layer(series):
    path = series / "checkpoint-60" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 1}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_weights(dict.pop), "checkpoint 60 .* missing"),
        (edit_weights(lambda weights, name: weights[name].fill_(float("nan"))), "checkpoint 60 .* NaN"),
        (truncate, "cannot load checkpoint 60"),
        (drop_a_layer, "checkpoint 60 .* differs in shape"),
        (lambda series: (series / "checkpoint-60" / "model.safetensors").unlink(), "checkpoint 60 .* weights"),
        (lambda series: (series / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda series: [shutil.rmtree(each) for each in series.glob("checkpoint-*")], "no checkpoint-N"),
        (lambda series: (series / "exposure.csv").write_text("step\n100"), "ends at step 100, before checkpoint 150"),
    ],
)
def test_a_broken_series_is_refused(damage, message, series, tmp_path):
    damage(series)
    with pytest.raises(InputError, match=message):
        pipeline(series, tmp_path / "out").fit()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("probe.context=64", "takes at most 16 tokens"),
        ("probe.tokens=1000000", "the probe fills only"),
        ("dictionary.features=4096", "need at least"),
        ("components.layers=[2]", "the layers are 0 to 1"),
        ("components.mlp_groups=7", "must divide"),
        ("tasks=[loss:sum]", "needs the domain 'sum'.*grammar, sums"),
        ("forecast.steps=[30]", "not after the cutoff"),
        ("forecast.plans={x: {mix: {sum: 1}}}", "plans.x: there is no domain 'sum'.*grammar, sums"),
        ("forecast.plans={x: {mix: {sums: 0}}}", "give weight to some"),
        ("forecast.plans={default: {learning_rate: 0}}", "`default` is that of"),
        ("forecast.plans={x: absent.csv}", "plans.x: cannot read the exposure table"),
        ("pilots=[absent]", "cannot use the pilot .*absent"),
        ("backtest.start=150", "after the last cutoff"),
        ("budget.memory=0.0001", "need .* GB, and budget.memory is 0.0001"),
        ("device=cuda:99", "GPU"),
    ],
)
def test_impossible_settings_fail_before_any_work(override, message, toy, tmp_path):
    with pytest.raises(InputError, match=message):
        pipeline(toy, tmp_path, override).run()
    assert not (tmp_path / "extract").exists()
