"""Exposure, as recorded during a Trainer's run."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from tdyn import ExposureCallback, InputError
from tdyn.inputs.exposure.sources import Schedule
from tdyn.inputs.series.checkpoints import find_series
from tests.conftest import pipeline


def trainer(toy, folder, domains=("grammar", "sums"), **options):
    """Each step takes 8 examples in order, with 6 tokens of grammar each for 12 steps, and then 4 of sums."""
    sizes = [6] * 96 + [4] * 104
    data = [
        {"input_ids": [3] * 8, "labels": [3] * 8, "attention_mask": [1] * n + [0] * (8 - n), "domain": int(n == 4)}
        for n in sizes
    ]
    usual = {"max_steps": 24, "save_steps": 12, "learning_rate": 0.0024, "remove_unused_columns": False}
    usual |= {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 12,
    }
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, train_sampling_strategy="sequential", **usual | options
    )
    model = AutoModelForCausalLM.from_pretrained(toy / "checkpoint-60")
    callbacks = [ExposureCallback(domains)]
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=callbacks)


def test_tokens_rates_and_mix_are_recorded_and_found(toy, tmp_path):
    trainer(toy, tmp_path).train()
    table = pd.read_csv(tmp_path / "tdyn-exposure.csv").set_index("step")
    assert table["tokens"].to_dict() == {10: 480, 12: 576, 20: 832, 24: 960}
    assert table["sums"].tolist() == [0, 0, 1, 1]
    assert table["learning_rate"][12] == pytest.approx((0.0014 + 0.0013) / 2)

    trainer(toy, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-12"))
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "tdyn-exposure.csv").set_index("step"), table)

    run = pipeline(toy, tmp_path / "out", f"series={tmp_path}", "tokenizer=.", "exposure=").fit()
    assert run.about["exposure_source"] == "tdyn-exposure.csv"
    assert run.exposure["sums"][[12, 13]].tolist() == [0, 1]
    assert Schedule(None, find_series(str(tmp_path))).as_of(1).table["step"].max() == 12


def test_a_mix_that_cannot_be_recorded_is_refused(toy, tmp_path):
    with pytest.raises(InputError, match="remove_unused_columns=False"):
        trainer(toy, tmp_path, remove_unused_columns=True)
    with pytest.raises(InputError, match="needs a 'domain' from 0 to 0"):
        trainer(toy, tmp_path, domains=["grammar"]).train()


def test_a_second_training_of_one_model_keeps_the_first_record_and_has_a_row_for_every_save(toy, tmp_path):
    class SavesAtThree(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save |= state.global_step == 3

    first, second = trainer(toy, tmp_path), trainer(toy, tmp_path, max_steps=4)
    first.train()
    before = (tmp_path / "tdyn-exposure.csv").read_text()
    callbacks = [ExposureCallback(["grammar", "sums"]), SavesAtThree()]
    data = {"train_dataset": second.train_dataset, "eval_dataset": second.eval_dataset}
    Trainer(first.model, second.args, callbacks=callbacks, **data).train()
    assert (tmp_path / "tdyn-exposure.1.csv").read_text() == before
    assert pd.read_csv(tmp_path / "tdyn-exposure.csv")["step"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(0.0, 8, True), (0.1, 2, True)], 0.1),
        ([(0.5, 8, False), (0.1, 2, True)], 0.1),
        ([(0.1, 4, True), (1e-6, 0, True), (1.6, 4, True)], 0.85),
        ([(torch.tensor(0.5), 1, True), (torch.tensor(0.1), 3, True)], 0.2),
        ([(0.0, 4, True), (0.0, 4, True)], 0),
    ],
    ids=["rate 0", "no gradient", "LoRA+", "tensors", "start of a warm-up"],
)
def test_the_rate_is_the_mean_over_the_parameters_that_train(groups, expected, tmp_path):
    optimizer = torch.optim.SGD(
        [
            {"lr": rate, "params": [torch.zeros(size, requires_grad=trains)] if size else []}
            for rate, size, trains in groups
        ]
    )
    args = SimpleNamespace(output_dir=tmp_path, should_save=True, device="cpu")
    state, model, callback = SimpleNamespace(global_step=0), torch.nn.Identity(), ExposureCallback()
    callback.on_train_begin(args, state, None, model)
    model(torch.ones(1, 4, dtype=torch.long))
    callback.on_pre_optimizer_step(args, state, None, optimizer)
    callback.on_save(args, SimpleNamespace(global_step=1), None)
    assert pd.read_csv(tmp_path / "tdyn-exposure.csv")["learning_rate"].item() == pytest.approx(expected)
