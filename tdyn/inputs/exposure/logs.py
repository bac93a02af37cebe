"""Exposure from a log that W&B, TensorBoard or a Trainer exported, whose rates are samples at its steps."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from crosscoders import InputError
from tdyn.inputs.exposure.columns import RATE, TOKENS, bare_name, is_blank, is_metric
from tdyn.inputs.exposure.logged_rates import fill_in_rates, likely_end, middles
from tdyn.inputs.exposure.table import Exposure
from tdyn.inputs.tables import column_name, parse_numbers

_TAG_COLUMNS = ("tag", "metric", "key", "name", "variable")
_RUN_COLUMNS = ("run", "run_id", "run_name", "dir_name")
_TIME_COLUMNS = ("_timestamp", "timestamp", "wall time", "wall_time", "_step")
_HIGHEST_RATE = 0.1
"""A scalar with no name is taken for a learning rate only below this. Transformers train far below it."""
_TURNS_PER_ROW = 0.1
"""A schedule seldom turns between rising and falling, while a loss or a norm does so at most rows."""
_LEAST_SPACING = 5
"""If W&B's steps are all this far apart, they were given to it. Fewer could be the calls made in each step."""
_LONGEST_START = 3
"""A log starts late if its first step is this many times its widest gap. A sampled log's gaps vary about so much."""
_ROWS_PER_GAP = 32
"""The steps between two logged rates are cut into this many rows, which follow a warm-up's end closely enough."""


def json_cells(log: Any, path: Path) -> pd.DataFrame:
    """Return the cells of a list of records, of a saved data frame, or of TensorBoard's list of triples."""
    try:
        frame = pd.DataFrame(log, dtype=object).reset_index(drop=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is neither a Trainer's state nor a list of logged rows: {error}") from error
    if list(frame) == [0, 1, 2]:
        frame.columns = ["wall time", "step", "value"]
    frame = frame.rename(columns=lambda name: column_name(str(name)), index=lambda row: f"{path}, item {row + 1}")
    return frame.map(str)


def with_column_per_scalar(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Replace a column `value` by a column for each tag, or else by the one scalar that it is seen to hold."""
    tag = next((name for name in _TAG_COLUMNS if name in cells), None)
    if "value" not in cells or any(RATE.fullmatch(bare_name(name)) for name in cells):
        return cells
    if tag is None and not set(cells) <= {"step", "value", "unnamed", *_RUN_COLUMNS, *_TIME_COLUMNS}:
        return cells
    tags = cells[tag].map(column_name) if tag else pd.Series(_name_of_scalar(cells["value"], path), cells.index)
    scalars = {
        name if "/" in name else f"scalars/{name}": cells["value"].where(tags == name, "") for name in tags.unique()
    }
    kept = cells[[name for name in cells if name in ("step", *_RUN_COLUMNS, *_TIME_COLUMNS)]]
    # A Trainer logs its step as a scalar too, in rows that hold nothing else.
    scalars = {name: values for name, values in scalars.items() if not bare_name(name).endswith("step")}
    return pd.concat([kept, pd.DataFrame(scalars)], axis=1)


def _name_of_scalar(cells: pd.Series, path: Path) -> str:
    """TensorBoard puts a scalar's tag at most in the file's name, so the values must bear the name out."""
    values = parse_numbers(cells.to_frame(), counts=())["value"].dropna().to_numpy()
    tag = path.name.lower().rpartition("tag-")[2]
    words = re.split(r"[\W_]+", tag)
    slopes = np.sign(np.diff(values))
    smooth = np.count_nonzero(np.diff(slopes[slopes != 0])) <= 1 + _TURNS_PER_ROW * len(values)
    named_rate = "lr" in words or "learning" in words
    if smooth and (values <= _HIGHEST_RATE).all() and (named_rate or not (is_metric(tag) or "epoch" in words)):
        return "learning_rate"
    if any(map(TOKENS.fullmatch, words)) and (values % 1 == 0).all():
        return "tokens"
    raise InputError(
        f"{path} does not say what `Value` holds, and it does not look like a learning rate. Export that scalar, or "
        "rename the column to `train/learning_rate` or `train/tokens` if it is one of them"
    )


def in_order_of_writing(cells: pd.DataFrame) -> pd.DataFrame:
    for name in _TIME_COLUMNS:
        if name in cells and (times := pd.to_numeric(cells[name], errors="coerce")).notna().all():
            return cells.iloc[np.argsort(times.to_numpy(), kind="stable")]
    return cells


def check_one_run(cells: pd.DataFrame, path: Path) -> None:
    """`cells` are the rows that are read."""
    for name in _RUN_COLUMNS:
        if name in cells and len(runs := cells[name][~is_blank(cells[name])].unique()) > 1:
            raise InputError(
                f"{path} holds several runs ({runs[0]}, {runs[1]}): keep the rows of one, or delete the column "
                f"`{name}` if each resumes the one before"
            )


def check_wandb_steps(table: pd.DataFrame, path: Path) -> None:
    """W&B's own steps are trusted only if they are regular. Those that count too slowly then end too early."""
    gaps = np.diff(np.unique(table.dropna(thresh=2)["step"])).astype(int)
    if (gaps == 1).all():
        return
    # The first row and the last may lie off the even steps.
    if np.median(gaps) < _LEAST_SPACING or np.count_nonzero(gaps % np.median(gaps)) > 2:
        raise InputError(
            f"{path} has only W&B's own steps, which seem to count logged rows. Export it with `train/global_step` as "
            "a column or as the chart's x axis. If they are the training's steps, rename their column `global_step`"
        )


def surviving_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort by step. Where training was resumed, what it had logged from that step on was undone, and is dropped."""
    if rows["step"].is_unique:
        return rows.sort_values("step")
    if rows["step"].is_monotonic_decreasing:
        rows = rows[::-1]
    least_later = rows["step"][::-1].cummin()[::-1].shift(-1, fill_value=np.inf)
    return rows[rows["step"] < least_later]


def exposure_of_log(measures: list[pd.DataFrame], last_step: int, path: Path, start: int) -> Exposure:
    """Join the rates or the tokens, and the shares, each of which has rows of its own. `last_step` is of any row."""
    known_until = min(_reach(rows["step"].to_numpy(), path, start) for rows in measures)
    steps = np.unique(np.concatenate([rows["step"] for rows in measures]))
    table = pd.DataFrame({"step": steps[steps > 0]})
    origin = path.name
    for rows in measures:
        if "learning_rate" in rows:
            table, continuation = _rate_table(rows.set_index("step")["learning_rate"], steps, last_step, known_until)
            origin = f"{path.name}, with {continuation}"
        elif "tokens" in rows:
            table["tokens"] = Exposure(rows[rows["step"] > 0]).clock(table["step"].tolist())
        else:
            following = np.searchsorted(rows["step"], table["step"]).clip(max=len(rows) - 1)
            table = table.join(rows.drop(columns="step").iloc[following].reset_index(drop=True))
    return Exposure(table, origin, known_until)


def _reach(steps: Float[np.ndarray, " row"], path: Path, start: int) -> int:
    """A log reaches the step at which its next row would have come. It must go back to the step `start`."""
    gaps = np.diff(steps) if len(steps) > 1 else steps
    if steps[0] - start > _LONGEST_START * gaps.max():
        raise InputError(
            f"{path} starts at step {steps[0]:.0f}, so the training before that is not known. If the run was resumed, "
            "put the rows of its earlier logs in the same file"
        )
    return int(steps[-1] + gaps[-_ROWS_PER_GAP:].max())


def _rate_table(
    logged: pd.Series, steps: Float[np.ndarray, " row"], last_step: int, known_until: int
) -> tuple[pd.DataFrame, str]:
    """Return rows that include `steps`, with the mean rate of each, and the words that say how the rate goes on."""
    if not logged.any():
        return pd.DataFrame({"step": [float(known_until)], "learning_rate": 0.0}), "no rate above 0"
    end = likely_end(logged, last_step)
    ahead = np.linspace(steps[-1], max(end + 1, known_until), _ROWS_PER_GAP).round()
    edges = np.unique(np.r_[0, steps, ahead, max(end, steps[-1])])
    pieces = np.diff(edges).clip(max=_ROWS_PER_GAP).astype(int)
    rows = np.interp(np.arange(1, pieces.sum() + 1), np.r_[0, pieces.cumsum()], edges).round()
    first_gap = int(np.diff(np.union1d([0], logged.index))[:2].max())
    rates, continuation = fill_in_rates(logged, middles(rows), rows, end, first_gap)
    return pd.DataFrame({"step": rows, "learning_rate": rates}), continuation
