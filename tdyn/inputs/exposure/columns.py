"""Telling which columns of a table or a log hold the steps, tokens, learning rate and mix."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from crosscoders import InputError
from tdyn.inputs.tables import parse_numbers

SHARE_TOLERANCE = 0.02
"""Rounded shares, such as 0.33 three times, need not add up to exactly 1."""
_STEP_NAMES = [
    ("global_step", "global_steps", "optimizer_step"),
    ("step", "steps", "current_steps", "train_step", "iter", "iteration"),
    ("_step",),
]
"""A log may count in several ways, and the first of these is the likeliest to count the optimiser's steps."""
STEP_KEYS = ["step", *(name for names in _STEP_NAMES for name in names)]
TOKENS = re.compile(r"(num_|total_|consumed_|train_)?(input_)?tokens(_seen)?")
RATE = re.compile(r"(train_|current_)?(learning_rate|lr)(_(adam|sgd|lion|muon|adafactor)\w*)?")
_PERCENT = re.compile(r"\s*[(\[]?%[)\]]?$")
_EVALUATION = re.compile(r"(^| - )(eval|test|val|valid|validation)[/_]")
_METRICS = re.compile(
    r"loss(es)?|nll|ppl|perplexity|acc|accuracy|f1|bpb|norm|grad|gradients?|entropy|kl|rewards?|logps|logits|clip|"
    r"(run|wall)?time|timestamp|flos|t?flops|mfu|throughput|sec|second|memory|mem|gpu|system|completions?"
)
"""A column with one of these words was measured as training ran, so its table is a log."""
_REMARKS = re.compile(
    r"epochs?|steps?|tokens|samples|batch|size|length|momentum|decay|dropout|scale|percentage|progress|seed|"
    r"notes?|remarks?|comments?|date|phase|stage|run|name|checkpoint|index|unnamed"
)
"""A column with one of these words is no share of the mix, though a table written by hand may have it."""


@dataclass(frozen=True)
class Columns:
    names: dict[str, str]
    """This gives tdyn's name for each column that is read, in the table's order."""
    left_out: list[str]
    of_log: bool
    """A log's rates are those at its steps, its rows may lack some, and its steps may repeat."""
    counted_by_wandb: bool
    """The steps are W&B's own, which count the calls of `wandb.log` unless it was given a step."""


def bare_name(name: str) -> str:
    """Return `learning_rate` for `my run - train/learning rate`."""
    return re.sub("[ -]", "_", name.rpartition(" - ")[2].rpartition("/")[2])


def is_blank(cells: pd.Series) -> pd.Series:
    return cells.str.strip().str.lower().isin(["", "nan", "none", "null", "na", "n/a"])


def is_metric(name: str) -> bool:
    return name.startswith("_") or bool(_EVALUATION.search(name)) or _has_word(name, _METRICS)


def without_percent_signs(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Move a header's percent sign to its cells, and drop empty columns with no name."""
    cells = cells.loc[:, [bool(name) or cells[name].str.strip().any() for name in cells]].copy()
    for name in filter(_PERCENT.search, list(cells)):
        cells[name] = cells[name].where(is_blank(cells[name]), cells[name].str.rstrip("% ") + "%")
    cells.columns = [_PERCENT.sub("", name) for name in cells]
    if "" in cells.columns[1:] or cells.columns.has_duplicates:
        raise InputError(f"every column of {path} needs a name of its own, and they are {list(cells)}")
    return cells.rename(columns={"": "unnamed"})  # pandas writes its index so


def choose_columns(cells: pd.DataFrame, path: Path) -> Columns:
    """Find the columns to read. Any that might be a share is kept, so that a faulty mix is refused and not dropped."""
    charted = [name for name in cells if f"{name}__min" in cells]
    given = [name for name in cells if not name.endswith(("__min", "__max"))]
    ours = [name for name in given if not _EVALUATION.search(name)]
    step = _step_column(ours, bool(charted), path)
    rates = [name for name in ours if RATE.fullmatch(bare_name(name))]
    tokens = [name for name in ours if TOKENS.fullmatch(bare_name(name))]
    others = [name for name in given if name not in (step, *rates, *tokens)]
    marked = bool(charted) or step == "_step" or any("/" in name for name in (step, *rates, *tokens))
    shares = _share_columns(cells[others], marked)
    left_out = [name for name in others if name not in shares]
    of_log = marked or any(map(is_metric, left_out))
    if of_log and rates:
        tokens = []  # they measure nothing beside a rate, and a log may count them anew after a resume
    if repeated := [names for names in (rates, tokens) if len(names) > 1]:
        raise InputError(
            f"each measure in {path} needs a name of its own, but {' and '.join(repeated[0])} are the same one: "
            "keep one column, that of this run and of the parameters that it trains"
        )
    if left_out and not (rates or tokens or shares) and of_log:
        raise InputError(
            f"{path} has no column `learning_rate` or `tokens`, and the rest would be domain shares "
            f"({', '.join(left_out)}) that do not add up to 1. Export the learning rate too, or leave `exposure` out"
        )
    names = {step: "step"} | dict.fromkeys(rates, "learning_rate") | dict.fromkeys(tokens, "tokens")
    names |= {name: name.rpartition(" - ")[2].rpartition("/")[2] if of_log else name for name in shares}
    if len(set(names.values())) < len(names):
        raise InputError(f"every column of {path} needs a name of its own, and they are {list(names)}")
    counted_by_wandb = bare_name(step) == "_step" or (step == "step" and bool(charted))
    return Columns({name: names[name] for name in cells if name in names}, left_out, of_log, counted_by_wandb)


def _step_column(names: list[str], of_chart: bool, path: Path) -> str:
    for spellings in _STEP_NAMES:
        if found := [name for name in names if bare_name(name) in spellings]:
            if of_chart and len(found) > 1 and "step" in found:
                found.remove("step")
            if len(found) > 1:
                raise InputError(f"{path} counts steps in both {found[0]} and {found[1]}: keep that of the checkpoints")
            return found[0]
    raise InputError(f"{path} needs a column `step`, and has {', '.join(names)}")


def _share_columns(cells: pd.DataFrame, of_log: bool) -> list[str]:
    unknown = [name for name in cells if not (is_metric(name) or _has_word(name, _REMARKS))]
    numbers = parse_numbers(cells[unknown] if of_log else cells, counts=())
    if (unknown or len(numbers.columns) > 1) and _add_up(numbers):
        return list(numbers)  # a domain may be called `time` or `samples`
    if not (of_log or any(map(is_metric, cells))):
        return unknown
    bounded = [name for name in unknown if numbers[name].min() >= 0 and numbers[name].max() <= 100]
    likely = [name for name in bounded if _like_share(numbers[name].dropna())]
    groups = [[name for name in bounded if _group(name) == group] for group in dict.fromkeys(map(_group, bounded))]
    return next((names for names in (likely, bounded, *groups) if _add_up(numbers[names])), likely)


def _add_up(shares: pd.DataFrame) -> bool:
    """Say whether each row that has shares adds up to 1 or to 100. A row of zeros at step 0 does not count."""
    sums = shares.dropna(how="all").sum(axis=1).loc[lambda sums: sums != 0]
    return len(sums) > 0 and any(((sums / whole - 1).abs() <= SHARE_TOLERANCE).all() for whole in (1, 100))


def _like_share(values: pd.Series) -> bool:
    """Above 1, a percentage is told from a measurement by being whole or by staying the same for a while."""
    return bool(values.max() <= 1 or (values % 1 == 0).all() or values.nunique() <= len(values) / 2)


def _group(name: str) -> str:
    return name.rpartition("/")[0]


def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(map(words.fullmatch, re.split(r"[\W_]+", name.rpartition(" - ")[2])))
