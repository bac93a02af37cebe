"""The ids are those of the tokenizer that was saved, wherever its files lie."""

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tdyn import InputError
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.loading import load_tokenizer
from tdyn.model.loading.tokenizer_check import compare_tokenizers
from tests.tdyn.model.test_loading import adapter, tiny

TEXT = "In 1999 the cats paid 2024 <tool> coins"


def byte_level(**options):
    trained = ByteLevelBPETokenizer(**options)
    trained.train_from_iterator([TEXT] * 4, vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    return Tokenizer.from_str(trained.to_str())


def word_level():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["?", *TEXT.split()])}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return words


def save(raw, folder, added=()):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=raw)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return tokenizer


def found(folder, later=()):
    return load_tokenizer(Checkpoint(0, str(folder)), None, [Checkpoint(1, str(each)) for each in later])


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2", "qwen2", "llama"])
@pytest.mark.parametrize("declared", [None, "TokenizersBackend", "LlamaTokenizerFast", "GPT2Tokenizer"])
@pytest.mark.parametrize("make", [byte_level, lambda: byte_level(add_prefix_space=True), word_level])
def test_the_ids_are_those_of_tokenizer_json_beside_the_config_or_above_it(kind, declared, make, tmp_path):
    raw, model, ends = make(), tiny(kind), set()
    for run, place in ("beside", "beside/checkpoint-0"), ("above", "above"):
        model.config.save_pretrained(folder := tmp_path / run / "checkpoint-0")
        (folder / "model.safetensors").touch()
        raw.save(str(tmp_path / place / "tokenizer.json"))
        if declared:
            (tmp_path / place / "tokenizer_config.json").write_text(f'{{"tokenizer_class": "{declared}"}}')
        tokenizer = found(folder)
        assert tokenizer(TEXT)["input_ids"] == raw.encode(TEXT).ids
        ends.add(tokenizer.eos_token_id)
    assert declared or len(ends) == 1


def test_a_bare_vocabulary_above_the_checkpoints_takes_the_models_class(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path / "checkpoint-0")
    (raw := byte_level()).model.save(str(tmp_path))
    assert found(tmp_path / "checkpoint-0")(TEXT)["input_ids"] == raw.encode(TEXT).ids


def test_an_adapters_own_tokenizer_comes_before_its_bases(tmp_path):
    adapter(tmp_path)
    plain = save(byte_level(), tmp_path / "base")
    assert len(found(tmp_path / "tuned")) == len(plain)
    save(byte_level(), tmp_path / "tuned", added=["<tool>"])
    assert len(found(tmp_path / "tuned")) == len(plain) + 1


def test_a_later_checkpoint_supplies_the_tokenizer_if_nothing_else_does(tmp_path):
    for name in "ab":
        tiny().save_pretrained(tmp_path / name)
    saved = save(byte_level(), tmp_path / "b")
    assert found(tmp_path / "a", [tmp_path / "b"])(TEXT) == saved(TEXT)
    with pytest.raises(InputError, match="no tokenizer"):
        found(tmp_path / "a")


@pytest.mark.parametrize(("added", "said"), [("<pad>", False), ("<tool>", True)])
def test_added_tokens_are_mentioned_only_if_the_probe_holds_them(added, said, tmp_path, caplog):
    tiny().save_pretrained(tmp_path / "later")
    save(byte_level(), tmp_path / "later", added=[added])
    in_use = save(byte_level(), tmp_path)
    compare_tokenizers(Checkpoint(1, str(tmp_path / "later")), torch.tensor(in_use([TEXT])["input_ids"]), in_use)
    assert ("gives other ids" in caplog.text) == said
