"""Exposure from the logs that W&B, TensorBoard and a Trainer export."""

import json

import numpy as np
import pandas as pd
import pytest

from tdyn import InputError
from tdyn.inputs.exposure.sources import Schedule, read_given_exposure
from tdyn.inputs.series.checkpoints import Checkpoint
from tests.conftest import written

STEPS = np.arange(1, 2001)
RATES = 3e-4 * np.minimum((STEPS - 1) / 150, 0.5 + 0.5 * np.cos(np.pi * (STEPS - 151).clip(0) / 1850))
CHECKPOINTS = [0, 400, 800, 1200, 1600, 2000]


def history(every=100, until=2000):
    """A Trainer's `log_history`, with an evaluation at each checkpoint."""
    rows = []
    for step in range(every, until + 1, every):
        rows.append({"loss": 3 + np.sin(step), "grad_norm": 0.5, "learning_rate": RATES[step - 1], "step": step})
        if step % 400 == 0:
            rows.append({"eval_loss": 0.9, "eval_accuracy": 0.4, "step": step})
    return pd.DataFrame(rows).assign(epoch=lambda frame: frame["step"] / 2000)


def wandb_history():
    frame = history().rename(columns={"step": "global_step"})
    frame = frame.rename(columns=lambda name: name.replace("_", "/", 1) if "eval" in name else f"train/{name}")
    return frame.assign(_step=frame.index, _runtime=frame.index * 1.5, _timestamp=1.7e9 + frame.index)


def chart(axis="train/global_step", runs=("lr - 3e-4/a",)):
    frame = wandb_history().dropna(subset="train/learning_rate")
    names = ["train/learning_rate"] if axis == "Step" else ["_step", "train/learning_rate"]
    lines = {f"{run} - {name}{end}": frame[name] for run in runs for name in names for end in ("", "__MIN", "__MAX")}
    return pd.DataFrame({axis: frame["_step" if axis == "Step" else axis], **lines}).to_csv(index=False)


def scalar(name="learning_rate", **options):
    frame = history(**options).dropna(subset=name)
    values = frame[name].astype("float32").astype(float)
    return pd.DataFrame({"Wall time": 1.7e9 + frame["step"], "Step": frame["step"], "Value": values})


def tidy():
    return history().set_index("step").add_prefix("train/").melt(var_name="tag", ignore_index=False).dropna()


def resumed():
    abandoned = history(until=1100)
    abandoned.loc[abandoned["step"] > 800, "learning_rate"] *= 5
    return pd.concat([abandoned, history().query("step > 800")])


EXPORTS = {
    "history.csv": lambda: wandb_history().to_csv(),
    "newest-first.csv": lambda: wandb_history()[::-1].to_csv(index=False),
    "spreadsheet.csv": lambda: wandb_history().to_csv(index=False, sep=";", decimal=","),
    "chart.csv": chart,
    "run.csv": lambda: scalar().to_csv(index=False),
    "run.json": lambda: json.dumps(scalar().to_numpy().tolist()),
    "tidy.csv": lambda: tidy().to_csv(),
    "log_history.csv": lambda: history().to_csv(),
    "log_history.json": lambda: history().to_json(orient="records", double_precision=15),
    "frame.json": lambda: history().to_json(double_precision=15),
    "log.jsonl": lambda: history().to_json(orient="records", lines=True, double_precision=15),
    "resumed.csv": lambda: resumed().to_csv(index=False),
}


def as_of_last(path, steps=CHECKPOINTS):
    return Schedule(read_given_exposure(path), [Checkpoint(step, "/none") for step in steps]).as_of(len(steps))


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_sum_of_the_rates_between_its_rows_too(name, tmp_path):
    exposure = as_of_last(written(tmp_path, name, EXPORTS[name]()))
    assert not exposure.domains
    expected = np.diff(np.r_[0, RATES.cumsum()][CHECKPOINTS])
    np.testing.assert_allclose(np.diff(exposure.clock(CHECKPOINTS)), expected, rtol=0.02)


def test_the_columns_that_are_left_out_are_named(tmp_path, caplog):
    frame = wandb_history()
    assert not read_given_exposure(written(tmp_path, "e.csv", frame.assign(odd=2.5 + frame.index).to_csv())).domains
    assert all(name in caplog.text for name in ("train/loss", "eval/accuracy", "_step", "odd"))


def test_a_log_reaches_its_next_row_and_no_further(tmp_path):
    path = written(tmp_path, "e.csv", scalar(every=300).to_csv(index=False))
    assert np.diff(as_of_last(path).clock([1800, 2000])) == pytest.approx(RATES[1800:].sum(), rel=0.03)
    with pytest.raises(InputError, match="ends at step 2100, before checkpoint 2400"):
        as_of_last(path, [400, 2400])


def test_three_rates_on_a_line_are_no_cosine(tmp_path):
    rows = "".join(f"1,{step},{float(np.float32(3e-4 * (1801 - step) / 1800))}\n" for step in (500, 1000, 1500))
    exposure = read_given_exposure(written(tmp_path, "e.csv", "Wall time,Step,Value\n" + rows))
    assert exposure.clock([1800]) == pytest.approx(0.27, rel=0.01)


def test_a_longer_log_tells_the_same_of_the_past(tmp_path):
    pasts = [
        read_given_exposure(written(tmp_path, "e.csv", history(20, until).to_csv())).at(800)
        for until in (800, 1200, 2000)
    ]
    assert pasts[0] == pasts[1] == pasts[2]


def test_a_log_may_hold_tokens_and_a_mix_in_rows_of_their_own(tmp_path):
    text = "step,loss,num_input_tokens_seen,mix/a,mix/b,other\n10,3,100,,,0.3\n10,,,1,0,\n20,2,300,,,0.4\n20,,,0.5,0.5,"
    exposure = read_given_exposure(written(tmp_path, "e.csv", text))
    np.testing.assert_allclose(exposure.clocks([10, 20], ["a", "b"]), [[100, 100, 0], [300, 200, 100]])


@pytest.mark.parametrize("spacing", [1, 10])
def test_wandbs_own_steps_will_do_if_they_are_regular(spacing, tmp_path):
    rows = "".join(f"{step},0.01,2\n" for step in range(0, 100, spacing))
    assert as_of_last(written(tmp_path, "e.csv", "_step,lr,loss\n" + rows), [50, 100]).clock([100]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: chart("Step"), "only W&B's own steps.*train/global_step"),
        (lambda: chart(runs=("a", "b")), "a - train/learning_rate and b - train/learning_rate are the same one"),
        (lambda: scalar("loss").to_csv(index=False), "does not look like a learning rate"),
        (lambda: pd.concat([tidy().assign(run="a"), tidy().assign(run="b")]).to_csv(), "several runs"),
        (lambda: history().drop(columns="learning_rate").to_csv(), "no column `learning_rate` or `tokens`"),
        (lambda: history().query("step > 1000").to_csv(), "starts at step 1100"),
        (lambda: history(until=1500).to_csv(), "ends at step 1600, before checkpoint 2000"),
        (lambda: history().assign(learning_rate=0).to_csv(), "gives no training"),
        (lambda: history().assign(learning_rate="").to_csv(), "logs no learning_rate"),
        (lambda: history().assign(learning_rate="fast").to_csv(), "line 2: learning_rate is 'fast'"),
        (lambda: history().assign(prose=0.5, code=0.3).to_csv(), r"shares \(prose, code\) that do not add up"),
        (lambda: wandb_history().assign(**{"train/prose": 60}).to_csv(), r"shares \(prose\) that do not add up"),
    ],
)
def test_a_log_that_is_ambiguous_or_incomplete_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        as_of_last(written(tmp_path, "e.csv", text()))
