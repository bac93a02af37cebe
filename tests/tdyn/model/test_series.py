"""Checkpoints as trainers save them, sound and broken."""

import json
import os
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from typer.testing import CliRunner

from tdyn import InputError
from tdyn.cli import app
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.series.hub import Downloads
from tdyn.model.loading import load_model
from tests.conftest import pipeline

MATRIX = "gpt_neox.layers.0.mlp.dense_h_to_4h.weight"


def model_in(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def as_shards(folder):
    model = model_in(folder)
    model.save_pretrained(folder.with_name("new"), max_shard_size="40KB")
    shutil.rmtree(folder)
    folder.with_name("new").rename(folder)


def as_bin(folder, shards=1, extra=()):
    weights = load_file(folder / "model.safetensors") | dict(extra)
    files = {
        name: f"pytorch_model-{at % shards}.bin" if shards > 1 else "pytorch_model.bin"
        for at, name in enumerate(weights)
    }
    for file in set(files.values()):
        torch.save({name: each for name, each in weights.items() if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()


def test_every_way_of_saving_weights_gives_the_same_result(series, finished, tmp_path):
    as_shards(series / "checkpoint-0")
    as_bin(series / "checkpoint-30", shards=3)
    # Pythia's .bin files hold such buffers, which are infinite in fp16.
    as_bin(series / "checkpoint-60", extra={"gpt_neox.layers.0.attention.masked_bias": torch.tensor(-torch.inf)})
    assert pipeline(series, tmp_path / "out").fit().presence.equals(finished.presence)


def adapt(series, steps, base):
    """Save adapters in `tuned`, and the same merged in `merged`."""
    for step in steps:
        torch.manual_seed(step)
        lora = LoraConfig(r=2, target_modules=["dense", "dense_4h_to_h"], init_lora_weights=False)
        adapted = get_peft_model(model_in(series / "checkpoint-150"), lora)
        adapted.peft_config["default"].base_model_name_or_path = base
        adapted.save_pretrained(series / "tuned" / f"checkpoint-{step}", save_embedding_layers=False)
        adapted.merge_and_unload().save_pretrained(series / "merged" / f"checkpoint-{step}")


def test_adapters_equal_their_merged_models_and_follow_their_base(series, tmp_path):
    adapt(series, [1, 2], "checkpoint-150")
    tuned = pipeline(series, tmp_path / "t", "series=tuned")
    merged = pipeline(series, tmp_path / "m", "series=merged", "tokenizer=.")
    assert tuned.fit().strength.equals(merged.fit().strength)
    shutil.copy(series / "checkpoint-120" / "model.safetensors", series / "checkpoint-150")
    assert len(pipeline(series, tmp_path / "t", "series=tuned").fit().earlier) == 1


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(toy, tmp_path):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    with warnings.catch_warnings(action="ignore"):
        lora = LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
        adapted, ids = get_peft_model(model_in(tmp_path / "base"), lora).eval(), torch.arange(9)[None]
        adapted.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
        merged = load_model(Checkpoint(0, str(tmp_path / "tuned")), Downloads(tmp_path, None))
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)


def test_a_run_named_after_its_base_is_not_taken_for_it(series):
    adapt(series, [1], "tuned")
    shutil.copy(series / "checkpoint-0" / "config.json", series / "tuned")
    assert Checkpoint(1, str(series / "tuned" / "checkpoint-1")).base.location == "tuned"


def test_a_named_tokenizer_must_agree_with_a_checkpoints_own_unless_that_is_damaged(series, tmp_path):
    (series / "checkpoint-0" / "tokenizer.json").write_text("{")
    assert pipeline(series, tmp_path / "out", "tokenizer=.").extract().has("extract")
    swap_two_tokens(series / "checkpoint-120")
    with pytest.raises(InputError, match="has another vocabulary"):
        pipeline(series, tmp_path / "out", "series=[checkpoint-0]", "tokenizer=checkpoint-120").extract()


def test_faulty_adapters_are_refused(series, tmp_path):
    adapt(series, [1, 2], "/gone/base")
    with pytest.raises(InputError, match=r"adapter of '/gone/base'.*`base_model:`"):
        pipeline(series, tmp_path / "out", "series=tuned").fit()
    path, named = series / "tuned/checkpoint-2/adapter_model.safetensors", ["series=tuned", "base_model=checkpoint-150"]
    save_file({name: each.clone() for name, each in list(load_file(path).items())[1:]}, path)
    with (
        pytest.raises(InputError, match=r"checkpoint 2 .* 1 tensor.* missing"),
        pytest.warns(UserWarning, match="missing"),
    ):
        pipeline(series, tmp_path / "out", *named).fit()
    prompted = get_peft_model(
        model_in(series / "checkpoint-150"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    prompted.save_pretrained(path.parent)
    with pytest.raises(InputError, match="PROMPT_TUNING adapter cannot be merged"):
        pipeline(series, tmp_path / "out", *named).fit()


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_checkpoints_own_code_runs_only_when_asked(series, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = series / "checkpoint-150", tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import GPTNeoXConfig, GPTNeoXForCausalLM\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(GPTNeoXConfig):\n    model_type = 'own'\n"
        "class Model(GPTNeoXForCausalLM):\n    config_class = Config\n    _tied_weights_keys = None\n"
    )
    save_file(
        {name: each.clone() for name, each in model_in(folder).state_dict().items()}, folder / "model.safetensors"
    )
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(InputError, match="`trust_remote_code: true`"):
        pipeline(series, tmp_path / "out", "series=[checkpoint-150]").extract()
    assert not mark.exists()
    assert (
        pipeline(series, tmp_path / "out", "series=[checkpoint-150]", "trust_remote_code=true").extract().has("extract")
    )
    assert mark.exists()


def edit_weights(change):
    def damage(folder):
        weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        change(weights, load_file(folder.with_name("checkpoint-0") / "model.safetensors"))
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    return damage


def truncate(folder):
    path = max(folder.glob("*model*.[sb]*"))
    path.write_bytes(path.read_bytes()[:-100])


class Payload:
    def __reduce__(self):
        return os.getcwd, ()


def swap_two_tokens(folder):
    for place in folder.with_name("checkpoint-0"), folder:
        AutoTokenizer.from_pretrained(folder.parent).save_pretrained(place)
    saved = json.loads((folder / "tokenizer.json").read_text())
    words = saved["model"]["vocab"]
    words["the"], words["."] = words["."], words["the"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_weights(lambda weights, _: weights.pop(MATRIX)), f"missing, such as {MATRIX}"),
        (edit_weights(lambda weights, _: weights[MATRIX][3, 3].fill_(torch.nan)), "NaN or infinite"),
        (edit_weights(lambda weights, _: weights.update({MATRIX: weights[MATRIX][1:]})), "of another shape"),
        (
            edit_weights(lambda weights, first: weights.update(first)),
            "repeats the weights of checkpoint 0 .* all tensors",
        ),
        (edit_weights(lambda weights, first: weights.update({MATRIX: first[MATRIX]})), f"in 1 of .* {MATRIX}"),
        (truncate, "model.safetensors is cut short"),
        (lambda folder: (as_bin(folder), truncate(folder)), "pytorch_model.bin is cut short"),
        (lambda folder: as_bin(folder, extra={"x": Payload()}), "objects other than tensors"),
        (lambda folder: (as_shards(folder), min(folder.glob("model-*")).unlink()), "lacks the shard model-00001"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no config.json with weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: edit_config(folder, num_hidden_layers=1), "differs in shape"),
        (lambda folder: edit_config(folder, num_attention_heads=4), "the number of heads is 4, and was 2"),
        (lambda folder: edit_config(folder, vocab_size=999), "differs in shape or vocabulary"),
        (lambda folder: edit_config(folder, max_position_embeddings=8), "takes at most 8 tokens"),
        (swap_two_tokens, "has another vocabulary"),
    ],
)
@pytest.mark.parametrize("stage", ["check", "run"])
def test_a_broken_checkpoint_is_named_before_any_work(stage, damage, message, series, tmp_path):
    damage(series / "checkpoint-120")
    with pytest.raises(InputError, match=f"(?s)checkpoint 120 .*{message}"):
        getattr(pipeline(series, tmp_path / "out"), stage)()
    assert not (tmp_path / "out" / "extract").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda series: (series / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda series: [shutil.rmtree(each) for each in series.glob("checkpoint-*")], "no checkpoints named"),
        (lambda series: (series / "exposure.csv").write_text("step\n100"), "ends at step 100, before checkpoint 150"),
    ],
)
def test_a_series_that_lacks_something_is_refused(damage, message, series, tmp_path):
    damage(series)
    with pytest.raises(InputError, match=message):
        pipeline(series, tmp_path / "out").check()


def test_a_repeat_is_caught_when_the_series_grows(series, tmp_path):
    pipeline(series, tmp_path / "out").extract()
    shutil.copytree(series / "checkpoint-60", series / "checkpoint-180")
    with pytest.raises(InputError, match=r"checkpoint 180 .* repeats the weights of checkpoint 60"):
        pipeline(series, tmp_path / "out").extract()
    assert pipeline(series, tmp_path / "out", "series={path: ., skip: [180]}").fit().has("fit")


def test_identical_neighbours_frozen_layers_and_a_bias_that_returns_to_zero_are_fine(series, tmp_path):
    for step in 30, 60, 90, 120, 150:
        edit_weights(lambda weights, first: weights.update({MATRIX: first[MATRIX]}))(series / f"checkpoint-{step}")
    edit_weights(lambda weights, _: weights[MATRIX.replace("weight", "bias")].zero_())(series / "checkpoint-150")
    gain = "gpt_neox.final_layer_norm.weight"
    for step in 60, 120:
        edit_weights(lambda weights, _: weights[gain].copy_(torch.linspace(1, 2, 32)))(series / f"checkpoint-{step}")
    shutil.copy(series / "checkpoint-0" / "model.safetensors", series / "checkpoint-30")
    assert len(pipeline(series, tmp_path / "out").check().series) == 6


def test_check_prints_the_series_and_its_cost(toy, tmp_path):
    printed = CliRunner().invoke(app, ["check", str(toy / "tdyn.yaml"), "--out", str(tmp_path)]).stdout
    for part in (
        str(toy / "checkpoint-90"),
        "6 checkpoint(s)",
        "Estimated time: extract",
        "Memory: ",
        "Disk in GB",
        "No fault",
    ):
        assert part in printed


def test_a_trainers_output_needs_only_series_and_probe(toy, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(toy, pad_token="<|endoftext|>")
    rows = tokenizer([json.loads(line)["text"] for line in (toy / "probe.jsonl").read_text().splitlines()]).input_ids
    options = {"max_steps": 40, "save_steps": 10, "logging_steps": 5, "learning_rate": 1e-3, "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path / "trained", use_cpu=True, report_to=[], **options)
    data = [{"input_ids": ids[:8], "labels": ids[:8]} for ids in rows]
    Trainer(model_in(toy / "checkpoint-60"), arguments, train_dataset=data, processing_class=tokenizer).train()
    run = pipeline(toy, tmp_path / "out", f"series={tmp_path / 'trained'}", "exposure=", "forecast.until=30").forecast()
    assert run.forecast.attrs["exposure_source"] == "trainer_state.json, with its linear decay continued"
    assert list(run.forecast["step"]) == [40]
