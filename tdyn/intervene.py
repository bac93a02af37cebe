"""The intervene stage: screen and ablate at every checkpoint, for every task."""

from pathlib import Path

import numpy as np
import pandas as pd

from crosscoders.team import Team
from tdyn.causal import measure_task
from tdyn.config import Config
from tdyn.dictionary import checkpoint_dictionary
from tdyn.digest import digest
from tdyn.domains import domain_features
from tdyn.results import Run
from tdyn.sources import ModelActivations
from tdyn.store import Store
from tdyn.tasks import Task


def intervene_series(
    source: ModelActivations, config: Config, tasks: list[Task], store: Store, fit_inputs: dict[str, str], team: Team
) -> None:
    run = Run(store.folder)
    asked = team.leaders(digest([[task.identity(source) for task in tasks], config.intervene.model_dump()]))
    inputs = fit_inputs | store.identity("fit") | {"tasks": asked}
    pieces = [f"intervene/step-{step}" for step in source.steps]
    missing = [index for index, piece in enumerate(pieces) if not store.reuse(piece, inputs)]
    # The last goes first: the components that matter there are followed back, so that they can have an onset.
    last = len(pieces) - 1
    for indices in [index for index in missing if index == last], [index for index in missing[::-1] if index != last]:
        for index in source.each(team.share(indices), "Intervening"):
            followed = {}
            if index != last:
                final = pd.read_parquet(store.folder / pieces[-1] / "coverage.parquet")
                followed = final.groupby("task")["component"].agg(list).to_dict()
            with store.writing(pieces[index], inputs) as folder:
                _intervene(source, config, tasks, run, index, followed, folder)
    team.wait()


def _intervene(
    source: ModelActivations,
    config: Config,
    tasks: list[Task],
    run: Run,
    index: int,
    followed: dict[str, list[str]],
    folder: Path,
) -> None:
    step, own, found = source.steps[index], domain_features(run.domain_shares), {}
    dictionary = checkpoint_dictionary(source, run, index, [each for task in tasks for each in task.documents])
    with source.subject(index) as subject:
        for task in source.workspace.progress(tasks, f"Ablating step {step}"):
            features = np.flatnonzero(own.get(task.config.domain, []))
            seed = int(digest([config.seed, step, task.name])[:8], 16)
            found[task.name, step] = measure_task(
                subject, dictionary, task, features, followed.get(task.name, []), config.intervene, seed
            )
    for name in found[tasks[0].name, step]:
        table = pd.concat({key: tables[name] for key, tables in found.items()}, names=["task", "step"])
        table.reset_index(["task", "step"]).to_parquet(folder / f"{name}.parquet", index=False)
