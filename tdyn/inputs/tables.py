"""CSV files as people and spreadsheets save them."""

import csv
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import islice, zip_longest
from pathlib import Path
from typing import TextIO

import pandas as pd
from fsspec.compression import compr
from fsspec.utils import infer_compression

from crosscoders import InputError

_DELIMITERS = ",;\t"
_MOST_TITLE_LINES = 20


@contextmanager
def opened_text(path: Path, role: str) -> Iterator[TextIO]:
    """UTF-8, compressed or not."""
    try:
        with path.open("rb") as raw:
            unpacked = compr[infer_compression(path.name)](raw, mode="rb")
            yield TextIOWrapper(unpacked, encoding="utf-8-sig")
    except (OSError, EOFError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {role} {path} as UTF-8 text: {error}") from error


def column_name(written: str) -> str:
    return written.strip().lower()


def read_rows(path: Path, role: str, keys: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The place and the cells of each row. The header is the first line that names one of the keys."""
    csv.field_size_limit(2**31 - 1)
    with opened_text(path, role) as file:
        skipped, delimiter, header = _find_header(file, keys, f"{role} {path}")
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{role} {path} has two columns named {repeated[0]!r}")
        for place, cells in _split_rows(file, delimiter, path, skipped):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{place} has more cells than the header: a cell that holds {delimiter!r} must be in quotes"
                )
            if any(cell.strip() for cell in cells):
                yield place, dict(zip_longest(header, cells[: len(header)], fillvalue=""))


def _split_rows(file: TextIO, delimiter: str, path: Path, skipped: int) -> Iterator[tuple[str, list[str]]]:
    rows, done = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for cells in rows:
            yield f"{path}, line {skipped + done + 1}", cells
            done = rows.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {skipped + done + 1}: {error}. A cell that starts with a quote must be wholly in quotes, "
            "with those inside it doubled"
        ) from error


def _find_header(file: TextIO, keys: Collection[str], what: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(file, _MOST_TITLE_LINES), start=1):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        headers = {mark: [column_name(cell) for cell in cells] for mark, cells in splits.items()}
        if naming := [mark for mark, header in headers.items() if any(name in keys for name in header)]:
            mark = max(naming, key=lambda mark: len(headers[mark]))
            # A table of one column needs no delimiter, and its cells may hold any.
            return number, mark if len(headers[mark]) > 1 else "\x1f", headers[mark]
    raise InputError(f"{what} needs a header with a column `{next(iter(keys))}` in its first lines")


def parse_numbers(cells: pd.DataFrame, counts: Collection[str]) -> pd.DataFrame:
    """NaN where a cell is no number, or could be two. Only `counts` are large enough to group their digits."""
    columns = {name: cells[name].str.replace(r"[\s']", "", regex=True) for name in cells}
    decimal = {mark for mark in ".," for name, c in columns.items() if name not in counts and _has(c, mark).any()}
    numbers = {}
    for name, column in columns.items():
        for mark in ".," if name in counts else "":
            column = _ungrouped(column, mark, decimal)
        values = pd.to_numeric(column.str.removesuffix("%").str.replace(",", "."), errors="coerce").astype(float)
        numbers[name] = values.mask(column.str.endswith("%"), values / 100)
    return pd.DataFrame(numbers)


def _has(column: pd.Series, mark: str) -> pd.Series:
    return column.str.contains(mark, regex=False)


def _ungrouped(column: pd.Series, mark: str, decimal: set[str]) -> pd.Series:
    """`1.000` is a thousand, unless another cell shows the mark to be a decimal point, or all could be whole."""
    other, marked = ",."[mark == ","], _has(column, mark)
    grouped = column.str.fullmatch(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+(?:[{other}]\d+)?")
    if (marked & ~grouped).any() or (mark in decimal and column.str.count(f"[{mark}]").max() < 2):
        return column
    if not decimal and column.str.fullmatch(rf"\d+[{mark}]000").all():
        return column.mask(grouped, "")
    return column.str.replace(mark, "")
