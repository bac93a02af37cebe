"""The part of the intervene stage that ablates whole mechanisms."""

from collections import defaultdict

import numpy as np
import pandas as pd

from tdyn.causal.ablation import CheckpointDecoders, Edge, TaskRunners
from tdyn.causal.circuits.links import patch_mechanisms
from tdyn.causal.circuits.paths import PathPatcher
from tdyn.causal.measure import measure_mechanisms
from tdyn.causal.tasks.task import Task
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import load_table
from tdyn.run_folder.store import Store
from tdyn.stages.interventions.links import followed_links


class MechanismAblations:
    """It chooses which mechanisms to ablate on which tasks, since all of them at every step would double the stage.

    At the last step, and at the first by which it has formed, a mechanism is tried on every task. At the other steps it
    is tried on the task for which it matters most at the last.
    """

    def __init__(self, store: Store, fit: StoredFit) -> None:
        self._fit = fit
        mechanisms = load_table(store.folder / names.MECHANISMS, "mechanisms").set_index("mechanism")
        self._formed = mechanisms["end"].map(lambda end: next(step for step in fit.steps if step >= end))
        edges = load_table(store.folder / names.MECHANISMS, "edges")
        self._edges = edges.assign(component=edges["component"].map(fit.layout.names.index))

    def measure(self, runners: TaskRunners, seed: int, step: int, final: pd.DataFrame | None) -> pd.DataFrame:
        """Make one task's rows. `final` has every task's at the last step, and is None at that step."""
        chosen = self._chosen(runners.task, step, final)
        return measure_mechanisms(runners, {each: self._present(each, runners.dictionary) for each in chosen}, seed)

    def on_links(self, runners: TaskRunners, links: pd.DataFrame) -> pd.DataFrame:
        """Patch the links that are followed on this task, with each mechanism's present edges in turn as the source."""
        features = defaultdict(list)
        for mechanism in self._formed.index:
            for component, feature in self._present(mechanism, runners.dictionary):
                features[mechanism, self._fit.layout.names[component]].append(feature)
        task = runners.task
        return patch_mechanisms(PathPatcher(runners.test), followed_links(links, task.name), features, task.floor)

    def _chosen(self, task: Task, step: int, final: pd.DataFrame | None) -> list[int]:
        if final is None:
            return self._formed.index.tolist()
        clear = final[final["low"] > final["floor"]]
        leading = clear.loc[clear.groupby("mechanism")["effect"].idxmax()]
        followed = self._formed.index.isin(leading["mechanism"][leading["task"] == task.name])
        return self._formed.index[followed | (self._formed == step)].tolist()

    def _present(self, mechanism: int, decoders: CheckpointDecoders) -> list[Edge]:
        own = self._edges[self._edges["mechanism"] == mechanism][["component", "feature"]].to_numpy(np.int64)
        return own[decoders.mask[*own.T]].tolist()
