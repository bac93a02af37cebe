"""The part of the intervene stage that sets heads' learning coefficients beside their ablations."""

import numpy as np
import pandas as pd

from crosscoders import InputError
from crosscoders.data import EXCLUDED
from tdyn.causal.ablation import AblationRunner
from tdyn.causal.learning_coefficient import head_masks, learning_coefficient, load_sampler, text_losses
from tdyn.causal.steering import component_named
from tdyn.causal.tasks.task import Task, make_task
from tdyn.config.schema import Config
from tdyn.config.tasks import TaskConfig
from tdyn.model.activations import ModelActivations
from tdyn.progress import logger
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import save_tables, stack_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.readout import checkpoint_decoders

_MOST_SEQUENCES = 1024
"""The loss is over at most this many sequences of a domain. Each is run once before the chains start."""


def coefficient_tasks(config: Config, source: ModelActivations) -> list[Task]:
    """Give the loss on each domain that is asked for, and refuse whatever else would fail later."""
    wanted = config.learning_coefficients
    if not wanted.heads:
        return []
    load_sampler()
    for head in wanted.heads:
        if source.layout.components[component_named(head, source.layout)].kind != "head":
            raise InputError(f"learning_coefficients.heads names {head}, which is no head")
    if unknown := set(wanted.steps or ()) - set(source.steps):
        raise InputError(f"learning_coefficients.steps names {min(unknown)}, and the series has no such step")
    tasks = [TaskConfig(domain=domain) for domain in dict.fromkeys(wanted.domains)] or [TaskConfig()]
    return [make_task(task, config, source) for task in tasks]


def measure_coefficients(context: StageContext, source: ModelActivations, tasks: list[Task]) -> None:
    store, fit, wanted = context.store, StoredFit(context.store), context.config.learning_coefficients
    pieces = fingerprints.learning_coefficients(context, tasks, source)
    asked = [index for index, step in enumerate(source.steps) if step in pieces and step in (wanted.steps or pieces)]
    missing = [index for index in asked if not store.holds(pieces[source.steps[index]])]
    context.group.wait()
    for index in source.each(context.group.share(missing), "Sampling weights"):
        with store.writing(pieces[source.steps[index]]) as folder:
            save_tables(folder, {"coefficients": _measure(context, source, fit, tasks, index)})
    context.group.wait()
    context.publish(names.LEARNING_COEFFICIENTS, [piece.name for piece in pieces.values() if store.holds(piece)])


def _measure(
    context: StageContext, source: ModelActivations, fit: StoredFit, tasks: list[Task], index: int
) -> pd.DataFrame:
    config, step, tables = context.config, source.steps[index], {}
    heads = {head: source.layout.names.index(head) for head in config.learning_coefficients.heads}
    decoders = checkpoint_decoders(context, fit, index, tasks)
    with source.hooked(index) as hooked:
        for task in tasks:
            runner = AblationRunner(hooked, decoders, task.test)
            ablated = runner.estimate(runner.ablate([runner.components([component]) for component in heads.values()]))
            ids, rows = source.ids[_sequences(source.table, task.config.domain, config.seed)], []
            for head, component in heads.items():
                masks = head_masks(hooked, source.layout.components[component].layer, int(head.partition(".H")[2]))
                found = learning_coefficient(
                    hooked.model, masks, text_losses(ids), len(ids), config.learning_coefficients, config.seed
                )
                if np.isnan(found.effect):
                    logger.warning(
                        "A chain for %s diverged at step %d: lower learning_coefficients.step_size.", head, step
                    )
                rows.append({"component": head, "coefficient": found.effect, "low": found.low, "high": found.high})
            effects = {"effect": ablated.effect, "effect_low": ablated.low, "effect_high": ablated.high}
            tables[task.name] = pd.DataFrame(rows).assign(**effects, floor=task.floor)
    return stack_tables(tables, step)


def _sequences(table: pd.DataFrame, domain: str | None, seed: int) -> list[int]:
    table = table[table["fold"] != EXCLUDED]
    sequences = (table if domain is None else table[table["domain"] == domain])["sequence"].drop_duplicates()
    return sequences.sample(min(len(sequences), _MOST_SEQUENCES), random_state=seed).tolist()
