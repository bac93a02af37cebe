"""A probe's documents, from a file, a folder or a data set. docs/probes.md lists the forms.

`records` reads the files, `conversion` makes a document of each record, and `sampling` keeps as many as are needed.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from crosscoders import InputError
from tdyn.config.limits import within_limit
from tdyn.config.schema import ProbeConfig
from tdyn.inputs.probe.conversion import Document, content_columns, to_document
from tdyn.inputs.probe.domains import note_lost_domains, refuse_two_spellings, table_domains, without_shard
from tdyn.inputs.probe.mismatch import note_foreign_ids
from tdyn.inputs.probe.records import (
    Record,
    format_suffix,
    is_saved_dataset,
    open_splits,
    read_parquet_records,
    read_passages,
    read_records,
    read_split_records,
)
from tdyn.inputs.probe.sampling import sample_by_hash, sample_stream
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
_MOST_DOMAINS_TRIED = 16
"""Each domain's ids may come from elsewhere, so they are tried apart, unless that would take long."""


def read_documents(probe: ProbeConfig, tokenizer: Any, view_columns: Collection[str] = ()) -> list[Document]:
    """Return the probe's documents, or a fair sample if there are far more than `probe.tokens` needs.

    Blank and repeated documents are dropped: a repeat would be both fitted on and held out.
    """
    room = max(_LEAST_CHARACTERS_KEPT, _CHARACTERS_KEPT_PER_TOKEN * (probe.tokens or 0))
    convert = partial(to_document, probe=probe, tokenizer=tokenizer, view_columns=view_columns)
    if probe.path is None or is_saved_dataset(probe.path):
        candidates = _dataset_documents(probe, convert, room)
    else:
        candidates = _local_documents(probe.path, probe, tokenizer, convert, room)
    domains: set[str | None] = set()
    documents = sample_by_hash(_noting_domains(candidates, domains), room)
    _check(documents, probe, tokenizer)
    for column in view_columns:
        if not any(column in document.keys for document in documents):
            raise InputError(f"a view is the column {column!r}, but no document of the probe has that")
    note_lost_domains(domains, {document.domain for document in documents})
    return documents


def _noting_domains(documents: Iterable[Document], domains: set[str | None]) -> Iterator[Document]:
    for document in documents:
        if document.content:
            domains.add(document.domain)
        yield document


def _check(documents: list[Document], probe: ProbeConfig, tokenizer: Any) -> None:
    origin = probe.path or probe.dataset
    if not documents:
        raise InputError(f"the probe {origin} holds no text")
    domains = {document.domain for document in documents if document.domain}
    refuse_two_spellings(domains, origin)
    if probe.domain_column and not domains:
        raise InputError(f"probe.domain_column is {probe.domain_column!r}, but no document of {origin} has that")
    rows: dict[str | None, list[tuple[int, ...]]] = {}
    for document in documents:
        if not isinstance(document.content, str):
            rows.setdefault(document.domain if len(domains) <= _MOST_DOMAINS_TRIED else None, []).append(
                document.content
            )
    for domain, ids in rows.items():
        note_foreign_ids(ids, tokenizer, f"the domain {domain!r} of {origin}" if domain else str(origin))


def _with_domain(documents: Iterable[Document], domain: str | None) -> Iterator[Document]:
    return (replace(each, domain=domain) if domain and not each.domain else each for each in documents)


def _dataset_documents(probe: ProbeConfig, convert: Callable[[Record], Document], room: int) -> Iterator[Document]:
    """Where several splits are read, a document with no domain takes the name of its split."""

    def read(rows: Any) -> Iterator[Document]:
        return map(convert, read_split_records(rows, probe))

    splits = open_splits(probe)
    for name, rows in splits.items():
        origin = f"the split {name} of {probe.dataset}"
        documents = sample_stream(rows, read, room // len(splits), origin) if probe.dataset else read(rows)
        yield from _with_domain(documents, name if len(splits) > 1 and not probe.domain_column else None)


def _local_documents(
    path: Path, probe: ProbeConfig, tokenizer: Any, convert: Callable[[Record], Document], room: int
) -> Iterator[Document]:
    files = _probe_files(path)
    whole_files = sum(format_suffix(file) in _TEXT for file in files) >= _LEAST_WHOLE_FILES
    domains = _file_domains(path, files, whole_files, by_name=not probe.domain_column)
    for file in files:
        suffix = format_suffix(file)
        documents: Iterable[Document]
        if suffix in _TEXT:
            documents = map(Document, read_passages(file, whole_files))
        elif suffix in ARRAY_SUFFIXES:
            documents = map(Document, read_token_rows(file, tokenizer, room // _CHARACTERS_PER_ID))
        else:
            documents = map(convert, _table_records(file, probe))
        yield from _with_domain(documents, domains[file])


def _file_domains(path: Path, files: list[Path], whole_files: bool, by_name: bool) -> dict[Path, str | None]:
    """Return the domain of each file's unlabelled documents: the name of its subfolder, or else its own.

    A file's name is none if the file is alone, a shard or one document. Tables go by theirs only with `by_name`.
    """
    subfolders = {file: parts[0] if len(parts := file.relative_to(path).parts) > 1 else None for file in files}
    texts = [file for file in files if format_suffix(file) in _TEXT]
    named: dict[Path, str | None] = {}
    if by_name and len(texts) < len(files):
        # One subfolder that holds everything, such as `data`, tells nothing apart.
        one_folder = len({file.parent for file in files}) == 1
        loose = [file for file in files if (one_folder or not subfolders[file]) and not (whole_files and file in texts)]
        names = table_domains(
            [_stem(file) for file in loose] + sorted(set(filter(None, subfolders.values())))[one_folder:]
        )
        named = dict(zip(loose, names, strict=False))
    if len(files) > 1 and not whole_files:
        named |= {file: without_shard(file.name.split(".")[0]) or None for file in texts if not subfolders[file]}
    return {file: named.get(file) or subfolders[file] for file in files}


def _stem(file: Path) -> str:
    return file.name[: file.name.lower().rindex(format_suffix(file))]


def _probe_files(path: Path) -> list[Path]:
    """Return the file itself, or all that can be read under a folder, apart from hidden files and READMEs."""
    if not path.exists():
        raise InputError(f"there is no probe {path}. For a data set on the hub, write `probe: {{dataset: OWNER/NAME}}`")
    candidates = [path]
    if path.is_dir():
        inside = [file for file in sorted(path.rglob("*")) if file.is_file() and file.stem.lower() != "readme"]
        candidates = [file for file in inside if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    files = [file for file in candidates if format_suffix(file) in _SUFFIXES]
    # A .bin beside other files is the same text over again, or something else altogether.
    files = [file for file in files if format_suffix(file) != ".bin"] or files
    if not files:
        raise InputError(f"the probe {path} must be a {', '.join(_SUFFIXES)} file, or a folder of them")
    unknown = [str(file.relative_to(path)) for file in sorted(set(candidates) - set(files))]
    note_left_out(unknown, f"the probe {path}", "are of no kind that tdyn reads there")
    text_bytes = sum(file.stat().st_size for file in files if format_suffix(file) not in ARRAY_SUFFIXES)
    within_limit("bytes of probe text", text_bytes, path)
    return files


def _table_records(path: Path, probe: ProbeConfig) -> Iterator[Record]:
    if format_suffix(path) in _CSV:
        return read_rows(path, "the probe", content_columns(probe))
    if format_suffix(path) in _JSON:
        return read_records(path, "the probe")
    return read_parquet_records(path)
