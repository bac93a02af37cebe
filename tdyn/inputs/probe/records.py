"""Reading files and data sets as records, each with the place that a message about it should name."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from fsspec.utils import infer_compression

from crosscoders import InputError
from crosscoders.data import FOLDS
from tdyn.config.schema import ProbeConfig
from tdyn.inputs.tables import column_name, opened_text

Record = tuple[str, dict[str, Any]]
"""A record is a place, such as `probe.jsonl, line 3`, and the fields that are there."""

PURPOSE = r"(?i:(?<![a-z])(train|training|test|val|valid|validation|dev|eval)(?![a-z]))"
"""Such a word in the name of a split or a file says what it is for, and not what kind of text it has."""
_PARQUET_BATCH = 1024
"""Rows become Python objects this many at a time, which trades memory against the number of calls."""
_LEAST_LINES_TO_IGNORE_BLANKS = 100
"""In a file of this many lines, a few blank ones are more likely strays than the ends of documents."""


def format_suffix(path: Path) -> str:
    """Return the suffix under any compression, in lower case: `.jsonl` for `probe.JSONL.gz`."""
    return (path.with_suffix("") if infer_compression(path.name) else path).suffix.lower()


def as_fields(value: Any) -> dict[str, Any]:
    """Return a parsed row's fields by column name. A bare string is a `text`, and other values have no fields."""
    if isinstance(value, str):
        return {"text": value}
    return {column_name(key): field for key, field in value.items()} if isinstance(value, Mapping) else {}


def read_passages(path: Path, whole: bool) -> Iterator[str]:
    """Yield a text file whole, or cut at its blank lines, or line by line if it has none but a few strays."""
    by_paragraph = not whole and _has_paragraphs(path)
    with opened_text(path, "the probe") as file:
        if whole:
            yield file.read().strip()
        elif by_paragraph:
            yield from ("".join(lines).strip() for _, lines in groupby(file, str.isspace))
        else:
            yield from map(str.strip, file)


def _has_paragraphs(path: Path) -> bool:
    """Blank lines end documents if that gives enough documents for a fit, or if the file is short."""
    with opened_text(path, "the probe") as file:
        line_counts = (sum(1 for _ in lines) for blank, lines in groupby(file, str.isspace) if not blank)
        first_counts = list(islice(line_counts, FOLDS + 1))
    return len(first_counts) > FOLDS or (len(first_counts) > 1 and sum(first_counts) < _LEAST_LINES_TO_IGNORE_BLANKS)


def read_records(path: Path, role: str) -> Iterator[Record]:
    """Yield the lines of a JSON Lines file, or the items of a JSON list. Messages call the file `role`."""
    # The readers of pyarrow and datasets name no line in their errors, and turn text such as 2020-01-01 into dates.
    with opened_text(path, role) as file:
        lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
        for index, (number, line) in enumerate(lines):
            if index == 0 and line.lstrip().startswith("[") and format_suffix(path) == ".json":
                yield from _list_records(line + file.read(), path, number)
            else:
                yield _line_record(line, f"{path}, line {number}")


def _line_record(line: str, place: str) -> Record:
    try:
        return place, as_fields(json.loads(line))
    except json.JSONDecodeError as error:
        raise InputError(f"{place} is not one whole JSON object: {error.msg}") from error


def _list_records(text: str, path: Path, first_line: int) -> Iterator[Record]:
    try:
        items = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1} is not valid JSON: {error.msg}") from error
    return ((f"{path}, item {number}", as_fields(item)) for number, item in enumerate(items, start=1))


def read_parquet_records(path: Path) -> Iterator[Record]:
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", as_fields(row)) for number, row in enumerate(rows, start=1))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read the probe {path} as Parquet: {error}") from error


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def open_splits(probe: ProbeConfig) -> dict[str, Any]:
    """Return, by name, the split to read of a data set on the hub or in a folder.

    If none is asked for and none has a usual name, the splits are kinds of text, and all are returned.
    """
    import datasets

    with _reading_dataset(probe):
        if probe.dataset:
            splits = datasets.load_dataset(probe.dataset, probe.subset, revision=probe.revision, streaming=True)
        else:
            splits = datasets.load_from_disk(str(probe.path))
        if not isinstance(splits, dict):
            splits = {probe.split or "train": splits}
        if probe.split and probe.split not in splits:
            raise ValueError(f"it has no split {probe.split!r}, only {', '.join(splits)}")
    preferred = [name for name in (probe.split or "validation", "test", "train") if name in splits]
    if not preferred and any(re.search(PURPOSE, name) for name in splits):
        preferred = list(splits)
    return {name: splits[name] for name in preferred[:1] or splits}


def read_split_records(rows: Iterable[Any], probe: ProbeConfig) -> Iterator[Record]:
    with _reading_dataset(probe) as origin:
        yield from ((f"{origin}, row {number}", as_fields(row)) for number, row in enumerate(rows, start=1))


@contextmanager
def _reading_dataset(probe: ProbeConfig) -> Iterator[str]:
    origin = f"the data set {probe.path or probe.dataset}"
    try:
        yield origin
    except Exception as error:  # its readers and the hub's client share no narrower base
        raise InputError(f"cannot read {origin}: {error}") from error
