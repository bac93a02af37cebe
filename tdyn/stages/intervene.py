"""The intervene stage: screen and ablate at every checkpoint, for every task."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd

from tdyn.causal.ablation import TaskRunners
from tdyn.causal.measure import measure_task
from tdyn.causal.tasks.task import Task
from tdyn.digest import digest
from tdyn.inputs.probe.domains import domain_features
from tdyn.model.activations import ModelActivations
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import load_table, save_tables, stack_tables
from tdyn.run_folder.store import Piece
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.interventions.links import measure_link_features, measure_links
from tdyn.stages.interventions.mechanisms import MechanismAblations
from tdyn.stages.readout import checkpoint_decoders

_INTERVENE = "intervene"

type _Tables = dict[tuple[str, str], dict[str, pd.DataFrame]]
"""It holds each task's rows, under the names of a result and of one of its tables."""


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
        return bool(self._lacking(step))

    def _lacking(self, step: int) -> list[str]:
        """List the results to be measured at a step. Each rests on the one before, so it is redone with that."""
        lacks = {_INTERVENE: not self._store.holds(self._pieces[step])}
        if self._links:
            lacks[names.LINKS] = any(lacks.values()) or self._lacks_links(step)
        if self._mechanisms:
            lacks[names.MECHANISM_EFFECTS] = any(lacks.values()) or self._lacks_mechanisms(step)
        return [result for result in lacks if lacks[result]]

    def _lacks_links(self, step: int) -> bool:
        return bool(self._links) and not self._store.holds(fingerprints.links(self._context, step))

    def _lacks_mechanisms(self, step: int) -> bool:
        return bool(self._mechanisms) and not self._store.holds(fingerprints.mechanism_effects(self._context, step))

    def publish(self) -> None:
        held = [step for step, piece in self._pieces.items() if self._store.holds(piece)]
        self._context.publish(_INTERVENE, map(names.interventions, held))
        if self._links:
            pieces = [names.at_step(names.LINKS, step) for step in held if not self._lacks_links(step)]
            self._context.publish(names.LINKS, pieces)
        if self._mechanisms:
            pieces = [names.at_step(names.MECHANISM_EFFECTS, step) for step in held if not self._lacks_mechanisms(step)]
            self._context.publish(names.MECHANISM_EFFECTS, pieces)

    def measure(self, index: int) -> None:
        step = self._source.steps[index]
        results = self._lacking(step)
        # It is first called while a piece is written, so that its time is counted.
        measured = cache(partial(self._measure, index, results))
        pieces: dict[str, Callable[[], Piece]] = {
            _INTERVENE: lambda: self._pieces[step],
            names.LINKS: partial(fingerprints.links, self._context, step),
            names.MECHANISM_EFFECTS: partial(fingerprints.mechanism_effects, self._context, step),
        }
        for result in results:
            with self._store.writing(pieces[result]()) as folder:
                own = {name: by_task for (owner, name), by_task in measured().items() if owner == result}
                save_tables(folder, {name: stack_tables(by_task, step) for name, by_task in own.items()})

    def _measure(self, index: int, results: list[str]) -> _Tables:
        """The tasks go one at a time, so that each one's unedited passes serve all the results and are then freed."""
        step, workspace = self._source.steps[index], self._source.workspace
        decoders = checkpoint_decoders(self._context, self._fit, index, self._tasks)
        tables: _Tables = defaultdict(dict)
        with self._source.hooked(index) as hooked:

            def each_task(label: str) -> Iterator[TaskRunners]:
                for task in workspace.progress(self._tasks, f"{label} step {step}"):
                    yield TaskRunners(hooked, decoders, task, workspace.budget, shortlist=True)

            for runners in each_task("Ablating"):
                self._measure_task(runners, step, results, tables)
            if self._links and step == self._last:
                self._measure_what_links_carry(each_task("Patching"), results, tables)
        return tables

    def _measure_task(self, runners: TaskRunners, step: int, results: list[str], tables: _Tables) -> None:
        task, config = runners.task, self._context.config
        seed = int(digest([config.seed, step, task.name])[:8], 16)
        if _INTERVENE in results:
            final = self._of_last_step(_INTERVENE, "coverage", step)
            followed = [] if final is None else final["component"][final["task"] == task.name].tolist()
            features = np.flatnonzero(self._domain_features.get(task.config.domain, []))
            for name, table in measure_task(runners, features, followed, config.intervene, seed).items():
                tables[_INTERVENE, name][task.name] = table
        if names.LINKS in results:
            coverage = self._table(_INTERVENE, "coverage", step, tables).query("task == @task.name")
            final = self._of_last_step(names.LINKS, "links", step)
            tables[names.LINKS, "links"][task.name] = measure_links(runners, self._links, coverage, final)
        if self._mechanisms and names.MECHANISM_EFFECTS in results:
            final = self._of_last_step(names.MECHANISM_EFFECTS, "effects", step)
            tables[names.MECHANISM_EFFECTS, "effects"][task.name] = self._mechanisms.measure(runners, seed, step, final)

    def _measure_what_links_carry(self, tasks: Iterator[TaskRunners], results: list[str], tables: _Tables) -> None:
        """This must wait for all the tasks' links, because each link is followed on the one where it matters most."""
        links = self._table(names.LINKS, "links", self._last, tables)
        for runners in tasks:
            if names.LINKS in results:
                tables[names.LINKS, "features"][runners.task.name] = measure_link_features(runners, links)
            if self._mechanisms and names.MECHANISM_EFFECTS in results:
                tables[names.MECHANISM_EFFECTS, "links"][runners.task.name] = self._mechanisms.on_links(runners, links)

    @cached_property
    def _domain_features(self) -> pd.DataFrame:
        return domain_features(self._fit.code.token_latents.domain_shares)

    def _table(self, result: str, name: str, step: int, measured: _Tables) -> pd.DataFrame:
        """Give a table as it has just been measured, or else as it is stored."""
        if (result, name) in measured:
            return stack_tables(measured[result, name], step)
        return load_table(self._store.folder / names.at_step(result, step), name)

    def _of_last_step(self, result: str, name: str, step: int) -> pd.DataFrame | None:
        return None if step == self._last else self._table(result, name, self._last, {})
