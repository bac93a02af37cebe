"""No document takes over the probe, and no domain is lost or made up."""

import json

import datasets
import pytest
from transformers import AutoTokenizer

from tdyn.config.schema import ProbeConfig
from tdyn.inputs.probe import windows
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.encoding import PADDING
from tdyn.inputs.probe.tokenization import tokenize_probe

BOOK = Document("the cat runs . " * 200_000)


@pytest.fixture
def tokenizer(toy):
    return AutoTokenizer.from_pretrained(toy)


def short(count, sums, domain=None):
    return [Document(" ".join(f"{number:03}") + " ; 1 + 1 = 2" * sums, domain) for number in range(count)]


@pytest.mark.parametrize(
    ("others", "tokens", "most", "smaller"),
    [
        (short(100, 10), 4096, 0.05, False),
        (short(100, 0), 4096, 0.125, True),
        (short(100, 10), None, 0.125, True),
        (short(9, 10), None, 0.2, True),
    ],
)
def test_a_long_document_does_not_take_over(others, tokens, most, smaller, tokenizer, caplog):
    table = tokenize_probe([*others, BOOK], tokenizer, tokens, 8, 0)
    shares = table[table["token_id"] != PADDING]["document"].value_counts(normalize=True)
    assert most / 2 < shares[len(others)] <= most
    assert (len(table) != tokens) == smaller == ("none takes it over" in caplog.text)


def test_little_of_a_huge_document_is_tokenized(tokenizer, monkeypatch):
    lengths, encode = [], windows.encode

    def counting(contents, *rest):
        lengths.extend(map(len, contents))
        return encode(contents, *rest)

    monkeypatch.setattr(windows, "encode", counting)
    tokenize_probe([*short(100, 10), Document(BOOK.content * 17)], tokenizer, None, 128, 0)
    assert sum(lengths) < 500_000


def test_a_domain_that_is_not_drawn_is_named(tokenizer, caplog):
    tokenize_probe([*short(999, 1, "sums"), Document("the cat", "grammar")], tokenizer, 128, 8, 0)
    assert caplog.messages[0].endswith(": grammar")


@pytest.mark.parametrize(
    ("names", "domains"),
    [
        ("c4.jsonl en.wiki.jsonl gsm8k.csv", "c4 en.wiki gsm8k"),
        ("code.jsonl french.txt", "code french"),
        ("code.jsonl french/a.jsonl", "code french"),
        ("data/code.jsonl data/french.jsonl", "code french"),
        ("code/a.jsonl code/b.jsonl french/a.jsonl", "code code french"),
        ("de-00000-of-00002.jsonl de-00001-of-00002.jsonl fr_train.jsonl", "de de fr"),
        ("train-00000-of-00002.jsonl train-00001-of-00002.jsonl", "- -"),
        ("test.jsonl train.jsonl", "- -"),
        ("wiki_1.jsonl wiki_2.jsonl", "- -"),
        ("000_00000.jsonl 000_00001.jsonl", "- -"),
        ("part-00000-9f3a.jsonl part-00001-77bc.jsonl", "- -"),
        ("shard1.txt shard2.txt", "- -"),
        ("french.jsonl", "-"),
    ],
)
def test_files_name_domains_and_shards_do_not(names, domains, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"text\n{name}" if name.endswith(".csv") else json.dumps(name))
    assert [each.domain or "-" for each in read_documents(ProbeConfig(path=tmp_path), None)] == domains.split()


def test_splits_that_are_kinds_of_text_are_all_read(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("code", "french")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read_documents(ProbeConfig(path=tmp_path), None) == [Document(name, name) for name in splits]


@pytest.mark.parametrize(
    ("count", "shards", "domain", "found", "told"),
    [
        (2000, 1, lambda place: int(4 * place), 4, False),
        (8000, 8, lambda place: int(4 * place), 4, True),
        (8000, 1, lambda place: int(2 * place), 1, True),
        (8000, 1, lambda place: round(8000 * place) % 4, 4, False),
        (8000, 1, lambda place: None, 0, True),
        (100, 1, lambda place: None, 0, False),
    ],
)
def test_a_sorted_stream_keeps_its_domains_or_is_told(count, shards, domain, found, told, monkeypatch, caplog):
    rows = [{"text": f"document {number:05}", "domain": domain(number / count)} for number in range(count)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(shards)
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, **options: {"train": stream})
    monkeypatch.setattr("tdyn.inputs.probe.documents._LEAST_CHARACTERS_KEPT", 5000)
    documents = read_documents(ProbeConfig(dataset="lab/text"), None)
    assert len({document.domain for document in documents} - {None}) == found
    assert ("if it is sorted" in caplog.text) == told
