"""Reading exposure from the cells of a table or a log, and refusing what cannot be right."""

from pathlib import Path

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.config.limits import within_limit
from tdyn.inputs.exposure import logs
from tdyn.inputs.exposure.columns import (
    SHARE_TOLERANCE,
    STEP_KEYS,
    bare_name,
    choose_columns,
    is_blank,
    without_percent_signs,
)
from tdyn.inputs.exposure.table import MEASURES, Exposure
from tdyn.inputs.tables import parse_numbers, read_rows
from tdyn.progress import logger

_DENSE_ROWS = 50
"""With this many even rows, the summed rate changes by about 2% if each is taken for the steps after it."""
_LEAST_SAMPLES = 10
"""This many even rows, each with another rate, were written by a loop. Fewer could be phases listed by hand."""
_LEAST_GROWTH = 1 / 3
"""Rounded totals may stand still, but on the whole they grow at least this fast, relative to their first row."""


def read_exposure(path: Path, start: int = 0) -> Exposure:
    """Read a CSV file in a form that docs/exposure.md gives. It must describe the training after the step `start`."""
    if path.is_file():
        within_limit("bytes in a table", path.stat().st_size, path)
    rows = dict(read_rows(path, "the exposure table", STEP_KEYS, bare_name))
    return exposure_of_cells(pd.DataFrame(list(rows.values()), index=list(rows)), path, start)


def exposure_of_cells(cells: pd.DataFrame, path: Path, start: int = 0) -> Exposure:
    """`cells` holds text, and its index gives the place of each row for messages."""
    if cells.empty:
        raise InputError(f"{path} has no rows")
    cells = logs.in_order_of_writing(logs.with_column_per_scalar(without_percent_signs(cells, path), path))
    columns = choose_columns(cells, path)
    ours = cells[list(columns.names)].rename(columns=columns.names)
    table = _numbers(ours, columns.of_log)
    if columns.counted_by_wandb:
        logs.check_wandb_steps(table, path)
    if columns.of_log:
        logs.check_one_run(cells.loc[table.dropna(thresh=2).index], path)
    if columns.of_log or _sampled_from_step_zero(table):
        exposure = _of_log(table, path, start)
    else:
        exposure = Exposure(_checked(table.sort_values("step", kind="stable"), path), path.name)
    if columns.left_out:
        logger.warning("In %s, these columns are no exposure and are left out: %s", path, ", ".join(columns.left_out))
    return exposure


def _numbers(cells: pd.DataFrame, of_log: bool) -> pd.DataFrame:
    """Parse the cells. A log's rows may leave any but the step blank, and so may a row of step 0."""
    table = parse_numbers(cells, counts=("step", "tokens"))
    blank = cells.apply(is_blank)
    excused = blank.mul(of_log | (table["step"] == 0), axis=0).assign(step=of_log & blank.all(axis=1))
    bad_cells = np.argwhere(~((np.isfinite(table) & (table >= 0)) | excused).to_numpy())
    if len(bad_cells):
        row, column = bad_cells[0]
        raise InputError(
            f"{cells.index[row]}: {cells.columns[column]} is {cells.iloc[row, column]!r}. Every column must hold "
            "numbers that can be read in only one way, at least 0, such as 1000, 0.25, 0,25, 25% or 1e-3"
        )
    return table.dropna(subset="step")


def _of_log(table: pd.DataFrame, path: Path, start: int) -> Exposure:
    measure = [name for name in ("learning_rate", "tokens") if name in table][:1]
    measures = []
    for names in filter(None, (measure, Exposure(table).domains)):
        rows = table[["step", *names]].dropna(thresh=2)
        if len(names) > 1 and rows.isna().any(axis=None):  # a tidy log gives each share a row of its own
            rows = rows.groupby("step", as_index=False).last().fillna(0)
        rows = logs.surviving_rows(rows)
        if not (rows["step"] > 0).any():
            raise InputError(f"{path} logs no {names[0]} after step 0")
        if "learning_rate" in rows:
            _refuse_rows(rows, {"is not a whole number": rows["step"] % 1 != 0}, path)
        measures.append(rows if "learning_rate" in rows else _checked(rows, path))
    return logs.exposure_of_log(measures, int(table["step"].max()), path, start)


def _sampled_from_step_zero(table: pd.DataFrame) -> bool:
    """A table with a rate at step 0, and another at each of some even steps, is a log by its form alone."""
    table = table.sort_values("step")
    if "learning_rate" not in table or len(table) < _LEAST_SAMPLES or table["step"].iloc[0] or _dense(table):
        return False
    rates = table["learning_rate"]
    even = table["step"].diff().iloc[1:-1].nunique() == 1
    return bool(even and table["step"].is_unique and rates.diff().ne(0).all() and (rates.iloc[0] or not rates.iloc[-1]))


def _dense(table: pd.DataFrame) -> bool:
    return bool(table["step"].diff().max() * _DENSE_ROWS <= table["step"].iloc[-1])


def _checked(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return the sorted `rows` that lie after step 0, with shares that add up to 1."""
    rows = rows.reset_index(drop=True)
    later = rows["step"] > 0
    if not later.any():
        raise InputError(f"{path} has no row after step 0. A row describes the steps up to its own: give it the last")
    domains = Exposure(rows).domains
    if ((rows.loc[later, domains].sum(axis=1) / 100 - 1).abs() <= SHARE_TOLERANCE).all():
        rows[domains] /= 100
    table = rows[later].reset_index(drop=True)
    faults = {"is not a whole number": table["step"] % 1 != 0, "has two rows": table["step"].duplicated()}
    if "tokens" in table:
        faults["has fewer tokens so far than the row before: give running totals"] = table["tokens"].diff() < 0
    if domains:
        fault = (
            f"has domain shares ({', '.join(domains)}) that do not add up to 1: give every domain's share, and delete "
            "the columns that are none"
        )
        faults[fault] = (table[domains].sum(axis=1) - 1).abs() > SHARE_TOLERANCE
    _refuse_rows(table, faults, path)
    if "tokens" in table and _counts_each_row_alone(table):
        fault = f"in {path}, `tokens` counts each step or row alone, where the running total is needed"
        if "learning_rate" not in table:
            raise InputError(f"{fault}: give the tokens since the start of training")
        logger.warning("The learning rate is used and the tokens are left out, because %s.", fault)
        table = table.drop(columns="tokens")
    if not later.all():
        _check_step_zero(rows[~later].iloc[-1], table, _dense(rows), path)
    return table


def _refuse_rows(table: pd.DataFrame, faults: dict[str, pd.Series], path: Path) -> None:
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{path}: step {table['step'][rows].iloc[0]:.10g} {fault}")


def _counts_each_row_alone(table: pd.DataFrame) -> bool:
    """Such counts stand still where a total would grow, or keep in proportion to rows of different widths."""
    steps, tokens = table["step"].to_numpy(), table["tokens"].to_numpy()
    if len(table) < 2 or not tokens[0]:
        return False
    first_pace = tokens[0] / steps[0]
    later_pace = (tokens[-1] - tokens[0]) / (steps[-1] - steps[0])
    stands_still = (np.diff(tokens) == 0).any() and later_pace < _LEAST_GROWTH * first_pace
    return bool(stands_still or np.allclose(tokens, first_pace * np.diff(steps, prepend=0), rtol=1e-3, atol=0))


def _check_step_zero(zero: pd.Series, table: pd.DataFrame, dense: bool, path: Path) -> None:
    """No step lies before step 0, so its row is dropped. That is refused if the row says what the next does not."""
    first, last = table.iloc[0], table.iloc[-1]
    if Exposure(table).unit == "tokens" and zero["tokens"] > 2 * (last["tokens"] - zero["tokens"]) / last["step"]:
        # A loop that counts from 0 has one batch in that row, and the factor allows for batches that differ.
        raise InputError(f"{path} has {zero['tokens']:,.0f} tokens at step 0: subtract them from every row")
    shares = zero.drop(MEASURES, errors="ignore").dropna()
    other_mix = shares.any() and ((shares - first[shares.index]).abs() > SHARE_TOLERANCE).any()
    rate = zero.get("learning_rate", np.nan)
    other_rate = rate > 0 and not np.isclose(rate, first["learning_rate"], rtol=SHARE_TOLERANCE, atol=0)
    corners = rate == 0 and last["learning_rate"] == 0 and table["learning_rate"].any()
    if (other_mix or other_rate or corners) and not dense:
        raise InputError(
            f"{path} has a row for step 0, whose {'mix' if other_mix else 'learning rate'} would be dropped: a row "
            "describes the steps since the row before. If yours hold from their step on, give each the step at which "
            "it ends. If the rates are those at each step, name their column `train/learning_rate`"
        )
