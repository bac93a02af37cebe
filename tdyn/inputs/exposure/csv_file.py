"""Reading an exposure table from a CSV file, and refusing one that cannot be right."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.config.limits import within_limit
from tdyn.inputs.exposure.table import MEASURES, Exposure
from tdyn.inputs.tables import parse_numbers, read_rows

_SPELLINGS = {
    "step": ("step", "steps", "global_step", "global step"),
    "tokens": ("tokens", "tokens_seen", "tokens seen", "num_input_tokens_seen"),
    "learning_rate": ("learning_rate", "learning rate", "learning-rate", "lr"),
}
_PERCENT = re.compile(r"\s*[(\[]?%[)\]]?$")
_SHARE_TOLERANCE = 0.02
"""Rounded shares, such as 0.33 three times, need not add up to exactly 1."""


def read_exposure(path: Path) -> Exposure:
    """Read a table in the form that docs/series.md gives. Rows may be in any order, and step 0 is dropped."""
    if path.is_file():
        within_limit("bytes in a table", path.stat().st_size, path)
    rows = dict(read_rows(path, "the exposure table", _SPELLINGS["step"]))
    if not rows:
        raise InputError(f"{path} has no rows")
    cells = _with_usual_names(pd.DataFrame(list(rows.values())), path)
    table = parse_numbers(cells, counts=("step", "tokens"))
    bad_cells = np.argwhere(~(np.isfinite(table) & (table >= 0)).to_numpy())
    if len(bad_cells):
        row, column = bad_cells[0]
        raise InputError(
            f"{list(rows)[row]}: {cells.columns[column]} is {cells.iloc[row, column]!r}. Every column must hold "
            "numbers that can be read in only one way, at least 0, such as 1000, 0.25, 0,25, 25% or 1e-3"
        )
    table = table[table["step"] > 0].sort_values("step", ignore_index=True)
    shares = table.columns.difference(MEASURES)
    if ((table[shares].sum(axis=1) / 100 - 1).abs() <= _SHARE_TOLERANCE).all():
        table[shares] /= 100
    exposure = Exposure(table, path.name)
    _check(exposure, path)
    return exposure


def _with_usual_names(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Spell the measures one way, drop empty columns with no name, and move a header's percent sign to its cells."""
    cells = cells.loc[:, [bool(name) or cells[name].str.strip().any() for name in cells]].copy()
    in_percent = [name for name in cells if _PERCENT.search(name)]
    cells[in_percent] = cells[in_percent].apply(lambda column: column.str.rstrip("% ") + "%")
    measures = {spelling: measure for measure, spellings in _SPELLINGS.items() for spelling in spellings}
    cells.columns = [measures.get(name, _PERCENT.sub("", name)) for name in cells]
    if "" in cells or cells.columns.has_duplicates:
        raise InputError(f"every column of {path} needs a name of its own, and they are {list(cells)}")
    return cells


def _check(exposure: Exposure, path: Path) -> None:
    table = exposure.table
    if table.empty:
        raise InputError(f"{path} has no row after step 0")
    faults = {
        "is not a whole number": table["step"] % 1 != 0,
        "has two rows": table["step"].duplicated(),
        "has fewer tokens so far than the row before": table.get("tokens", table["step"]).diff() < 0,
    }
    if exposure.domains:
        share_errors = (table[exposure.domains].sum(axis=1) - 1).abs()
        fault = f"has domain shares ({', '.join(exposure.domains)}) that do not add up to 1"
        faults[fault] = share_errors > _SHARE_TOLERANCE
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{path}: step {table['step'][rows].iloc[0]:g} {fault}")
