"""The intervene stage: screen and ablate at every checkpoint, for every task."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np
import pandas as pd

from tdyn.causal.ablation import CheckpointDecoders
from tdyn.causal.measure import measure_task
from tdyn.causal.tasks.task import Task
from tdyn.digest import digest
from tdyn.inputs.probe.domains import domain_features
from tdyn.model.activations import ModelActivations
from tdyn.model.hooked import HookedCheckpoint
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import load_table, save_tables, stack_tables
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.interventions.links import measure_links
from tdyn.stages.interventions.mechanisms import MechanismAblations
from tdyn.stages.readout import checkpoint_decoders


def intervene_series(context: StageContext, source: ModelActivations, tasks: list[Task]) -> None:
    """A step whose checkpoint is gone keeps what was measured there, if that was for the same tasks."""
    stage = _Stage(context, source, tasks)
    if not context.config.links.count:
        context.on_leader(lambda _: context.store.withdraw(names.LINKS))
    missing = [index for index in stage.indices[::-1] if stage.lacks(source.steps[index])]
    context.group.wait()
    # The last goes first: what matters there is followed back, so that it can have an onset.
    last = stage.indices[-1]
    for indices in [index for index in missing if index == last], [index for index in missing if index != last]:
        for index in source.each(context.group.share(indices), "Intervening"):
            stage.measure(index)
        context.group.wait()
    stage.publish()


class _Stage:
    """A checkpoint has a piece for its edges, features and components, one for links, and one for any mechanisms."""

    def __init__(self, context: StageContext, source: ModelActivations, tasks: list[Task]) -> None:
        self._context = context
        self._source = source
        self._tasks = tasks
        self._store, self._fit = context.store, StoredFit(context.store)
        self._pieces = fingerprints.interventions(context, tasks, source)
        self.indices = [index for index, step in enumerate(source.steps) if step in self._pieces]
        self._last = source.steps[self.indices[-1]]
        self._links = context.config.links.count
        self._mechanisms = None
        if self._store.published(names.MECHANISMS):
            self._mechanisms = MechanismAblations(self._store, self._fit)

    def lacks(self, step: int) -> bool:
        return not self._store.holds(self._pieces[step]) or self._lacks_links(step) or self._lacks_mechanisms(step)

    def _lacks_links(self, step: int) -> bool:
        return bool(self._links) and not self._store.holds(fingerprints.links(self._context, step))

    def _lacks_mechanisms(self, step: int) -> bool:
        return bool(self._mechanisms) and not self._store.holds(fingerprints.mechanism_effects(self._context, step))

    def publish(self) -> None:
        held = [step for step, piece in self._pieces.items() if self._store.holds(piece)]
        self._context.publish("intervene", map(names.interventions, held))
        if self._links:
            pieces = [names.at_step(names.LINKS, step) for step in held if not self._lacks_links(step)]
            self._context.publish(names.LINKS, pieces)
        if self._mechanisms:
            pieces = [names.at_step(names.MECHANISM_EFFECTS, step) for step in held if not self._lacks_mechanisms(step)]
            self._context.publish(names.MECHANISM_EFFECTS, pieces)

    def measure(self, index: int) -> None:
        store, step = self._store, self._source.steps[index]
        seed = self._context.config.seed
        tasks = [(task, int(digest([seed, step, task.name])[:8], 16)) for task in self._tasks]
        with ExitStack() as held:

            @cache
            def opened() -> tuple[HookedCheckpoint, CheckpointDecoders]:
                """It is called while a piece is written, so that its time is counted."""
                decoders = checkpoint_decoders(self._source, self._fit, index, self._tasks)
                return held.enter_context(self._source.hooked(index)), decoders

            if not store.holds(self._pieces[step]):
                with store.writing(self._pieces[step]) as folder:
                    save_tables(folder, self._measure_tasks(*opened(), tasks, step))
            if self._lacks_links(step):
                with store.writing(fingerprints.links(self._context, step)) as folder:
                    coverage = load_table(store.folder / names.interventions(step), "coverage")
                    final = self._of_last_step(names.LINKS, "links", step)
                    save_tables(folder, measure_links(*opened(), self._tasks, step, self._links, coverage, final))
            if self._mechanisms and self._lacks_mechanisms(step):
                with store.writing(fingerprints.mechanism_effects(self._context, step)) as folder:
                    final = self._of_last_step(names.MECHANISM_EFFECTS, "effects", step)
                    save_tables(folder, {"effects": self._mechanisms.measure(*opened(), tasks, step, final)})
                    if self._links and step == self._last:
                        links = load_table(store.folder / names.at_step(names.LINKS, step), "links")
                        save_tables(folder, {"links": self._mechanisms.on_links(*opened(), self._tasks, step, links)})

    def _of_last_step(self, result: str, table: str, step: int) -> pd.DataFrame | None:
        return None if step == self._last else load_table(self._store.folder / names.at_step(result, self._last), table)

    def _measure_tasks(
        self, hooked: HookedCheckpoint, decoders: CheckpointDecoders, tasks: Sequence[tuple[Task, int]], step: int
    ) -> dict[str, pd.DataFrame]:
        """Each table has the rows of every task."""
        final = self._of_last_step("intervene", "coverage", step)
        followed = {} if final is None else final.groupby("task")["component"].agg(list).to_dict()
        own_features, by_task = domain_features(self._fit.code.token_latents.domain_shares), {}
        for task, seed in self._source.workspace.progress(tasks, f"Ablating step {step}"):
            features = np.flatnonzero(own_features.get(task.config.domain, []))
            by_task[task.name] = measure_task(
                hooked, decoders, task, features, followed.get(task.name, []), self._context.config.intervene, seed
            )
        return {
            name: stack_tables({task: tables[name] for task, tables in by_task.items()}, step)
            for name in by_task[self._tasks[0].name]
        }
