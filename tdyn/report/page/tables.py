"""Turning a DataFrame into the cells of one of the page's tables."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_LINKS = {
    "feature": "#features?feature={}",
    "features": "#features?feature={}",
    "mechanism": "#mechanisms?mechanism={}",
    "mechanisms": "#mechanisms?mechanism={}",
}
"""A number in one of these columns leads to what it names."""


class Cell(NamedTuple):
    words: list[tuple[str, str | None]]
    """Each has the address that it leads to, if any."""
    interval: str


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[Cell]]


def as_table(frame: pd.DataFrame) -> Table:
    """The columns `low` and `high` are shown as the interval of the column before them."""
    columns = [name for name in frame if name not in ("low", "high")]
    with_interval = frame.columns[frame.columns.get_loc("low") - 1] if "low" in frame else None
    headings = [name[:1].upper() + name[1:].replace("_", " ") for name in columns]
    rows = []
    for row in frame.to_dict("records"):
        has_interval = with_interval and pd.notna(row["low"])
        interval = f"({_text(row['low'], 3)} to {_text(row['high'], 3)})" if has_interval else ""
        rows.append([Cell(_words(name, row[name]), interval * (name == with_interval)) for name in columns])
    return Table(headings, rows)


def _words(column: str, value: Any) -> list[tuple[str, str | None]]:
    values = value if isinstance(value, tuple) else [value]
    return [(_text(each), _LINKS[column].format(each) if column in _LINKS else None) for each in values]


def _text(value: Any, digits: int = 4) -> str:
    if pd.isna(value):
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.{digits}g}"
    return str(value)
