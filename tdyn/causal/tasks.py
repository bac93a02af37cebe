"""What effects are measured on: some text and a metric."""

import runpy
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from crosscoders import InputError
from crosscoders.data import EXCLUDED, HELD_OUT
from tdyn.causal.metrics import Examples, UserMetric, against_random_tokens, next_token_loss
from tdyn.causal.minimal_pairs import pair_examples, read_pairs
from tdyn.config.schema import Config, ProbeConfig
from tdyn.config.tasks import TaskConfig
from tdyn.digest import digest_files
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.tokenization import by_sequence, context_length, is_usable, tokenize_probe
from tdyn.model.activations import ModelActivations

_MOST_DEFAULT_DOMAINS = 8
_LEAST_EXAMPLES = 4
_LEAST_DOCUMENTS = 4 * _LEAST_EXAMPLES
_MARGIN_FLOOR = 0.02


@dataclass(frozen=True)
class Task:
    """The screen and the exact ablations get different examples, so that the one cannot flatter the other."""

    config: TaskConfig
    floor: float
    screen: Examples
    test: Examples
    reserve: Examples | None
    """Up to twice as many again, for what the test leaves unsettled."""
    all_pairs: Examples | None = None
    documents: list[int] = field(default_factory=list)
    """Those of the probe that it takes."""

    @property
    def name(self) -> str:
        return self.config.label


def wanted_tasks(config: Config, tokens: pd.DataFrame) -> list[TaskConfig]:
    """The config's tasks or, by default, the loss on each of the probe's largest domains."""
    if config.tasks is not None:
        return list(dict.fromkeys(config.tasks))
    sizes = _domain_sizes(tokens)
    large = sizes[sizes >= _LEAST_DOCUMENTS].nlargest(_MOST_DEFAULT_DOMAINS)
    return [TaskConfig(domain=domain) for domain in sorted(large.index)] or [TaskConfig()]


def make_tasks(config: Config, source: ModelActivations) -> list[Task]:
    tasks = [make_task(each, config, source) for each in wanted_tasks(config, source.table)]
    names = [task.name for task in tasks]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"two tasks are called {name!r}: give one a `name`")
    return tasks


def make_task(task: TaskConfig, config: Config, source: ModelActivations) -> Task:
    if task.metric == "margin":
        return _pair_task(task, config, source)
    table = source.table
    if task.path:
        documents = read_documents(ProbeConfig(path=task.path), source.tokenizer)
        table = tokenize_probe(documents, source.tokenizer, None, source.context, config.seed)
        source.check_ids(by_sequence(table, "token_id"))
    ranked = _rank_sequences(task, table, config.seed)
    # At least half of the probe's documents are left for fitting the readout.
    most = len(ranked) if task.path else len(ranked) // 2
    size = min(max(config.intervene.tokens // context_length(table), _LEAST_EXAMPLES), most // 2)
    end = min(4 * size, most)
    ids = by_sequence(table, "token_id")
    editable = torch.from_numpy(is_usable(ids.numpy(), source.tokenizer))
    function = None if task.metric in ("loss", "logit") else _load_function(task.metric)

    def examples(chosen: pd.DataFrame, seed: int) -> Examples:
        rows = torch.tensor(chosen["sequence"].to_numpy())
        text = ids[rows], editable[rows], torch.arange(len(rows))
        if function:
            own = UserMetric(function[0], ids[rows], task.label, version=function[1])
            own.fingerprint(
                source.vocabulary, 2, source.workspace.device
            )  # a faulty function should fail before the fit
            return Examples(*text, np.ones(len(rows)), own)
        metric = next_token_loss(ids[rows])
        if task.metric == "logit":
            metric = against_random_tokens(metric, source.vocabulary, seed)
        return Examples(*text, metric.scored.sum(1).numpy(), metric)

    return Task(
        task,
        floor=config.intervene.floor if task.floor is None else task.floor,
        screen=examples(ranked[size : 2 * size], config.seed + 1),
        test=examples(ranked[:size], config.seed),
        reserve=examples(ranked[2 * size : end], config.seed + 2) if end >= 3 * size else None,
        documents=[] if task.path else ranked["document"][:end].tolist(),
    )


def _domain_sizes(table: pd.DataFrame) -> pd.Series:
    if "domain" not in table:
        return pd.Series(dtype=int)
    return table[table["fold"] != EXCLUDED].groupby("domain", observed=True)["document"].nunique()


def _rank_sequences(task: TaskConfig, table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """One sequence a document keeps them independent. Text that the dictionary has not seen goes first."""
    pool, text = table[table["fold"] != EXCLUDED].drop_duplicates("sequence"), task.path or "the probe"
    if task.domain is not None:
        if task.domain not in (domains := _domain_sizes(table).index):
            known = ", ".join(domains) or "none"
            raise InputError(f"the task {task.label} needs the domain {task.domain!r}, and {text} has {known}")
        pool = pool[pool["domain"] == task.domain]
    pool = pool.sample(frac=1, random_state=seed).drop_duplicates("document")
    if len(pool) < _LEAST_DOCUMENTS:
        raise InputError(f"the task {task.label} needs {_LEAST_DOCUMENTS} documents, and {text} has {len(pool)}")
    return pool.sort_values("fold", key=lambda fold: fold != HELD_OUT, kind="stable", ignore_index=True)


def _load_function(metric: str | Callable[..., Any]) -> tuple[Callable[..., Any], str]:
    """With its version."""
    if callable(metric):
        return metric, uuid.uuid4().hex
    path, _, name = metric.rpartition(":")
    try:
        function = runpy.run_path(path).get(name)
    except (OSError, SyntaxError, ImportError) as error:
        raise InputError(f"cannot run the task file {path}: {error}") from error
    if not callable(function):
        raise InputError(f"{path} defines no function {name!r}")
    return function, digest_files([Path(path)])


def _pair_task(task: TaskConfig, config: Config, source: ModelActivations) -> Task:
    assert task.path is not None
    pairs = read_pairs(task.path, source.tokenizer, source.limit)
    if task.to == "counterfactual":
        for pair in pairs:
            if not pair.aligned:
                raise InputError(f"{pair.place} needs a `corrupt` prompt with as many tokens as its `clean` one")
    distinct = list({(tuple(pair.good), tuple(pair.bad)): pair for pair in pairs}.values())
    if len(distinct) < 2 * _LEAST_EXAMPLES:
        raise InputError(f"the task {task.label} needs {2 * _LEAST_EXAMPLES} different pairs, and has {len(distinct)}")
    everything = pair_examples(pairs, source.tokenizer)
    source.check_ids(torch.tensor([max(*pair.good, *pair.bad) for pair in pairs]))
    affordable = config.intervene.tokens * len(pairs) // everything.ids.numel()
    size = min(max(affordable, _LEAST_EXAMPLES), len(distinct) // 2)
    shuffled = [distinct[index] for index in np.random.default_rng(config.seed).permutation(len(distinct))]
    test, screen = (pair_examples(shuffled[start : start + size], source.tokenizer) for start in (0, size))
    reserve = pair_examples(shuffled[2 * size : 4 * size], source.tokenizer) if len(shuffled) >= 3 * size else None
    return Task(task, _MARGIN_FLOOR if task.floor is None else task.floor, screen, test, reserve, everything)
