"""Probes in every form, and what is kept out of them."""

import gzip
import json

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import AutoTokenizer

from crosscoders.data.folds import EXCLUDED
from tdyn import InputError
from tdyn.config.schema import ProbeConfig
from tdyn.findings import findings
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.encoding import PADDING
from tdyn.inputs.probe.tokenization import by_sequence, choose_context, tokenize_probe
from tests.conftest import pipeline

TEXTS = ['one, "two"; three\u2028four', "NA", "née\n\n12,5"]
FRAME = pd.DataFrame({"Text": [*TEXTS, "NA", " "], "Domain": ["x", "y", "x", "y", "x"]})
DOCUMENTS = [Document(text, domain) for text, domain in zip(TEXTS, "xyx", strict=True)]
JSON_LINES = FRAME.to_json(orient="records", lines=True, force_ascii=False)


@pytest.fixture
def tokenizer(toy):
    return AutoTokenizer.from_pretrained(toy, eos_token="<|endoftext|>")


@pytest.fixture
def with_bos(toy):
    tokenizer = AutoTokenizer.from_pretrained(toy, bos_token="<|endoftext|>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<B> $A", special_tokens=[("<B>", 0)])
    return tokenizer


def read(path, tokenizer=None, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_documents(ProbeConfig(path=path, **options), tokenizer)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", "\ufeff" + JSON_LINES.replace("}\n", "}\r\n\r\n")),
        ("p.JSONL.gz", gzip.compress(JSON_LINES.encode())),
        ("p.json", FRAME.to_json(orient="records", indent=2)),
        ("p.csv", FRAME.to_csv()),
        ("p[1].csv", FRAME.to_csv()),
        ("p.csv", "\ufeffMy probe, second try\r\n\r\n" + FRAME.to_csv(sep=";", index=False, lineterminator="\r\n")),
        ("p.csv", FRAME.to_csv().replace("\n", "\r\n")),
        ("p.csv", FRAME.rename(columns={"Text": "content"}).assign(tokens=12).to_csv()),
        ("p.tsv", FRAME.to_csv(sep="\t", index=False)),
        ("p.parquet", FRAME.to_parquet()),
        ("p[1].parquet", FRAME.to_parquet()),
    ],
)
def test_every_kind_of_table_gives_the_same_documents(name, content, tmp_path):
    assert read(tmp_path / name, content=content) == DOCUMENTS


def test_a_saved_data_set_gives_them_too(tmp_path):
    datasets.DatasetDict({"test": datasets.Dataset.from_pandas(FRAME)}).save_to_disk(tmp_path)
    assert read(tmp_path) == DOCUMENTS


def test_columns_can_be_named(tmp_path):
    documents = read(
        tmp_path / "p.jsonl",
        content='{"body": "a", "meta": {"Set": "x"}}',
        text_column="Body",
        domain_column="meta.set",
    )
    assert documents == [Document("a", "x")]


def test_plain_text_is_split_at_blank_lines_or_else_by_line(tmp_path):
    assert read(tmp_path / "p.txt", content="a\r\nb\r\n \r\nc\r\n") == [Document("a\nb"), Document("c")]
    assert read(tmp_path / "p.txt", content="\na\nb\n\n") == [Document("a"), Document("b")]
    assert len(read(tmp_path / "p.txt", content="\n".join(f"{n}" + "\n" * (n == 7) for n in range(200)))) == 200
    assert read(tmp_path / "p.csv", content="text\na, b; c\n") == [Document("a, b; c")]


def test_a_folders_parts_are_its_domains(tmp_path, caplog):
    for name in "french.txt", "README.md", ".hidden.txt", "picture.png":
        (tmp_path / name).write_text(f"{name}\n\nb")
    (tmp_path / "german.txt").write_text("c")
    assert read(tmp_path) == [Document("french.txt", "french"), Document("b", "french"), Document("c", "german")]
    assert caplog.messages[-1].endswith(": picture.png")
    (tmp_path / "books").mkdir()
    for number in range(40):
        (tmp_path / "books" / f"{number:02}.txt").write_text(f"{number}\n\nend")
    assert read(tmp_path)[:2] == [Document("0\n\nend", "books"), Document("1\n\nend", "books")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '{"text": "a"}\n{"body": "b"}', 'line 2 must have a "text", and has body'),
        ("p.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not one whole JSON object"),
        ("p.jsonl", '{"text": "a", "domain": "x"}\n{"text": "b", "domain": "X"}', "spell them alike"),
        ("p.csv", "text,domain\na,français\nb,franc\u0327ais", r"'franc\\u0327ais' and 'fran\\xe7ais'"),
        ("p.csv", "text,domain\na,code\nb,\uff43\uff4f\uff44\uff45", "spell them alike"),
        ("p.csv", "text,domain\na,code\nb,code\u200b", "spell them alike"),
        ("p.json", '\n[\n"a",\nb\n]', "line 4 is not valid JSON"),
        ("p.jsonl", '{"text": 3}', "must be a string"),
        ("p.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "no chat template"),
        ("p.csv", "body\na", "needs a header with a column `text`"),
        ("p.csv", "text,domain\na, b,x", "line 2 has more cells"),
        ("p.csv", 'text,domain\n"a\nb\nc",x\nd,e,f', "line 5 has more cells"),
        ("p.csv", 'text,domain\n"a,x\nb,x', "line 2: unexpected end of data"),
        ("p.tsv", 'text\tdomain\n"No," he said\tx', "line 2: .* must be wholly in quotes"),
        ("p.csv", 'input_ids\n"[1, 2]"', "a list written out as text"),
        ("p.txt", "é".encode("utf-16"), "as UTF-8"),
        ("p.txt", "\n", "holds no text"),
        ("p.parquet", "text", "as Parquet"),
        ("p.npy", "1 2 3", "as an array of token ids"),
        ("p.docx", "a", "must be a .jsonl"),
    ],
)
def test_a_bad_probe_names_its_cause(name, content, message, tokenizer, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, tokenizer, content)


def test_a_large_sorted_file_is_sampled_throughout(tmp_path, monkeypatch):
    monkeypatch.setattr("tdyn.inputs.probe.documents._LEAST_CHARACTERS_KEPT", 10_000)
    lines = (json.dumps({"text": f"document {number}", "domain": number // 5000}) for number in range(20_000))
    documents = read(tmp_path / "p.jsonl", content="\n".join(lines))
    counts = pd.Series([document.domain for document in documents]).value_counts()
    assert len(counts) == 4
    assert 150 < counts.min() <= counts.max() < 400


def test_token_arrays_give_the_probe_of_their_text(tokenizer, tmp_path):
    texts = [" ".join([f"{n % 10} + {n // 10} = 1 ;"] * (1 + n % 3)) for n in range(30)]
    rows = tokenizer(texts)["input_ids"]
    left = np.array([[5] * (18 - len(row)) + row for row in rows])
    mask = np.array([[0] * (18 - len(row)) + [1] * len(row) for row in rows])
    np.save(tmp_path / "rows.npy", [row + [-100] * (18 - len(row)) for row in rows])
    np.save(tmp_path / "stream.npy", np.concatenate([[*row, tokenizer.eos_token_id] for row in rows]).astype(np.uint16))
    np.savez(tmp_path / "left.npz", input_ids=left, attention_mask=mask)
    batch = {"input_ids": torch.tensor(left), "attention_mask": torch.tensor(mask)}
    torch.save(batch, tmp_path / "left.pt")
    save_file(batch, tmp_path / "left.safetensors")
    pd.DataFrame({"input_ids": rows}).to_parquet(tmp_path / "column.parquet")
    wanted = tokenize_probe([Document(text) for text in texts], tokenizer, None, 8, 0)
    for path in tmp_path.iterdir():
        table = tokenize_probe(read(path, tokenizer), tokenizer, None, 8, 0)
        assert table.drop(columns="token").equals(wanted.drop(columns="token"))
        assert list(table["token"].str.strip()) == list(wanted["token"].str.strip())
    with pytest.raises(InputError, match="token id 9999"):
        tokenize_probe([Document((1, 9999))], tokenizer, None, 8, 0)


def test_chats_go_through_the_template_with_one_bos(with_bos, tmp_path):
    turn_end = "{{ '=' if m.role == 'user' else bos_token }}"
    with_bos.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }} " + turn_end + " {% endfor %}"
    chats = [
        {"messages": [{"role": "user", "content": f"{n} + 1"}, {"role": "assistant", "content": "2"}]} for n in range(9)
    ]
    chats.append({"conversations": [{"from": "human", "value": "9 + 1"}, {"from": "gpt", "value": "2"}]})
    table = tokenize_probe(
        read(tmp_path / "p.jsonl", with_bos, "\n".join(map(json.dumps, chats))), with_bos, None, 8, 0
    )
    assert len(table) == 80
    for _, sequence in table.groupby("sequence"):
        assert "".join(sequence["token"][sequence["fold"] != EXCLUDED])[1:] == " + 1 = 2"
        assert (sequence["token_id"] == 0).tolist() == [True, *[False] * 5, True, False]


def test_position_zero_padding_and_special_tokens_are_left_out(with_bos):
    documents = [Document(f"the cat <|endoftext|> {digit} ;") for digit in range(10)]
    table = tokenize_probe(documents, with_bos, None, 8, seed=0)
    for _, sequence in table.groupby("sequence"):
        assert list(sequence["fold"] != EXCLUDED) == [False, True, True, False, True, True, False, False]
        assert sequence["token_id"].iloc[[0, -1]].tolist() == [0, PADDING]
        assert "".join(sequence["token"]) == documents[sequence["document"].iloc[0]].content


def test_a_long_document_stays_in_one_fold(tokenizer):
    documents = [Document(f"{n % 10} + {n // 10} = 1 ; " * 7000) for n in range(40)]
    table = tokenize_probe(documents, tokenizer, 1024, 8, seed=0)
    assert len(table) == 1024
    assert (table["token_id"] != PADDING).all()
    assert (table[table["fold"] != EXCLUDED].groupby("document")["fold"].nunique() == 1).all()


def test_books_make_up_for_many_short_documents(tokenizer):
    short = [Document(" ".join(f"{n:03}")) for n in range(300)]
    books = [Document(f"{n} + 1 = 2 ; " * 4000) for n in range(10)]
    assert len(tokenize_probe(short + books, tokenizer, 16384, 8, seed=0)) == 16384


def test_an_opening_that_many_documents_share_is_left_out(tokenizer):
    documents = [Document("1 + 1 = 2 ; 2 + 2 = " * (n < 50) + " ".join(f"{n:02}"[::-1]) + " ;") for n in range(100)]
    table = tokenize_probe(documents, tokenizer, None, 16, seed=0).query("fold != @EXCLUDED")
    assert table.groupby("document")["position"].min().tolist() == [10] * 50 + [1] * 50


def test_short_documents_get_a_short_context_and_as_many_tokens(tokenizer, monkeypatch):
    monkeypatch.setattr("tdyn.inputs.probe.tokenization._USUAL_TOKENS", 1200)
    documents = [Document(" ".join(f"{n:04}") + " = 1") for n in range(2000)]
    assert choose_context(documents, tokenizer, 2048) == 6
    assert (tokenize_probe(documents, tokenizer, None, 16, 0)["token_id"] != PADDING).sum() == 1200


def test_more_padding_changes_no_result(series, tmp_path):
    rows = pd.read_json(series / "probe.jsonl", lines=True)
    rows.assign(text=rows["text"].str.split().str[:8].str.join(" ")).to_json(
        series / "short.jsonl", orient="records", lines=True
    )
    tight, padded = (
        pipeline(series, tmp_path / str(n), f"probe={{path: short.jsonl, context: {n}}}").fit() for n in (8, 16)
    )
    assert tight.tokens["token_id"].equals(padded.tokens["token_id"])
    np.testing.assert_allclose(padded.held_out["variance"], tight.held_out["variance"], rtol=2e-3)
    assert padded.fvu == pytest.approx(tight.fvu, rel=0.1)


def test_a_sink_in_mid_text_is_kept_and_does_not_flatter_fvu(series, finished, tmp_path):
    source = pipeline(series, tmp_path).source
    sink = source.tokenizer.convert_tokens_to_ids("likes")
    # One channel of the last MLP fires massively on that token alone, at the last checkpoint.
    path, mlp = series / "checkpoint-150" / "model.safetensors", "gpt_neox.layers.1.mlp."
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["gpt_neox.embed_in.weight"][sink, 0] = 100
    weights[mlp + "dense_h_to_4h.weight"][0] = 100 * torch.eye(32)[0]
    weights[mlp + "dense_h_to_4h.bias"][0], weights[mlp + "dense_4h_to_h.weight"][:, 0] = -480, 10
    save_file(weights, path, metadata={"format": "pt"})
    run = pipeline(series, tmp_path / "out").fit()
    assert run.about["limited"]["tokens"][-1] == (by_sequence(source.table, "token_id")[:, 1:] == sink).sum() > 100
    assert run.about["sinks"] == 0
    assert run.tokens["token_id"].equals(finished.tokens["token_id"])
    assert any("Step 150 has the most" in sentence for sentence in findings(run))
    last = [(fit.held_out["error"] / fit.held_out["variance"])[-1, -1] for fit in (run, finished)]
    assert last[0] > 0.5 * last[1]
