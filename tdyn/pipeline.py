"""The stages, wired together. Each first does what it needs and finds missing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import xarray as xr

from crosscoders import InputError, Workspace
from crosscoders.team import ALONE, Team
from crosscoders.workspace import GB, default_device, silently
from tdyn.backtest import LEAST_CHECKPOINTS, backtest_series, choose_cutoffs
from tdyn.cache import Cache
from tdyn.check import Overview, check_series, overview, refuse_full_disk
from tdyn.code_view import CodeView
from tdyn.config import Config, load_config
from tdyn.cutoff import Study
from tdyn.dictionary import checkpoint_dictionary
from tdyn.domains import probe_domains
from tdyn.experiments import Experiment, Method
from tdyn.extract import extract
from tdyn.fit import choose_settings, fit_inputs, fit_series
from tdyn.forecasting import forecast_series
from tdyn.hub import Downloads
from tdyn.intervene import intervene_series
from tdyn.lineage import trace_series
from tdyn.pilots import Pilot
from tdyn.progress import ConsoleProgress, console
from tdyn.promotion import promoted_tokens
from tdyn.report import write_report
from tdyn.results import Run
from tdyn.schedules import Schedule, read_given_exposure
from tdyn.shared_code import encode_texts
from tdyn.sources import Activations, FileActivations, ModelActivations
from tdyn.store import Store, write_json
from tdyn.stored_forecast import stored_forecasts
from tdyn.summary import summarise
from tdyn.targets import Question, pose_question
from tdyn.task_config import Baseline, parse_task
from tdyn.tasks import Task, choose_tasks, make_task
from tdyn.tracking import log_run
from tdyn.trial import Trial


class Pipeline:
    """One analysis of one series. Every stage returns the run folder, opened."""

    def __init__(
        self, config: Config | Path | str, out: Path | str, *, progress: bool = True, distributed: bool = False
    ) -> None:
        """With `distributed`, the processes that `torchrun` started share the work, and must make the same calls."""
        self.config = config if isinstance(config, Config) else load_config(config)
        self._store, self._team = Store(out), Team.of_torchrun() if distributed else ALONE
        if self.config.features_of == self._store.folder:
            raise InputError(
                f"features_of names {self._store.folder}, which is the folder to be written: choose another"
            )
        self._progress, self._speaks = ConsoleProgress(), progress and self._team.leads
        device = torch.device(self.config.device or default_device())
        if device.type == "cuda" and self._team.size > 1:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"device is {device}, but torch sees {torch.cuda.device_count()} GPU(s)")
        shown = self._progress if self._speaks else silently
        self._workspace = Workspace(device, self.config.budget.memory, self._store.scratch, shown)
        self._exposure = read_given_exposure(self.config.exposure) if self.config.exposure else None
        self._cache = Cache(self._store.folder / "cache", self.config.budget.disk * GB)
        self._introduced = self._fitted = False

    @cached_property
    def source(self) -> Activations:
        if self.config.activations:
            return FileActivations(self.config.activations, self.config.seed, self._workspace)
        budget, own = self.config.budget.downloads, self._store.folder / "downloads" / f"rank-{self._team.rank}"
        downloads = Downloads(own, budget and budget * GB / self._team.size)
        source = ModelActivations(self.config, self._cache, downloads, self._workspace)
        if self._exposure and self._exposure.domains:
            for domain in probe_domains(source.table):
                if domain.lower() not in self._exposure.domains:
                    console.print(f"The exposure table has no column {domain!r}, so that domain counts as untrained.")
        return source

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self._exposure, self.source.checkpoints)

    @cached_property
    def _study(self) -> Study:
        pilots = [Pilot.open(folder) for folder in dict.fromkeys(self.config.pilots)]
        return Study(self.source, self.config, self._schedule, self._store, pilots)

    @cached_property
    def _question(self) -> Question:
        asked = [step for stored in stored_forecasts(self._store) for step in stored.about["steps"]]
        domains = probe_domains(self.source.table)
        return pose_question(self.source.steps, self.config.forecast, self._schedule, domains, asked)

    @property
    def _models(self) -> ModelActivations:
        if not isinstance(self.source, ModelActivations):
            raise InputError("interventions need the models, as does new text: give `series`, not `activations`")
        return self.source

    @cached_property
    def _tasks(self) -> list[Task]:
        return choose_tasks(self.config, self._models)

    def _overview(self, count: int) -> Overview:
        settings = choose_settings(self.source, self.config)
        self.source.describe(range(count))
        tasks = len(probe_domains(self.source.table)) or 1 if self.config.tasks is None else len(self.config.tasks)
        return overview(self.source, self.config, settings, count, tasks)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._store.locked() if self._team.leads else nullcontext():
            self._team.wait()
            try:
                yield
            finally:
                self._progress.close()
            self._team.wait()

    @contextmanager
    def _stage(self, count: int | None = None, publish: bool = False) -> Iterator[None]:
        """Only the first `count` checkpoints are looked at beforehand."""
        found = None if self._introduced else self._overview(count or len(self.source.steps))
        if found:
            self._cache.reserved = (found.disk_gb["results"] + found.disk_gb["temporary"]) * GB
        if self._team.leaders(self.source.steps) != self.source.steps:
            raise InputError("the series changed while the processes were listing it: run the command again")
        with self._locked():
            if found and self._team.leads:
                refuse_full_disk(found, self._store.folder)
            if found and self._speaks:
                console.print(found.about, found.cost, sep="\n")
            self._introduced = True
            yield
            if self._team.leads:
                self._write_up(publish)

    def _write_up(self, publish: bool) -> None:
        run = self._open()
        summary = summarise(run)
        write_json(run.folder / "summary.json", summary)
        # A report that is already there must never show other results than the summary.
        if run.has("fit") and (publish or (run.folder / "report.html").exists()):
            write_report(run, summary)
        else:
            (run.folder / "report.html").unlink(missing_ok=True)
        if publish:
            log_run(run, summary, self.config)

    def _open(self) -> Run:
        return Run(self._store.folder)

    def check(self) -> Overview:
        """Open every checkpoint, and refuse whatever `run` would. It downloads a series on the hub."""
        self._plan_run()
        found = self._overview(len(self.source.steps))
        if self._speaks:
            print(found, flush=True)
        with self._locked():
            refuse_full_disk(found, self._store.folder)
            check_series(self.source)
        return found

    def extract(self) -> Run:
        with self._stage():
            extract(self.source, self._store, len(self.source.steps), self._team)
        return self._open()

    def fit(self) -> Run:
        with self._stage():
            self._fit()
        return self._open()

    def lineage(self) -> Run:
        with self._stage():
            self._fit()
            self._trace()
        return self._open()

    def intervene(self) -> Run:
        with self._stage():
            self._intervene()
        return self._open()

    def forecast(self) -> Run:
        """Store a forecast, and score the earlier ones whose checkpoints have arrived."""
        study, question = self._study, self._question
        with self._stage(question.count):
            self._forecast(study, question)
        return self._open()

    def backtest(self) -> Run:
        """Every cutoff, at each horizon, and early to late."""
        study, cutoffs = self._study, choose_cutoffs(self.source.steps, self.config.backtest.start, few=None)
        with self._stage():
            self._fit()
            backtest_series(study, cutoffs, self._team)
        return self._open()

    def report(self) -> Run:
        """Write report.html and log to W&B, from the fit and whatever else is finished."""
        with self._stage(publish=True):
            self._fit()
        return self._open()

    def _plan_run(self) -> tuple[Study, Question | None, list[int]]:
        """With the cutoffs to backtest. Bad input should fail here, before the long stages."""
        steps, wanted = self.source.steps, self.config.forecast
        self._schedule.as_of(len(steps))
        if self._intervenes:
            _ = self._tasks
        question = self._question if wanted.until is not None or wanted.steps or wanted.plans or steps[1:] else None
        few = wanted.cutoffs if len(steps) >= LEAST_CHECKPOINTS else 0
        return self._study, question, choose_cutoffs(steps, self.config.backtest.start, few) if few else []

    @property
    def _intervenes(self) -> bool:
        return bool(self.config.series) and self.config.tasks != []

    def run(self) -> Run:
        """Every stage that the input allows, with a backtest of a few cutoffs."""
        study, question, cutoffs = self._plan_run()
        with self._stage(publish=True):
            if self._intervenes:
                self._intervene()
            else:
                self._fit()
            self._trace()
            if question:
                self._forecast(study, question)
            if cutoffs:
                backtest_series(study, cutoffs, self._team)
        return self._open()

    def encode(self, texts: str | Sequence[str]) -> CodeView:
        """New text in the fit's features. It runs the anchor checkpoints on that text."""
        source = self._models
        if self.config.features_of:
            raise InputError(f"these features are those of {self.config.features_of}: encode with that run's pipeline")
        self._need_fit()
        return encode_texts([texts] if isinstance(texts, str) else list(texts), source, self._store)

    def track(self, series: Any, out: Path | str, **changes: Any) -> Run:
        """Fit another series, which shares the tokenizer, with this one's features. `changes` are other config keys."""
        self._need_fit()
        own = dict.fromkeys(["exposure", "base_model"]) | {"series": series, "features_of": self._store.folder}
        config = self.config.changed(own | changes)
        return Pipeline(config, out, progress=self._speaks, distributed=self._team.size > 1).fit()

    def promoted_tokens(self, step: int) -> pd.DataFrame:
        """As `Run.promoted`, at any checkpoint."""
        source, index = self._models, self._index_of(step)
        self._need_fit()
        return promoted_tokens(source, index, partial(self._open().directions, step))

    def _index_of(self, step: int | None) -> int:
        steps = self.source.steps
        if step is not None and step not in steps:
            raise InputError(f"there is no step {step!r}: the series has {', '.join(map(str, steps))}")
        return steps.index(steps[-1] if step is None else step)

    def _need_fit(self, may_replace: bool = False) -> None:
        """Without writing the summary and the report anew, if the fit is there."""
        inputs = fit_inputs(self.source, self.config, self._schedule, self._store)
        if self._store.record("fit") and not self._store.made_from("fit", inputs) and not may_replace:
            raise InputError(
                f"the fit in {self._store.folder} is of another config, series or version of tdyn. To replace it, "
                "which numbers the features anew, call `fit()` first"
            )
        done = self._fitted and [record["inputs"] for record in self._store.current("fit").values()] == [inputs]
        if not self._team.leaders(done):
            self.fit()

    @contextmanager
    def experiment(self, task: Any, step: int | None = None, to: Baseline | None = None) -> Iterator[Experiment]:
        """Hold a checkpoint, by default the last, for ablations of your own.

        `task` is the name of one of the config's tasks, or anything that `tasks` may hold.
        """
        source, known = self._models, {each.name: each.config for each in self._tasks}
        wanted = parse_task(known.get(task, task) if isinstance(task, str) else task, to)
        chosen = make_task(wanted, self.config, source)
        index = self._index_of(step)
        reserved = [document for each in (*self._tasks, chosen) for document in each.documents]
        self._need_fit(may_replace=True)
        with self._locked():
            dictionary = checkpoint_dictionary(source, self._open(), index, reserved)
        with source.subject(index) as subject:
            yield Experiment(Trial(subject, dictionary, chosen.test, wanted.to), chosen.floor, self.config.seed)

    def indirect_effects(
        self, task: Any, steps: Sequence[int] | None = None, method: Method = "integrated", to: Baseline | None = None
    ) -> xr.DataArray:
        """(step, component, feature), by default at every checkpoint."""
        effects = []
        for step in self.source.steps if steps is None else steps:
            with self.experiment(task, step, to) as experiment:
                effects.append(experiment.indirect_effects(method).expand_dims(step=[step]))
        if not effects:
            raise InputError("`steps` is empty")
        return xr.concat(effects, "step")

    def _fit(self) -> None:
        fit_series(self.source, self.config, self._schedule, self._store, self._team)
        self._fitted = True

    def _trace(self) -> None:
        if self._team.leads:
            trace_series(self.source, self.config, self._schedule, self._store)
        self._team.wait()

    def _forecast(self, study: Study, question: Question) -> None:
        extract(self.source, self._store, question.count, self._team)
        if self._team.leads:
            forecast_series(study, question)
        self._team.wait()

    def _intervene(self) -> None:
        if not self._tasks:
            raise InputError("`tasks` is empty, so there is nothing to intervene on")
        self._fit()
        inputs = fit_inputs(self.source, self.config, self._schedule, self._store)
        intervene_series(self._models, self.config, self._tasks, self._store, inputs, self._team)
