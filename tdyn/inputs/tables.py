"""CSV files as people and spreadsheets save them."""

import csv
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import islice, zip_longest
from lzma import LZMAError
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO
from zipfile import BadZipFile

import pandas as pd
from fsspec.compression import compr
from fsspec.utils import infer_compression

from crosscoders import InputError

_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"
"""A table of one column needs no delimiter, and its cells may hold any of the usual ones."""
_MOST_TITLE_LINES = 20
"""The header is sought this far down. Looking further would risk taking a row of data for it."""


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


@contextmanager
def opened_text(path: Path, role: str) -> Iterator[TextIO]:
    """Open a UTF-8 file, which is unpacked if its suffix says so. Messages call the file `role`."""
    # fsspec's own `open` seeks, so it cannot read a named pipe.
    try:
        with path.open("rb") as raw:
            yield TextIOWrapper(_unpacked(raw, path), encoding="utf-8-sig")
    except (LZMAError, BadZipFile, zlib.error) as error:
        raise InputError(
            f"cannot unpack {role} {path}: {error}. It is damaged or no {path.suffix} file: copy or pack it again"
        ) from error
    except (OSError, EOFError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {role} {path} as UTF-8 text: {error}") from error


def _unpacked(raw: BinaryIO, path: Path) -> Any:
    try:
        return compr[infer_compression(path.name)](raw, mode="rb")
    except (IndexError, RuntimeError, ValueError) as error:
        raise BadZipFile(f"it is empty, needs a password, or is packed in an unknown way ({error})") from error


def column_name(written: str) -> str:
    return written.strip().lower()


def read_rows(
    path: Path, role: str, keys: Collection[str], bare_name: Callable[[str], str] = str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the place and the cells of each row that is not blank.

    The header is the first line that names a key. Among several names, one whose `bare_name` is a key will do.
    """
    # pandas.read_csv counts rows where it says lines, and refuses a row that ends in spare delimiters.
    csv.field_size_limit(2**31 - 1)
    with opened_text(path, role) as file:
        header = _find_header(file, keys, bare_name, f"{role} {path}")
        names = header.names
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{role} {path} has two columns named {repeated[0]!r}")
        for place, cells in _split_rows(file, header, path):
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{place} has more cells than the header: a cell that holds {header.delimiter!r} must be in quotes"
                )
            if any(cell.strip() for cell in cells):
                yield place, dict(zip_longest(names, cells[: len(names)], fillvalue=""))


def _split_rows(file: TextIO, header: _Header, path: Path) -> Iterator[tuple[str, list[str]]]:
    """A row may take several lines, and its place is the first."""
    rows = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in rows:
            yield f"{path}, line {line}", cells
            line = header.line + rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A cell that starts with a quote must be wholly in quotes, "
            "with those inside it doubled"
        ) from error


def _find_header(file: TextIO, keys: Collection[str], bare_name: Callable[[str], str], what: str) -> _Header:
    """Read up to the first line that names a key. Its delimiter is the one that gives the most columns."""
    for number, line in enumerate(islice(file, _MOST_TITLE_LINES), start=1):
        splits = [_Header(number, delimiter, _column_names(line, delimiter)) for delimiter in _DELIMITERS]
        if candidates := [header for header in splits if _has_key(header.names, keys, bare_name)]:
            header = max(candidates, key=lambda header: len(header.names))
            return header if len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)
    raise InputError(f"{what} needs a header with a column `{next(iter(keys))}` in its first lines")


def _has_key(names: list[str], keys: Collection[str], bare_name: Callable[[str], str]) -> bool:
    """A title, such as `Tokens/step`, fills only one cell."""
    several = sum(map(bool, names)) > 1
    return any(name in keys or (several and bare_name(name) in keys) for name in names)


def _column_names(line: str, delimiter: str) -> list[str]:
    return [column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def parse_numbers(cells: pd.DataFrame, counts: Collection[str]) -> pd.DataFrame:
    """Return the cells as floats, with NaN where a cell is no number or could be read as two different ones.

    A cell may have a decimal comma or a percent sign. Only the columns named in `counts` are large enough to group
    their digits with points or commas, so the other columns show which mark is the decimal one.
    """
    columns = {name: cells[name].str.replace(r"[\s']", "", regex=True) for name in cells}
    fractions = [column for name, column in columns.items() if name not in counts]
    decimal_marks = {mark for mark in ".," for column in fractions if _has(column, mark).any()}
    numbers = {}
    for name, column in columns.items():
        if name in counts:
            for mark in ".,":
                column = _ungrouped(column, mark, decimal_marks)
        values = pd.to_numeric(column.str.removesuffix("%").str.replace(",", "."), errors="coerce").astype(float)
        numbers[name] = values.mask(column.str.endswith("%"), values / 100)
    return pd.DataFrame(numbers)


def _has(column: pd.Series, mark: str) -> pd.Series:
    return column.str.contains(mark, regex=False)


def _ungrouped(column: pd.Series, mark: str, decimal_marks: set[str]) -> pd.Series:
    """`1.000` is a thousand, unless another cell shows the mark to be a decimal point, or all could be whole."""
    other_mark = "," if mark == "." else "."
    grouped = column.str.fullmatch(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+(?:[{other_mark}]\d+)?")
    if (_has(column, mark) & ~grouped).any() or (mark in decimal_marks and column.str.count(f"[{mark}]").max() < 2):
        return column
    if not decimal_marks and column.str.fullmatch(rf"\d+[{mark}]000").all():
        return column.mask(grouped, "")
    return column.str.replace(mark, "")
