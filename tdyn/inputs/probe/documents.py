"""Reading a probe's documents from files, folders and hub data sets."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from fsspec.utils import infer_compression
from jinja2 import TemplateError

from crosscoders import InputError
from crosscoders.data import FOLDS
from tdyn.config.limits import within_limit
from tdyn.config.schema import ProbeConfig
from tdyn.inputs.probe.token_arrays import ARRAY_SUFFIXES, read_token_rows, without_padding
from tdyn.inputs.tables import column_name, opened_text, read_rows
from tdyn.progress import note_left_out

Record = tuple[str, dict[str, Any]]
"""A place, for messages, and the fields there."""

_JSON, _TEXT, _CSV = (".jsonl", ".ndjson", ".json"), (".txt", ".md", ".text"), (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TEXT, *_CSV, ".parquet", *ARRAY_SUFFIXES)
_TEXT_COLUMNS = ("text", "content")
_LIST_COLUMNS = ("messages", "conversations", "conversation", "input_ids", "tokens")
_ROLES = {"human": "user", "gpt": "assistant"}
_LEAST_WHOLE_FILES = 32
_LEAST_LINES_TO_IGNORE_BLANKS = 100
_LEAST_CHARACTERS_KEPT, _CHARACTERS_KEPT_PER_TOKEN = 2**25, 64
_CHAT_DATE = date(2024, 1, 1)
"""Some templates write today's date, which would make a new probe every day."""


@dataclass(frozen=True)
class Document:
    content: str | tuple[int, ...]
    """Text, or token ids."""
    domain: str | None = None


def read_documents(probe: ProbeConfig, tokenizer: Any) -> list[Document]:
    """Blank and repeated documents are dropped: a repeat would be both fitted on and held out."""
    room = max(_LEAST_CHARACTERS_KEPT, _CHARACTERS_KEPT_PER_TOKEN * (probe.tokens or 0))
    origin = probe.path or probe.dataset
    found: Iterable[Document]
    if probe.path is None or (probe.path / "state.json").is_file() or (probe.path / "dataset_dict.json").is_file():
        found = (_document(*record, probe, tokenizer) for record in _dataset_records(probe))
        found = found if probe.path else _leading(found, room)
    else:
        found = _file_documents(probe.path, probe, tokenizer, room)
    documents = _sampled(found, room)
    if not documents:
        raise InputError(f"the probe {origin} holds no text")
    domains = sorted({document.domain for document in documents if document.domain}, key=str.lower)
    for first, second in pairwise(domains):
        if first.lower() == second.lower():
            raise InputError(f"{origin} has both the domains {first!r} and {second!r}: spell them alike")
    if probe.domain_column and not domains:
        raise InputError(f"probe.domain_column is {probe.domain_column!r}, but no document of {origin} has that")
    return documents


def _leading(documents: Iterable[Document], room: int) -> Iterator[Document]:
    """A stream may have no practical end."""
    for document in documents:
        yield document
        if (room := room - len(document.content) - 1) < 0:
            return


def _sampled(documents: Iterable[Document], room: int) -> list[Document]:
    """All of them or, if there is no room, those with the lowest hashes: a fair sample of a file in any order."""
    kept: dict[str | tuple[int, ...], tuple[int, Document]] = {}
    size, ceiling = 0, 2**32
    for document in documents:
        content = document.content
        encoded = content.strip().encode(errors="replace") if isinstance(content, str) else np.array(content).tobytes()
        if encoded and (rank := zlib.crc32(encoded)) < ceiling:
            size += 0 if content in kept else min(len(content), room // 256)
            kept[content] = rank, document
        if size > 2 * room:
            ceiling //= 2
            kept = {key: each for key, each in kept.items() if each[0] < ceiling}
            size = sum(min(len(key), room // 256) for key in kept)
    return [document for _, document in kept.values()]


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()


def _file_documents(path: Path, probe: ProbeConfig, tokenizer: Any, room: int) -> Iterator[Document]:
    if not path.exists():
        raise InputError(f"there is no probe {path}. For a data set on the hub, write `probe: {{dataset: OWNER/NAME}}`")
    inside = [each for each in sorted(path.rglob("*")) if each.is_file()] if path.is_dir() else []
    visible = [each for each in inside if not any(part.startswith(".") for part in each.relative_to(path).parts)]
    files = [each for each in visible if each.stem.lower() != "readme"] if path.is_dir() else [path]
    unknown = [each for each in files if _suffix(each) not in _SUFFIXES]
    if not (files := [each for each in files if _suffix(each) in _SUFFIXES]):
        raise InputError(f"the probe {path} must be a {', '.join(_SUFFIXES)} file, or a folder of them")
    note_left_out(
        [str(each.relative_to(path)) for each in unknown], f"the probe {path}", "are of no kind that tdyn reads"
    )
    sizes = (each.stat().st_size for each in files if _suffix(each) not in ARRAY_SUFFIXES)
    within_limit("bytes of probe text", sum(sizes), path)
    whole_files = sum(_suffix(each) in _TEXT for each in files) >= _LEAST_WHOLE_FILES
    for file in files:
        parts, suffix = file.relative_to(path).parts, _suffix(file)
        found: Iterable[Document]
        if suffix in _TEXT:
            found = map(Document, _passages(file, whole_files))
        elif suffix in ARRAY_SUFFIXES:
            found = map(Document, read_token_rows(file, tokenizer, room // 4))
        else:
            found = (_document(*record, probe, tokenizer) for record in _records(file, probe))
        named = len(parts) > 1 or (len(files) > 1 and suffix in _TEXT and not whole_files)
        domain = (parts[0] if len(parts) > 1 else file.name.split(".")[0]) if named else None
        yield from (replace(each, domain=domain) if domain and not each.domain else each for each in found)


def _passages(path: Path, whole: bool) -> Iterator[str]:
    """Between blank lines or, where there are none but a few strays, each line."""
    with opened_text(path, "the probe") as file:
        runs = (sum(1 for _ in run) for blank, run in groupby(file, str.isspace) if not blank)
        lines = [] if whole else list(islice(runs, FOLDS + 1))
    parted = len(lines) > FOLDS or (len(lines) > 1 and sum(lines) < _LEAST_LINES_TO_IGNORE_BLANKS)
    with opened_text(path, "the probe") as file:
        if whole:
            yield file.read().strip()
        else:
            yield from map(str.strip, ("".join(run) for _, run in groupby(file, str.isspace)) if parted else file)


def _records(path: Path, probe: ProbeConfig) -> Iterator[Record]:
    if _suffix(path) in _CSV:
        yield from read_rows(path, "the probe", _wanted_columns(probe))
    elif _suffix(path) in _JSON:
        yield from read_records(path, "the probe")
    else:
        try:
            rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", _fields(row)) for number, row in enumerate(rows, start=1))
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"cannot read the probe {path} as Parquet: {error}") from error


def read_records(path: Path, role: str) -> Iterator[Record]:
    """Of a JSON Lines file, or of a JSON list."""
    with opened_text(path, role) as file:
        lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
        for count, (number, line) in enumerate(lines):
            listed = count == 0 and line.lstrip().startswith("[") and _suffix(path) == ".json"
            try:
                parsed = json.loads(line + file.read() if listed else line)
            except json.JSONDecodeError as error:
                place = f"{path}, line {number + (error.lineno - 1) * listed}"
                raise InputError(
                    f"{place} is not {'valid JSON' if listed else 'one whole JSON object'}: {error.msg}"
                ) from error
            if listed:
                yield from ((f"{path}, item {item}", _fields(each)) for item, each in enumerate(parsed, start=1))
            else:
                yield f"{path}, line {number}", _fields(parsed)


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, str):
        return {"text": record}
    return {column_name(key): value for key, value in record.items()} if isinstance(record, Mapping) else {}


def _dataset_records(probe: ProbeConfig) -> Iterator[Record]:
    import datasets

    origin = f"the data set {probe.path or probe.dataset}"
    try:
        if probe.dataset:
            splits = datasets.load_dataset(probe.dataset, probe.subset, revision=probe.revision, streaming=True)
        else:
            splits = datasets.load_from_disk(str(probe.path))
        if not isinstance(splits, dict):
            splits = {probe.split or "train": splits}
        wanted = [probe.split] if probe.split else ["validation", "test", "train", *splits]
        if not (found := [split for split in wanted if split in splits]):
            raise ValueError(f"it has no split {probe.split!r}, only {', '.join(splits)}")
        yield from ((f"{origin}, row {number}", _fields(row)) for number, row in enumerate(splits[found[0]], start=1))
    except Exception as error:  # its readers and the hub's client share no narrower base
        raise InputError(f"cannot read {origin}: {error}") from error


def _wanted_columns(probe: ProbeConfig) -> tuple[str, ...]:
    return (column_name(probe.text_column),) if probe.text_column else _TEXT_COLUMNS + _LIST_COLUMNS


def _document(place: str, fields: dict[str, Any], probe: ProbeConfig, tokenizer: Any) -> Document:
    columns = [name for name in _wanted_columns(probe) if name in fields]
    if not probe.text_column:  # `tokens` is often a count
        columns = [name for name in columns if name in _TEXT_COLUMNS or not _is_scalar(fields[name])]
    if not columns:
        raise InputError(
            f'{place} must have a "{_wanted_columns(probe)[0]}", and has {", ".join(fields) or "no fields"}: '
            "name the right one with `probe.text_column`"
        )
    column = next((name for name in columns if fields[name] is not None), columns[0])
    value = fields[column]
    domain: Any = fields
    for key in (probe.domain_column or "domain").split("."):
        domain = _fields(domain).get(column_name(key)) if isinstance(domain, Mapping) else None
    label = None if domain is None else str(domain).strip() or None
    if isinstance(value, str) and value.strip() and column in _LIST_COLUMNS and not probe.text_column:
        raise InputError(f"{place}: {column} is a list written out as text. Save it as JSON Lines or Parquet")
    if value is None or isinstance(value, str):
        return Document((value or "").encode(errors="replace").decode(), label)
    if isinstance(value, list) and all(type(each) is int for each in value):
        return Document(without_padding(np.array(value, int), fields.get("attention_mask"), tokenizer), label)
    if isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
        return Document(_chat(value, tokenizer, place), label)
    raise InputError(f"{place}: {column} must be a string, a list of token ids or a list of messages")


def _is_scalar(value: Any) -> bool:
    return not re.match(r"\s*(\[|$)", value) if isinstance(value, str) else isinstance(value, int | float)


def _chat(turns: list[Mapping[str, Any]], tokenizer: Any, place: str) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{place} is a chat, but the tokenizer has no chat template: name one that has, with `tokenizer:`"
        )
    try:
        messages = [
            dict(turn) if "role" in turn else {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
            for turn in turns
        ]
        return tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=_CHAT_DATE.strftime)
    except (KeyError, TypeError, ValueError, TemplateError) as error:
        raise InputError(
            f"{place} does not go through the chat template, which takes a role and a content: {error!r}"
        ) from error
