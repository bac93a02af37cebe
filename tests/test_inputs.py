"""Configs and exposure tables, as users write them."""

from pathlib import Path

import numpy as np
import pytest

from tdyn import InputError, load_config
from tdyn.config_file import read_config
from tdyn.exposure import read_exposure
from tdyn.limits import MOST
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
    "text",
    [
        'step,tokens,lr\n500,"1,500,000",0.5\n"1,000","3,000,000",0.5',
        "step;tokens;lr\n500;1.500.000;0,5\n1.000;3.000.000;0,5",
        "step;tokens;lr\n500;1\u202f500\u202f000;0,5\n1 000;3'000'000;0,5",
        "step;tokens;lr\n500,000;1,5E+06;0,500\n1000,000;3E+06;0,500",
    ],
)
def test_digits_may_be_grouped(text, tmp_path):
    table = read_exposure(written(tmp_path, "e.csv", text)).table
    assert table.to_numpy().tolist() == [[500, 1.5e6, 0.5], [1000, 3e6, 0.5]]


@pytest.mark.parametrize(
    ("cells", "tokens"), [(["1.049e9", "2.097e9"], [1.049e9, 2.097e9]), (["0.524", "1.049"], [0.524, 1.049])]
)
def test_a_decimal_point_is_not_taken_for_grouping(cells, tokens, tmp_path):
    path = written(tmp_path, "e.csv", "step,tokens\n1,{}\n2,{}".format(*cells))
    assert read_exposure(path).table["tokens"].tolist() == tokens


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
    assert read_config(ToyConfig, CONFIGS / "toy.yaml").shares(601) == [0.25, 0.25, 0.5, 0]
    configs = {path.stem: load_config(path) for path in CONFIGS.glob("*.yaml") if path.stem != "toy"}
    assert [each.on_hub for each in find_series(configs["smollm2"].series)] == [True, True]


@pytest.mark.parametrize(
    "text",
    [
        "step,learning_rate,a,b\n10,0.1,1,0\n20,0.3,0.5,0.5\n",
        '\ufeff"Step"; LR ;A;B;\r\n\r\n20;3e-1;0.5;0.5;\r\n10;0.1;1;0;\r\n;;;;\r\n',
        "Run 7, as planned\n\nSteps;Learning rate;A;B\n10;0,1;1;0\n20;3,0E-01;0,5;0,5\n",
        "sep=;\nstep;lr;a;b\n10;0,1;100 %;0 %\n20;0,3;50,0%;50,0%\n",
        'step,lr,a (%),b (%)\n10,"0,1",100,0\n20,"0,3",50,50\n',
        "global_step\tlr\ta\tb\n10.000\t0.100\t100\t0\n20.000\t0.300\t50\t50\n",
    ],
)
def test_exposure_sums_the_learning_rate(text, tmp_path):
    exposure = read_exposure(written(tmp_path, "e.csv", text))
    np.testing.assert_allclose(exposure.clock([0, 10, 15, 30]), [0, 1, 2.5, 7])
    np.testing.assert_allclose(exposure.clock_by_domain([20], ["B", "absent"]), [[1.5, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokens\n5", "needs a header with a column `step`"),
        ("step,learning_rate\n1,0.1\n2,", "line 3: learning_rate"),
        ("step,a,b\n1,half,half", "a is 'half'"),
        ("step,lr\n1,0,5", "line 2 has more cells than the header"),
        ("step;tokens\n1.000;5\n2.000;6", "step is '1.000'"),
        ("step,lr,learning_rate\n1,1,1", "needs a name of its own"),
        ("step,tokens\n1,9\n2,5", "step 2 has fewer tokens"),
        ("step,loss\n1,3.2", r"domain shares \(loss\) that do not add up to 1"),
        ("step\n1\n1", "step 1 has two rows"),
    ],
)
def test_bad_exposure_tables_name_their_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_exposure(written(tmp_path, "e.csv", text))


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
