"""The part of the intervene stage that ablates whole mechanisms."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tdyn.causal.ablation import AblationRunner, CheckpointDecoders, Edge
from tdyn.causal.circuits.links import as_links, links_to_follow, patch_mechanisms
from tdyn.causal.circuits.paths import PathPatcher
from tdyn.causal.measure import measure_mechanisms
from tdyn.causal.tasks.task import Task
from tdyn.model.hooked import HookedCheckpoint
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import load_table, stack_tables
from tdyn.run_folder.store import Store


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

    def measure(
        self,
        hooked: HookedCheckpoint,
        decoders: CheckpointDecoders,
        tasks: Sequence[tuple[Task, int]],
        step: int,
        final: pd.DataFrame | None,
    ) -> pd.DataFrame:
        """Each task comes with a seed. `final` is this method's table for the last step, or None at that step."""
        tables = []
        for task, seed in tasks:
            edge_sets = {mechanism: self._present(mechanism, decoders) for mechanism in self._chosen(task, step, final)}
            tables.append(measure_mechanisms(hooked, decoders, task, edge_sets, seed).assign(task=task.name, step=step))
        table = pd.concat(tables, ignore_index=True)
        return table.set_index(["mechanism", "task", "step"]).reset_index()

    def on_links(
        self,
        hooked: HookedCheckpoint,
        decoders: CheckpointDecoders,
        tasks: Sequence[Task],
        step: int,
        links: pd.DataFrame,
    ) -> pd.DataFrame:
        """Patch the followed ones of these links, with each mechanism's present edges in turn as the source."""
        features = defaultdict(list)
        for mechanism in self._formed.index:
            for component, feature in self._present(mechanism, decoders):
                features[mechanism, self._fit.layout.names[component]].append(feature)
        followed, tables = links_to_follow(links), {}
        for task in tasks:
            test = PathPatcher(AblationRunner(hooked, decoders, task.test, task.config.to))
            own = as_links(followed[followed["task"] == task.name])
            tables[task.name] = patch_mechanisms(test, own, features, task.floor)
        return stack_tables(tables, step)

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
