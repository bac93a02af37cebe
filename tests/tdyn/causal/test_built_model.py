"""A transformer with weights set by hand, in which it is known what is written and what is read.

Its MLP writes a direction for each class of word. After a `read` word comes "next", and the model knows it.
Nothing reads what it writes for `unread` words. After `yea` comes "yes" and after `nay` "no": the first checkpoint
writes the two alike, and only the second tells them apart.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, PreTrainedTokenizerFast

from tdyn import Config, Pipeline

CLASSES = ["read", "unread", "yea", "nay", *(f"other{index}" for index in range(8))]
FOLLOWS = {"read": "next", "yea": "yes", "nay": "no"}
WORDS = [*CLASSES, *FOLLOWS.values()]
WIDTH = 64


def axis(index):
    """Make a direction with a mean of zero, which layer normalisation leaves alone."""
    return (torch.eye(WIDTH)[2 * index] - torch.eye(WIDTH)[2 * index + 1]) / 2**0.5


def build(tells_apart):
    shape = {"hidden_size": WIDTH, "intermediate_size": len(WORDS), "num_hidden_layers": 1, "num_attention_heads": 1}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=len(WORDS), hidden_act="relu", **shape)).requires_grad_(False)
    for weights in model.parameters():
        weights.zero_()
    inner, block = model.gpt_neox, model.gpt_neox.layers[0]
    # A large constant in every embedding makes the normalisations all but linear.
    constant = 100 * axis(31)
    for norm in block.post_attention_layernorm, inner.final_layer_norm:
        norm.weight += constant.std(correction=0)
    given = {word: axis(index) for index, word in enumerate(WORDS)}
    # Some words write nothing. If all did, any one of them could be the code's origin and have no feature.
    written = {word: axis(16 + index) * (word in CLASSES) for index, word in enumerate(WORDS)}
    if not tells_apart:
        written["nay"] = written["yea"]
    for index, word in enumerate(WORDS):
        inner.embed_in.weight[index] = constant + given[word]
        block.mlp.dense_h_to_4h.weight[index] = given[word]
        block.mlp.dense_4h_to_h.weight[:, index] = written[word]
    answering, head = given["yea"] + given["nay"], model.get_output_embeddings().weight
    head -= constant / 2000
    head[: len(CLASSES)] = 0
    head[WORDS.index("next")] += 10 * written["read"]
    # Without the write for `yea` the model leans to "no" just as far as it leans to "yes" with it.
    head[WORDS.index("yes")] += 10 * answering + 2 * written["yea"]
    head[WORDS.index("no")] += 11 * answering
    return model


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("built"), np.random.default_rng(0)
    for step in 0, 1:
        build(tells_apart=step).save_pretrained(folder / f"checkpoint-{step}")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    texts = [" ".join(f"{word} {FOLLOWS.get(word, '')}" for word in rng.choice(CLASSES, 32)) for _ in range(512)]
    (folder / "probe.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    config = Config(
        series=folder,
        probe={"path": folder / "probe.jsonl", "context": 32, "tokens": 16384},
        components={"heads": False},
        dictionary={"features": 24, "active": 1, "steps": 400},
        intervene={"edges": 24},
        device="cpu",
    )
    return Pipeline(config, folder / "out", progress=False)


def feature_of(run, word):
    fires = (run.tokens["token"].str.strip() == word).to_numpy()
    codes = run.codes.toarray()
    feature = int((codes[fires].mean(0) - codes[~fires].mean(0)).argmax())
    assert np.corrcoef(codes[:, feature], fires)[0, 1] > 0.9
    return feature


def verdicts(run, word):
    return run.effects[run.effects["feature"] == feature_of(run, word)].set_index("step")["verdict"].to_dict()


def test_a_feature_that_is_never_read_is_idle_and_one_that_is_read_is_used(analysis):
    run = analysis.intervene()
    assert verdicts(run, "unread") == {0: "idle", 1: "idle"}
    assert verdicts(run, "read") == {0: "used", 1: "used"}


def test_a_feature_that_the_task_never_brings_out_is_not_idle(analysis, tmp_path):
    rng, words = np.random.default_rng(1), [word for word in CLASSES if word != "read"]
    texts = [" ".join(f"{word} {FOLLOWS.get(word, '')}" for word in rng.choice(words, 32)) for _ in range(64)]
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    config = Config(**analysis.config.model_dump() | {"tasks": [{"metric": "loss", "path": tmp_path / "text.jsonl"}]})
    run = Pipeline(config, shutil.copytree(analysis.fit().folder, tmp_path / "out"), progress=False).intervene()
    assert verdicts(run, "unread") == {0: "idle", 1: "idle"}
    assert verdicts(run, "read") == {0: "undecided", 1: "undecided"}
    rows = run.effects[run.effects["feature"] == feature_of(run, "read")]
    assert (rows["rare"] & (rows["high"] >= rows["floor"])).all()


def test_what_only_a_later_checkpoint_knows_is_not_used_by_an_earlier_one(analysis):
    run = analysis.intervene()
    feature = feature_of(run, "yea")
    assert verdicts(run, "yea")[0] != "used"
    assert verdicts(run, "yea")[1] == "used"
    assert run.timeline.set_index("feature").loc[feature, ["present", "used"]].tolist() == [0, 1]

    with analysis.experiment("loss", step=0) as experiment:
        runner = experiment._runner
        shared = (runner.examples.ids == WORDS.index("yea")) * run.codes[:, [feature]].max() * runner.examples.editable
        runner.code[feature] = shared - shared.mean()
        assert experiment.ablate(features=[feature]).low > 10 * 0.002, "the shared code would have called it used"


def test_words_once_written_alike_split_unless_their_effect_is_new(analysis, tmp_path):
    fresh = Pipeline(analysis.config, tmp_path, progress=False)
    run = fresh.lineage()
    yea, nay = feature_of(run, "yea"), feature_of(run, "nay")
    events = run.events.query("step == 1")
    assert set(events[["feature", "kind", "related"]].itertuples(False)) == {
        (yea, "split", (nay,)),
        (nay, "split", (yea,)),
    }
    assert (
        fresh.intervene().events.query("step == 1")["evidence"].str.endswith("is not conserved").tolist() == [True] * 2
    )
