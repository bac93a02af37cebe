"""Configs, as users write them."""

import pytest

from tdyn import InputError, load_config
from tdyn.config.limits import MOST
from tdyn.config.yaml_file import read_config
from tdyn.inputs.series.checkpoints import find_series
from tdyn.toy.config import ToyConfig
from tests.conftest import ROOT, pipeline, written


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
        ("series: a\nprobe: p\nprior: {dynamics: slow}", "prior: dynamics must be one of refresh, markov"),
        ("series: {path: a, cuont: 3}\nprobe: p", "series: unknown key 'cuont'; did you mean 'count'"),
        ("series: a\nprobe: {path: p, tokens: 1e12}", "probe.tokens"),
        ("series: a\nprobe: p\ndictionary: {features: 1000000}", "less than or equal to 131072"),
        ("series: [a", "cannot read the config"),
        ("", "must hold `key: value` lines"),
    ],
)
def test_bad_configs_name_their_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_config(written(tmp_path, "c.yaml", text))


def test_numbers_in_a_config_are_read_as_typed(tmp_path):
    text = """
    series: a
    probe: {path: p, tokens: 1e5}
    dictionary: {threshold: 2%}
    forecast: {until: 0100, steps: [2e2], plans: {1e3: {mix: {a: 25%, b: 75 %}, learning_rate: 3e-4}}}
    """
    config = load_config(written(tmp_path, "c.yaml", text))
    assert (config.probe.tokens, config.dictionary.threshold) == (100_000, 0.02)
    assert (config.forecast.until, config.forecast.steps) == (100, [200])
    assert config.forecast.plans["1e3"].mix == {"a": 0.25, "b": 0.75}


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("checkpoints", 5),
        ("checkpoints × components × features", 2000),
        ("bytes of probe text", 1000),
        ("bytes in a table", 10),
        ("bytes in a config", 10),
    ],
)
def test_what_is_past_a_limit_is_refused_at_once(limit, value, toy, tmp_path, monkeypatch):
    monkeypatch.setitem(MOST, limit, value)
    with pytest.raises(InputError, match=f"{limit}, and the limit is"):
        pipeline(toy, tmp_path / "out").run()
    assert not (tmp_path / "out").exists()


def test_example_configs_are_valid():
    assert read_config(ToyConfig, ROOT / "configs" / "toy.yaml").shares(601) == [0.25, 0.25, 0.5, 0]
    configs = {path.stem: load_config(path) for path in ROOT.glob("configs/*.yaml") if path.stem != "toy"}
    assert [checkpoint.on_hub for checkpoint in find_series(configs["smollm2"].series)] == [True, True]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("probe.context=64", "takes at most 16 tokens"),
        ("probe.tokens=1000000", "the probe fills only"),
        ("dictionary.features=4096", "need at least 65,536 tokens"),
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
