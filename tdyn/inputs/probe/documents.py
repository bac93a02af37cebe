"""A probe's documents, from a file, a folder or a data set. docs/probes.md lists the forms.

`records` reads the files, `conversion` makes a document of each record, and `sampling` keeps as many as are needed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from crosscoders import InputError
from tdyn.config.limits import within_limit
from tdyn.config.schema import ProbeConfig
from tdyn.inputs.probe.conversion import Document, content_columns, to_document
from tdyn.inputs.probe.records import (
    Record,
    format_suffix,
    is_saved_dataset,
    read_dataset_records,
    read_parquet_records,
    read_passages,
    read_records,
)
from tdyn.inputs.probe.sampling import sample_by_hash, take_leading
from tdyn.inputs.probe.token_arrays import ARRAY_SUFFIXES, read_token_rows
from tdyn.inputs.tables import read_rows
from tdyn.progress import note_left_out

_JSON = (".jsonl", ".ndjson", ".json")
_TEXT = (".txt", ".md", ".text")
_CSV = (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TEXT, *_CSV, ".parquet", *ARRAY_SUFFIXES)
_LEAST_WHOLE_FILES = 32
"""This many text files are enough to be one document each. Fewer are taken for domains, and are cut up."""
_LEAST_CHARACTERS_KEPT = 2**25
"""This much text takes little memory, so a smaller probe is read whole."""
_CHARACTERS_KEPT_PER_TOKEN = 64
"""Far more text is kept than `probe.tokens` needs, so that the sequences can be drawn from many documents."""
_CHARACTERS_PER_ID = 4
"""A token id takes the room of the characters that it roughly stands for."""


def read_documents(probe: ProbeConfig, tokenizer: Any) -> list[Document]:
    """Return the probe's documents, or a fair sample if there are far more than `probe.tokens` needs.

    Blank and repeated documents are dropped: a repeat would be both fitted on and held out. Of a data set on the hub
    only the start is read.
    """
    room = max(_LEAST_CHARACTERS_KEPT, _CHARACTERS_KEPT_PER_TOKEN * (probe.tokens or 0))
    candidates: Iterable[Document]
    if probe.path is None or is_saved_dataset(probe.path):
        candidates = (to_document(record, probe, tokenizer) for record in read_dataset_records(probe))
        if probe.path is None:
            candidates = take_leading(candidates, room)
    else:
        candidates = _local_documents(probe.path, probe, tokenizer, room)
    documents = sample_by_hash(candidates, room)
    _check(documents, probe)
    return documents


def _check(documents: list[Document], probe: ProbeConfig) -> None:
    origin = probe.path or probe.dataset
    if not documents:
        raise InputError(f"the probe {origin} holds no text")
    domains = sorted({document.domain for document in documents if document.domain})
    domains.sort(key=str.lower)
    for first, second in pairwise(domains):
        if first.lower() == second.lower():
            raise InputError(f"{origin} has both the domains {first!r} and {second!r}: spell them alike")
    if probe.domain_column and not domains:
        raise InputError(f"probe.domain_column is {probe.domain_column!r}, but no document of {origin} has that")


def _local_documents(path: Path, probe: ProbeConfig, tokenizer: Any, room: int) -> Iterator[Document]:
    """A document with no domain takes the name of its subfolder or, among a few text files, that of its file."""
    files = _probe_files(path)
    whole_files = sum(format_suffix(file) in _TEXT for file in files) >= _LEAST_WHOLE_FILES
    for file in files:
        suffix = format_suffix(file)
        documents: Iterable[Document]
        if suffix in _TEXT:
            documents = map(Document, read_passages(file, whole_files))
        elif suffix in ARRAY_SUFFIXES:
            documents = map(Document, read_token_rows(file, tokenizer, room // _CHARACTERS_PER_ID))
        else:
            documents = (to_document(record, probe, tokenizer) for record in _table_records(file, probe))
        domain = None
        if len(parts := file.relative_to(path).parts) > 1:
            domain = parts[0]
        elif len(files) > 1 and suffix in _TEXT and not whole_files:
            domain = file.name.split(".")[0]
        for document in documents:
            yield replace(document, domain=domain) if domain and not document.domain else document


def _probe_files(path: Path) -> list[Path]:
    """Return the file itself, or all that can be read under a folder, apart from hidden files and READMEs."""
    if not path.exists():
        raise InputError(f"there is no probe {path}. For a data set on the hub, write `probe: {{dataset: OWNER/NAME}}`")
    candidates = [path]
    if path.is_dir():
        inside = [file for file in sorted(path.rglob("*")) if file.is_file() and file.stem.lower() != "readme"]
        candidates = [file for file in inside if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    files = [file for file in candidates if format_suffix(file) in _SUFFIXES]
    if not files:
        raise InputError(f"the probe {path} must be a {', '.join(_SUFFIXES)} file, or a folder of them")
    unknown = [str(file.relative_to(path)) for file in candidates if format_suffix(file) not in _SUFFIXES]
    note_left_out(unknown, f"the probe {path}", "are of no kind that tdyn reads")
    text_bytes = sum(file.stat().st_size for file in files if format_suffix(file) not in ARRAY_SUFFIXES)
    within_limit("bytes of probe text", text_bytes, path)
    return files


def _table_records(path: Path, probe: ProbeConfig) -> Iterator[Record]:
    if format_suffix(path) in _CSV:
        return read_rows(path, "the probe", content_columns(probe))
    if format_suffix(path) in _JSON:
        return read_records(path, "the probe")
    return read_parquet_records(path)
