"""What effects are measured on: some text and a metric."""

import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from crosscoders import InputError
from crosscoders.data import EXCLUDED, HELD_OUT
from tdyn.causal.tasks.metrics import Examples, MetricFunction, UserMetric, against_random_tokens, next_token_loss
from tdyn.causal.tasks.minimal_pairs import pair_examples, read_pairs
from tdyn.config.schema import Config, ProbeConfig
from tdyn.config.tasks import TaskConfig
from tdyn.digest import digest_files
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.probe.domains import refuse_two_spellings
from tdyn.inputs.probe.encoding import is_usable
from tdyn.inputs.probe.tokenization import by_sequence, context_length, tokenize_probe
from tdyn.inputs.user_functions import load_function
from tdyn.model.activations import ModelActivations

_MOST_DEFAULT_DOMAINS = 8
"""Every task is screened and ablated at every checkpoint, so this bounds the time that the default takes."""
_LEAST_EXAMPLES = 4
"""The screen and the test each get at least this many, whatever the budget, so that they can have an interval."""
_LEAST_DOCUMENTS = 4 * _LEAST_EXAMPLES
"""This many give the screen and the test their least, and leave half for fitting the readout."""
_MARGIN_FLOOR = 0.02
"""A margin is in nats per pair, and not per token, so it has a default floor of its own."""


@dataclass(frozen=True)
class Task:
    """A task's examples. The screen and the exact test get different ones, so that neither flatters the other."""

    config: TaskConfig
    floor: float
    """This is the least effect that matters."""
    screen: Examples
    test: Examples
    reserve: Examples | None
    """It has up to twice as many examples as the test, for what that leaves unsettled."""
    all_pairs: Examples | None = None
    """Accuracy on minimal pairs is measured on the whole file."""
    documents: list[int] = field(default_factory=list)
    """The task takes these documents of the probe, so the readout must not be fitted on them."""

    @property
    def name(self) -> str:
        return self.config.label


class _UserFunction(NamedTuple):
    function: MetricFunction
    version: str


def wanted_tasks(config: Config, tokens: pd.DataFrame) -> list[TaskConfig]:
    """List the config's tasks or, by default, the loss on each of the probe's largest domains.

    If no domain has enough documents, the default is the loss on the whole probe.
    """
    if config.tasks is not None:
        return list(dict.fromkeys(config.tasks))
    return [TaskConfig(domain=domain) for domain in default_domains(tokens)] or [TaskConfig()]


def default_domains(tokens: pd.DataFrame) -> list[str]:
    """List the probe's largest domains, of those that have enough documents for a task."""
    sizes = _domain_sizes(tokens)
    return sorted(sizes[sizes >= _LEAST_DOCUMENTS].nlargest(_MOST_DEFAULT_DOMAINS).index)


def make_tasks(config: Config, source: ModelActivations) -> list[Task]:
    tasks = [make_task(task, config, source) for task in wanted_tasks(config, source.table)]
    names = [task.name for task in tasks]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"two tasks are called {name!r}: give one a `name`")
    return tasks


def make_task(task: TaskConfig, config: Config, source: ModelActivations) -> Task:
    """Read a task's text, and share it among the screen, the test and the reserve."""
    return _pair_task(task, config, source) if task.metric == "margin" else _text_task(task, config, source)


def _text_task(task: TaskConfig, config: Config, source: ModelActivations) -> Task:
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
    user = None if task.metric in ("loss", "logit") else _load_function(task.metric)

    def examples(chosen: pd.DataFrame, seed: int) -> Examples:
        rows = torch.tensor(chosen["sequence"].to_numpy())
        owners = torch.arange(len(rows))
        if user:
            user_metric = UserMetric(user.function, ids[rows], task.label, user.version)
            # It is tried here so that a faulty function fails before the fit.
            user_metric.fingerprint(source.vocabulary, count=2, device=source.workspace.device)
            return Examples(ids[rows], editable[rows], owners, np.ones(len(rows)), user_metric)
        metric = next_token_loss(ids[rows])
        if task.metric == "logit":
            metric = against_random_tokens(metric, source.models.shared_vocabulary(), seed)
        return Examples(ids[rows], editable[rows], owners, metric.scored.sum(1).numpy(), metric)

    return Task(
        task,
        floor=config.intervene.floor if task.floor is None else task.floor,
        screen=examples(ranked[size : 2 * size], config.seed + 1),
        test=examples(ranked[:size], config.seed),
        reserve=examples(ranked[2 * size : end], config.seed + 2) if end >= 3 * size else None,
        documents=[] if task.path else ranked["document"][:end].tolist(),
    )


def _domain_sizes(table: pd.DataFrame) -> pd.Series:
    """Count each domain's documents that have a usable token."""
    if "domain" not in table:
        return pd.Series(dtype=int)
    return table[table["fold"] != EXCLUDED].groupby("domain", observed=True)["document"].nunique()


def _rank_sequences(task: TaskConfig, table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Draw one sequence from each document, which keeps them independent. Those that the fit has not seen go first."""
    pool = table[table["fold"] != EXCLUDED].drop_duplicates("sequence")
    text = task.path or "the probe"
    if task.domain is not None:
        if task.domain not in (domains := _domain_sizes(table).index):
            refuse_two_spellings([task.domain, *domains], f"{text}, with the task {task.label},")
            known = ", ".join(domains) or "none"
            raise InputError(f"the task {task.label} needs the domain {task.domain!r}, and {text} has {known}")
        pool = pool[pool["domain"] == task.domain]
    pool = pool.sample(frac=1, random_state=seed).drop_duplicates("document")
    if len(pool) < _LEAST_DOCUMENTS:
        raise InputError(f"the task {task.label} needs {_LEAST_DOCUMENTS} documents, and {text} has {len(pool)}")
    return pool.sort_values("fold", key=lambda fold: fold != HELD_OUT, kind="stable", ignore_index=True)


def _load_function(metric: str | MetricFunction) -> _UserFunction:
    """`metric` is the function itself, or FILE.py:FUNCTION."""
    if callable(metric):
        return _UserFunction(metric, uuid.uuid4().hex)
    function, path = load_function(metric, "task")
    return _UserFunction(function, digest_files([path]))


def _pair_task(task: TaskConfig, config: Config, source: ModelActivations) -> Task:
    assert task.path is not None
    pairs = read_pairs(task.path, source.tokenizer, source.models.longest_context, as_written=task.as_written)
    if task.to == "counterfactual":
        for pair in pairs:
            if not pair.aligned:
                raise InputError(f"{pair.place} needs a `corrupt` prompt with as many tokens as its `clean` one")
    distinct = list({(tuple(pair.good), tuple(pair.bad)): pair for pair in pairs}.values())
    if len(distinct) < 2 * _LEAST_EXAMPLES:
        raise InputError(f"the task {task.label} needs {2 * _LEAST_EXAMPLES} different pairs, and has {len(distinct)}")
    all_pairs = pair_examples(pairs, source.tokenizer)
    source.check_ids(torch.tensor([max(*pair.good, *pair.bad) for pair in pairs]))
    affordable = config.intervene.tokens * len(pairs) // all_pairs.ids.numel()
    size = min(max(affordable, _LEAST_EXAMPLES), len(distinct) // 2)
    shuffled = [distinct[index] for index in np.random.default_rng(config.seed).permutation(len(distinct))]
    return Task(
        task,
        floor=_MARGIN_FLOOR if task.floor is None else task.floor,
        screen=pair_examples(shuffled[size : 2 * size], source.tokenizer),
        test=pair_examples(shuffled[:size], source.tokenizer),
        reserve=pair_examples(shuffled[2 * size : 4 * size], source.tokenizer) if len(shuffled) >= 3 * size else None,
        all_pairs=all_pairs,
    )
