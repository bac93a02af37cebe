"""The model that is loaded is the one that was saved."""

import json
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tdyn import InputError
from tdyn.config.schema import ComponentsConfig
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.inputs.series.hub import Downloads
from tdyn.model.loading import load_model
from tdyn.model.series import ModelSeries
from tests.tdyn.model.test_series import edit_config

IDS = torch.tensor([[1, 5, 9, 30, 2]])


def tiny(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes)).eval()


def loaded(folder):
    return load_model(Checkpoint(0, str(folder)), Downloads(folder, None))


def rewrite(folder, change):
    (path,) = folder.glob("*.safetensors")
    save_file({name: each.contiguous().clone() for name, each in change(load_file(path)).items()}, path)


def assert_same_logits(model, other):
    torch.testing.assert_close(model(input_ids=IDS).logits, other(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)


def series_of(*folders, **options):
    checkpoints = [Checkpoint(step, str(folder)) for step, folder in enumerate(folders)]
    return ModelSeries(checkpoints, ComponentsConfig(), Downloads(folders[0], None), torch.device("cpu"), **options)


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: "_orig_mod." + name,
        lambda name: "_orig_mod.module." + name,
        lambda name: "module." + name.replace(".1.", ".1._orig_mod._checkpoint_wrapped_module.", 1),
    ],
)
def test_weights_saved_from_a_wrapped_model_load(kind, wrap, tmp_path):
    (model := tiny(kind)).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda saved: {wrap(name): each for name, each in saved.items()})
    assert_same_logits(loaded(tmp_path), model)


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_norm.weight", "lm_head.bias", "logit_scale"])
def test_an_unused_tensor_is_refused(name, tmp_path):
    tiny().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda saved: saved | {name: torch.ones(8)})
    with pytest.raises(InputError, match=f"not used by a LlamaForCausalLM, such as {name}"):
        loaded(tmp_path)


def test_old_buffers_tied_copies_and_other_heads_are_fine(tmp_path):
    (model := tiny("gpt2")).save_pretrained(tmp_path)
    names = "transformer.h.0.attn.masked_bias", "transformer.h.0.rotary.inv_freq", "v_head.summary.bias", "score.weight"
    extra = dict.fromkeys(names, torch.ones(3)) | {"output.weight": model.lm_head.weight.detach()}
    rewrite(tmp_path, lambda saved: saved | extra)
    assert_same_logits(loaded(tmp_path), model)


def test_a_model_is_not_run_as_another_class_than_its_own(tmp_path):
    tiny().save_pretrained(tmp_path)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    series_of(tmp_path)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.LoopedLlama"})
    with pytest.raises(InputError, match=r"own\.LoopedLlama.*trust_remote_code"):
        series_of(tmp_path)


def test_other_programs_weights_get_advice(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda saved: {name: each.t() if ".c_" in name else each for name, each in saved.items()})
    with pytest.raises(InputError, match=r"nanoGPT.*transpose"):
        loaded(tmp_path)
    rewrite(tmp_path, lambda _: {"embed.W_E": torch.ones(50, 32), "blocks.0.attn.W_Q": torch.ones(4, 32, 8)})
    with pytest.raises(InputError, match=r"TransformerLens.*convert"):
        loaded(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"model": {"wte": torch.ones(2)}, "model_args": {}, "iter_num": 5}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"nanoGPT.*convert"):
        series_of(tmp_path).inventory(0)
    (tmp_path / "config.json").write_text(json.dumps({"d_model": 32, "d_head": 8}))
    with pytest.raises(InputError, match=r"TransformerLens.*convert"):
        series_of(tmp_path)


def with_another_config(folder, kind, changes):
    for name in "ab":
        tiny(kind).save_pretrained(folder / name)
    edit_config(folder / "b", **changes)
    return folder / "a", folder / "b"


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "rope_parameters", {"rope_type": "default", "rope_theta": 5e5}),
        ("llama", "rope_parameters", {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}),
        ("llama", "hidden_act", "gelu"),
        ("llama", "rms_norm_eps", 1e-2),
        ("gpt_neox", "use_parallel_residual", False),
        ("mistral", "sliding_window", 4),
        ("gemma2", "final_logit_softcapping", None),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("mixtral", "num_experts_per_tok", 1),
    ],
)
def test_a_config_that_computes_otherwise_is_refused_unless_allowed(kind, key, value, tmp_path):
    folders = with_another_config(tmp_path, kind, {key: value})
    with pytest.raises(InputError, match=f"checkpoint 1 .* another function.*{key}"):
        series_of(*folders).check_descriptions([1], IDS, None)
    series_of(*folders, config_may_differ=[key]).check_descriptions([1], IDS, None)


def test_a_config_may_differ_in_what_does_not_change_the_output(tmp_path):
    changes = {
        "use_cache": False,
        "dtype": "bfloat16",
        "eos_token_id": [2, 3],
        "pad_token_id": 2,
        "hidden_act": "swish",
    }
    changes |= {"attention_dropout": 0.1, "transformers_version": "4.40.1", "max_position_embeddings": 10**5}
    changes |= {"rope_parameters": None, "rope_theta": 10000, "unsloth_fixed": True, "transformers.js_config": {"a": 1}}
    series_of(*with_another_config(tmp_path, "llama", changes)).check_descriptions([1], IDS, None)


def test_the_vocabulary_may_change_while_it_holds_the_probes_ids(tmp_path):
    model, folders = tiny(), [tmp_path / name for name in "abc"]
    for folder, rows in zip(folders, [50, 53, 40], strict=True):
        model.resize_token_embeddings(rows, mean_resizing=False)
        model.save_pretrained(folder)
    series = series_of(*folders)
    series.check_descriptions([1, 2], IDS, None)
    assert (series.vocabulary, series.shared_vocabulary()) == (50, 40)
    with pytest.raises(InputError, match=r"checkpoint 2 .* only 40 tokens"):
        series_of(*folders).check_descriptions([1, 2], IDS + 15, None)


def adapter(folder, rows=50, tied=False, embeddings="auto", **settings):
    """Save a trained adapter in `tuned`, and its base in `base`."""
    tiny(tie_word_embeddings=tied).save_pretrained(folder / "base")
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    base.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(base, LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)).eval()
        for weights in model.parameters():
            weights += 0.05 * torch.randn_like(weights) * weights.requires_grad
        model.save_pretrained(folder / "tuned", save_embedding_layers=embeddings)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (53, {}),
        (45, {}),
        (53, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (53, {"modules_to_save": ["embed_tokens"]}),
        (53, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        (53, {"trainable_token_indices": [50, 51, 52]}),
        (50, {"init_lora_weights": "pissa"}),
        (50, {"init_lora_weights": "olora"}),
        (50, {"use_dora": True}),
    ],
)
def test_an_adapter_whose_base_can_be_rebuilt_loads(rows, settings, tied, tmp_path):
    model = adapter(tmp_path, rows, tied, **settings)
    assert_same_logits(loaded(tmp_path / "tuned"), model)
    assert series_of(tmp_path / "tuned").vocabulary == rows


def test_an_adapter_saved_from_a_compiled_model_loads(tmp_path):
    model = adapter(tmp_path)
    rewrite(tmp_path / "tuned", lambda saved: {"_orig_mod." + name: each for name, each in saved.items()})
    assert_same_logits(loaded(tmp_path / "tuned"), model)


def test_an_adapter_that_lacks_rows_for_its_added_tokens_is_refused(tmp_path):
    adapter(tmp_path, 53, embeddings=False, modules_to_save=["embed_tokens"])
    with pytest.raises(InputError, match="without values for the added tokens, such as lm_head"):
        loaded(tmp_path / "tuned")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"init_lora_weights": start}, "cannot be rebuilt") for start in ("pissa_niter_4", "corda", "lora_ga")),
        ({"target_modules": ["q_proj"]}, "not used by the adapter, such as .*v_proj"),
    ],
)
def test_an_adapter_that_would_give_another_model_is_refused(changes, message, tmp_path):
    adapter(tmp_path)
    path = tmp_path / "tuned" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        loaded(tmp_path / "tuned")
