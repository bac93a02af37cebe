"""The text on which effects are measured."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from crosscoders import InputError
from crosscoders.folds import EXCLUDED, HELD_OUT
from tdyn.probe import context_length

_MOST_DEFAULT_DOMAINS = 8
_LEAST_SEQUENCES = 4
_LEAST_DOCUMENTS = 4 * _LEAST_SEQUENCES


@dataclass(frozen=True)
class Task:
    """Next-token loss. The screen and the exact ablations get sequences from different documents."""

    name: str
    screen: np.ndarray
    test: np.ndarray


def choose_tasks(names: list[str] | None, table: pd.DataFrame, tokens: int, seed: int) -> list[Task]:
    """By default, the loss on each of the probe's largest domains."""
    sequences = table[table["fold"] != EXCLUDED].drop_duplicates("sequence")
    sizes = pd.Series()
    if "domain" in table:
        sizes = sequences.groupby("domain", observed=True)["document"].nunique()
    if names is None:
        large = sizes[sizes >= _LEAST_DOCUMENTS].nlargest(_MOST_DEFAULT_DOMAINS) if len(sizes) else sizes
        names = [f"loss:{domain}" for domain in sorted(large.index)] or ["loss"]
    count = max(tokens // context_length(table), _LEAST_SEQUENCES)
    tasks = []
    for name in dict.fromkeys(names):
        known = ["loss", *(f"loss:{domain}" for domain in sizes.index)]
        if name not in known:
            raise InputError(f"there is no task {name!r}: this probe allows {', '.join(known)}")
        pool = sequences if name == "loss" else sequences[sequences["domain"] == name.removeprefix("loss:")]
        # One sequence a document keeps them independent. Text the dictionary has not seen goes first.
        pool = pool.sample(frac=1, random_state=seed).drop_duplicates("document")
        if len(pool) < _LEAST_DOCUMENTS:
            raise InputError(f"the task {name} needs {_LEAST_DOCUMENTS} documents, and the probe has {len(pool)}")
        ranked = pool.sort_values("fold", key=lambda fold: fold != HELD_OUT, kind="stable")["sequence"].to_numpy(
            copy=True
        )
        # At least half of a domain's documents are left for fitting the readout.
        size = min(count, len(pool) // 4)
        tasks.append(Task(name, screen=ranked[size : 2 * size], test=ranked[:size]))
    return tasks
