"""Probes and pairs get the ids that the tokenizer gives, and ids that are not its own are noticed."""

import json
import pickle

import numpy as np
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from crosscoders.data.folds import EXCLUDED
from tdyn import InputError
from tdyn.causal.tasks.minimal_pairs import read_pairs
from tdyn.config.schema import ProbeConfig
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.tokenization import by_sequence, tokenize_probe, tokenize_whole
from tests.conftest import pipeline

MARKS = ["<a>", "<b>", "</s>"]


def prose(seed):
    rng = np.random.default_rng(seed)
    words = ["".join(rng.choice(list("etaoinshrd"), rng.integers(2, 7))) for _ in range(400)]
    return [" ".join(words[rank % 400] for rank in rng.zipf(1.2, 40)) for _ in range(200)]


TEXTS = prose(0)


def bpe(template="$A", texts=TEXTS, **names):
    raw = ByteLevelBPETokenizer()
    raw.train_from_iterator(texts, vocab_size=600, special_tokens=MARKS, show_progress=False)
    raw.post_processor = processors.TemplateProcessing(template, special_tokens=list(zip(MARKS, range(3), strict=True)))
    return PreTrainedTokenizerFast(tokenizer_object=raw._tokenizer, eos_token="</s>", **names)


def lines(folder, records):
    (folder / "lines.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "lines.jsonl"


def read(path, tokenizer):
    return read_documents(ProbeConfig(path=path), tokenizer)


def pair(clean, answer, wrong_answer=" x"):
    return {"clean": clean, "answer": answer, "wrong_answer": wrong_answer}


@pytest.mark.parametrize(
    ("template", "names", "opening"),
    [
        ("<a> $A", {"bos_token": "<a>"}, "<a>"),
        ("<b> $A", {"bos_token": "<a>"}, "<b>"),
        ("<a> <b> $A </s>", {}, "<a><b>"),
        ("<b> <a> $A", {"bos_token": "<a>"}, "<b><a>"),
        ("</s> $A </s>", {"unk_token": "</s>"}, "</s>"),
    ],
)
def test_leading_tokens_come_once_in_every_form(template, names, opening, tmp_path):
    tokenizer = bpe(template, **names)
    leading = tokenizer(opening, add_special_tokens=False)["input_ids"]
    wanted = tokenize_probe([Document(text) for text in TEXTS], tokenizer, None, 16, 0)
    assert (by_sequence(wanted, "token_id")[:, : len(leading)] == torch.tensor(leading)).all()
    assert wanted["token_id"].isin(range(3)).equals(wanted["position"] < len(leading))
    assert (wanted["fold"][wanted["position"] < len(leading)] == EXCLUDED).all()
    for records in [{"text": opening + text} for text in TEXTS], [dict(tokenizer(text)) for text in TEXTS]:
        table = tokenize_probe(read(lines(tmp_path, records), tokenizer), tokenizer, None, 16, 0)
        assert table["token_id"].equals(wanted["token_id"])

    ids = tokenizer(opening + "he sat", add_special_tokens=False)["input_ids"]
    for start in "", opening, opening * 2:
        assert tokenize_whole([Document(start + "he sat")], tokenizer, 16)["token_id"].tolist() == ids
        assert read_pairs(lines(tmp_path, [pair(start + "he", " sat")]), tokenizer, None)[0].good == ids


def test_a_rendered_chat_keeps_its_own_opening_where_the_tokenizer_adds_none(tmp_path):
    tokenizer = bpe("$A </s>", bos_token="<a>")
    for text, opening in ("he", "<a>"), ("<a>he", ""), ("<b>he", ""):
        good = read_pairs(lines(tmp_path, [pair(text, " sat")]), tokenizer, None)[0].good
        assert tokenizer.decode(good) == f"{opening}{text} sat"
    assert read(lines(tmp_path, [{"input_ids": [0, 9, 8, 2]}]), tokenizer) == [Document((0, 9, 8))]


@pytest.mark.parametrize(
    ("clean", "answer"), [("walk", "ed"), ("café", "s"), ("она", "шла"), ("it is", "5"), ("he ", " sat")]
)
def test_a_doubtful_join_is_scored_only_as_written(clean, answer, tmp_path):
    tokenizer, path = bpe(), lines(tmp_path, [pair(clean, answer)])
    with pytest.raises(InputError, match=r"line 1: .*as_written: true"):
        read_pairs(path, tokenizer, None)
    pairs = read_pairs(path, tokenizer, None, as_written=True)
    assert pairs[0].good == [2, *tokenizer(clean + answer)["input_ids"]]
    assert read_pairs(lines(tmp_path, [pair(clean, answer) | {"as_written": True}]), tokenizer, None) == pairs


@pytest.mark.parametrize(
    ("clean", "answer"), [("he ", "sat"), ("猫が", "走る"), ("to 17", "45"), ("he sat", "."), ("if a:\n   ", " b")]
)
def test_a_sound_join_is_tokenized_as_one_text(clean, answer, tmp_path):
    tokenizer = bpe()
    pairs = read_pairs(lines(tmp_path, [pair(clean, answer, "?")]), tokenizer, None)
    assert pairs[0].good == [2, *tokenizer(clean + answer)["input_ids"]]


def test_a_task_takes_as_written(toy, tmp_path):
    path = lines(tmp_path, [pair(f"{digit} the cat", "s", " run") for digit in range(8)])
    (task,) = pipeline(toy, tmp_path / "out", f"tasks=[{{path: {path}, as_written: true}}]")._tasks
    assert len(task.all_pairs.sizes) == 8


def test_ids_of_another_tokenizer_are_told_and_sound_ones_are_not(tmp_path, caplog):
    tokenizer = bpe()
    own = tokenizer(TEXTS)["input_ids"]
    random = np.random.default_rng(0).integers(3, len(tokenizer), (200, 32)).tolist()
    chats = [[0, *row[:9], 2, 1, *row[9:]] for row in own]
    for rows in own, [row[3:11] for row in own], chats, [row * 2 for row in random]:
        read(lines(tmp_path, [{"input_ids": row} for row in rows]), tokenizer)
    assert not caplog.messages
    other = bpe(texts=prose(1))(prose(1))["input_ids"]
    records = [{"input_ids": row, "domain": name} for name, rows in (("own", own), ("other", other)) for row in rows]
    read(lines(tmp_path, records), tokenizer)
    (message,) = caplog.messages
    assert "'other'" in message
    assert "another tokenizer" in message


def test_unknown_tokens_are_told_or_refused(toy, tmp_path, caplog):
    tokenizer = AutoTokenizer.from_pretrained(toy)

    def probe(known, unknown):
        texts = [" ".join(f"{number:02}") + " cat" * known + " elk" * unknown for number in range(40)]
        return [Document(text, f"{unknown} elks") for text in texts]

    tokenize_probe(probe(13, 1), tokenizer, None, 16, 0)
    assert not caplog.messages
    tokenize_probe(probe(14, 0) + probe(2, 12), tokenizer, None, 16, 0)
    assert "of the domain '12 elks'" in caplog.messages[0]
    with pytest.raises(InputError, match=r"unknown token .* of the probe"):
        tokenize_probe(probe(4, 10), tokenizer, None, 16, 0)
    with pytest.raises(InputError, match=r"unknown token .* of the task"):
        read_pairs(lines(tmp_path, [pair("an elk", " run", " runs")]), tokenizer, None)
    read_pairs(lines(tmp_path, [pair("the cats", " run", " trots")]), tokenizer, None)
    assert "1 pairs differ in a word that the tokenizer lacks" in caplog.messages[-1]


@pytest.mark.parametrize("name", ["train.bin", "part-0.npy"])
@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_ids_with_no_header_are_read(name, dtype, tmp_path):
    tokenizer = bpe()
    rows = tokenizer(TEXTS)["input_ids"]
    np.concatenate([[*row, 2] for row in rows]).astype(dtype).tofile(tmp_path / name)
    assert read(tmp_path, tokenizer) == [Document(tuple(row)) for row in rows]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("wide.bin", lambda path: (np.arange(500, dtype=np.uint32) + 2**16).tofile(path)),
        ("other.npy", lambda path: np.arange(5000, dtype=np.uint16).tofile(path)),
        ("empty.bin", lambda path: path.touch()),
        ("ragged.npy", lambda path: np.save(path, np.array([[1], [1, 2]], object))),
        ("ragged.npz", lambda path: np.savez(path, np.array([[1], [1, 2]], object))),
        ("list.npz", lambda path: path.write_bytes(pickle.dumps([1, 2]))),
        ("array.pt", lambda path: torch.save(np.arange(9), path)),
    ],
)
def test_an_unreadable_array_gets_safe_advice(name, save, tmp_path):
    save(tmp_path / name)
    with pytest.raises(InputError, match=r"with `np\.save`") as caught:
        read(tmp_path / name, bpe())
    assert "pickle" not in str(caught.value)
    assert "weights_only" not in str(caught.value)
