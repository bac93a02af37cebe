"""The intervene stage: screen and ablate at every checkpoint, for every task."""

import numpy as np
import pandas as pd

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
    source: ModelActivations, config: Config, tasks: list[Task], store: Store, fit_inputs: dict[str, str]
) -> None:
    run = Run(store.folder)
    asked = digest([[task.identity(source) for task in tasks], config.intervene.model_dump()])
    inputs = fit_inputs | store.fit_identity() | {"tasks": asked}
    reserved = [document for task in tasks for document in task.documents]
    own = domain_features(run.domain_shares)
    pieces = [f"intervene/step-{step}" for step in source.steps]
    missing = [index for index, piece in enumerate(pieces) if not store.reuse(piece, inputs)]
    # The last goes first: the components that matter there are followed back, so that they can have an onset.
    for index in source.workspace.progress(missing[::-1], "Intervening"):
        step, followed = source.steps[index], {}
        if step != source.steps[-1]:
            final = pd.read_parquet(store.folder / pieces[-1] / "coverage.parquet")
            followed = final.groupby("task")["component"].agg(list).to_dict()
        with store.writing(pieces[index], inputs) as folder:
            dictionary, found = checkpoint_dictionary(source, run, index, reserved), {}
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
