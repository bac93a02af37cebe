"""The intervene stage: screen and ablate at every checkpoint, for every task."""

import numpy as np
import pandas as pd

from tdyn.causal.measure import measure_task
from tdyn.causal.tasks import Task
from tdyn.config.schema import Config
from tdyn.digest import digest
from tdyn.inputs.probe.domains import domain_features
from tdyn.model.activations import ModelActivations
from tdyn.run_folder.fit_files import StoredFit
from tdyn.run_folder.table_files import load_table, save_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.readout import checkpoint_decoders


def intervene_series(context: StageContext, source: ModelActivations, tasks: list[Task]) -> None:
    """A step whose checkpoint is gone keeps what was measured there, if that was for the same tasks."""
    store, fit = context.store, StoredFit(context.store)
    pieces = fingerprints.interventions(context, tasks, source)
    present = {index: pieces[step] for index, step in enumerate(source.steps) if step in pieces}
    missing = [index for index, piece in present.items() if not store.holds(piece)]
    # The last goes first: the components that matter there are followed back, so that they can have an onset.
    last = max(present)
    for indices in [index for index in missing if index == last], [index for index in missing[::-1] if index != last]:
        for index in source.each(context.group.share(indices), "Intervening"):
            followed = {}
            if index != last:
                final = load_table(store.folder / present[last].name, "coverage")
                followed = final.groupby("task")["component"].agg(list).to_dict()
            with store.writing(present[index]) as folder:
                save_tables(folder, _intervene(source, context.config, tasks, fit, index, followed))
    context.group.wait()
    context.publish("intervene", [piece.name for piece in pieces.values() if store.holds(piece)])


def _intervene(
    source: ModelActivations,
    config: Config,
    tasks: list[Task],
    fit: StoredFit,
    index: int,
    followed: dict[str, list[str]],
) -> dict[str, pd.DataFrame]:
    """Measure one checkpoint. Each table has the rows of every task."""
    step, by_task = source.steps[index], {}
    own_features = domain_features(fit.code.token_latents.domain_shares)
    decoders = checkpoint_decoders(source, fit, index, tasks)
    with source.hooked(index) as hooked:
        for task in source.workspace.progress(tasks, f"Ablating step {step}"):
            features = np.flatnonzero(own_features.get(task.config.domain, []))
            seed = int(digest([config.seed, step, task.name])[:8], 16)
            by_task[task.name, step] = measure_task(
                hooked, decoders, task, features, followed.get(task.name, []), config.intervene, seed
            )
    keys = ["task", "step"]
    return {
        name: pd.concat({key: tables[name] for key, tables in by_task.items()}, names=keys).reset_index(keys)
        for name in by_task[tasks[0].name, step]
    }
