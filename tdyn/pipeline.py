"""The stages, wired together. Each first does what it needs and finds missing."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import xarray as xr

from crosscoders import InputError, Workspace
from crosscoders.runtime import GB, SINGLE_PROCESS, ProcessGroup, default_device, silently, torch_defaults
from tdyn.causal.ablation import CheckpointDecoders, TaskRunners
from tdyn.causal.direct_path import promoted_tokens
from tdyn.causal.experiment import Experiment, Method
from tdyn.causal.steering import Steering, Target
from tdyn.causal.tasks.task import Task, make_task, make_tasks
from tdyn.config.schema import Config, SeriesConfig, load_config
from tdyn.config.tasks import Baseline, parse_task
from tdyn.export.delphi import write_delphi
from tdyn.export.saelens import write_sae
from tdyn.inputs.exposure.sources import Schedule, read_given_exposure
from tdyn.inputs.probe.domains import probe_domains
from tdyn.inputs.series.catalog import Catalog
from tdyn.inputs.series.checkpoints import steps_on_hand
from tdyn.inputs.series.hub import Downloads
from tdyn.interpret.views import Views
from tdyn.model.activation_files import FileActivations
from tdyn.model.activations import Activations, ModelActivations
from tdyn.model.cache import Cache
from tdyn.model.hooks.twin_pass import in_two_passes
from tdyn.progress import ConsoleProgress, console, logger
from tdyn.report.write_up import report_run, store_judgements, write_up
from tdyn.results.run import Run
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.store import Store
from tdyn.run_folder.token_latents import TokenLatents
from tdyn.stages import fingerprints
from tdyn.stages.backtest import LEAST_CHECKPOINTS, backtest_series, choose_cutoffs
from tdyn.stages.check import check_series
from tdyn.stages.context import StageContext
from tdyn.stages.cost.overview import JobOverview, overview, refuse_full_disk
from tdyn.stages.cost.work import Wanted
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import ForecastRequest
from tdyn.stages.cutoff.stored_outcomes import unscored_steps
from tdyn.stages.extract import extract_checkpoints, extract_series
from tdyn.stages.fit import fit_series
from tdyn.stages.fitting.code import encode_texts
from tdyn.stages.forecast import continued_history, forecast_request, forecast_series, past_is_gone
from tdyn.stages.intervene import intervene_series
from tdyn.stages.interventions.learning_coefficients import coefficient_tasks, measure_coefficients
from tdyn.stages.lineage import trace_series
from tdyn.stages.readout import checkpoint_decoders

_CHANGE_NO_RESULT = ("wandb", "budget", "device")


class Pipeline:
    """One analysis of one series. Every stage returns the run folder, opened."""

    def __init__(
        self, config: Config | Path | str, out: Path | str, *, progress: bool = True, distributed: bool = False
    ) -> None:
        """With `distributed`, the processes that `torchrun` started share the work, and must make the same calls."""
        self.config = config if isinstance(config, Config) else load_config(config)
        self._store = Store(out)
        self._group = ProcessGroup.of_torchrun() if distributed else SINGLE_PROCESS
        if self.config.features_of == self._store.folder:
            raise InputError(
                f"features_of names {self._store.folder}, which is the folder to be written: choose another"
            )
        self._progress = ConsoleProgress()
        self._speaks = progress and self._group.is_leader
        device = _choose_device(self.config.device, self._group)
        shown = self._progress if self._speaks else silently
        self._workspace = Workspace(device, self.config.budget.memory, self._store.scratch, shown)
        self._exposure = read_given_exposure(self.config.exposure) if self.config.exposure else None
        self._cache = Cache(self._store.folder / names.CACHE, self.config.budget.disk * GB)
        self._catalog = Catalog(self._group)

    @cached_property
    def source(self) -> Activations:
        if self.config.activations:
            return FileActivations(self.config.activations, self.config.seed, self._workspace)
        source = self._open_models()
        if self._exposure:
            self._exposure.check_domains(probe_domains(source.table))
        return source

    def _open_models(self, also: Collection[int] = ()) -> ModelActivations:
        budget, own = self.config.budget.downloads, self._store.folder / names.DOWNLOADS / f"rank-{self._group.rank}"
        downloads = Downloads(own, budget and budget * GB / self._group.size)
        return ModelActivations.from_config(self.config, self._cache, downloads, self._workspace, also, self._catalog)

    def _outcome_source(self) -> Activations:
        """Give the series with any steps that `series.count` left out, but at which a forecast waits to be scored."""
        series = self.config.series
        if not isinstance(series, SeriesConfig) or series.count is None:
            return self.source
        waiting = {step for steps in unscored_steps(self._store).values() for step in steps}
        left_out = self._group.broadcast(waiting & steps_on_hand(series, self._catalog) - set(self.source.steps))
        return self._open_models(left_out) if left_out else self.source

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self._exposure, self.source.checkpoints)

    @cached_property
    def _pilots(self) -> list[Pilot]:
        return [Pilot.open(folder) for folder in dict.fromkeys(self.config.pilots)]

    @cached_property
    def _views(self) -> Views:
        return Views.from_config(self.config, self.source)

    def _context(self) -> StageContext:
        """It is made anew for each call, because the run that `features_of` names may have been fitted again."""
        return StageContext(
            self.source, self.config, self._schedule, self._store, self._group, self._catalog, self._views
        )

    @cached_property
    def _request(self) -> ForecastRequest:
        return forecast_request(self._context())

    @property
    def _models(self) -> ModelActivations:
        if not isinstance(self.source, ModelActivations):
            raise InputError("interventions need the models, as does new text: give `series`, not `activations`")
        return self.source

    @cached_property
    def _tasks(self) -> list[Task]:
        return make_tasks(self.config, self._models)

    @cached_property
    def _coefficient_tasks(self) -> list[Task]:
        return coefficient_tasks(self.config, self._models) if self.config.series else []

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._store.locked() if self._group.is_leader else nullcontext():
            self._group.wait()
            try:
                yield
            finally:
                self._progress.close()
            self._group.wait()

    @contextmanager
    def _stage(self, wanted: Wanted, publish: bool = False) -> Iterator[StageContext]:
        job = overview(context := self._context(), wanted)
        self._cache.reserved = job.needed_disk
        if self._group.broadcast(self.source.steps) != self.source.steps:
            raise InputError("the series changed while the processes were listing it: run the command again")
        with self._locked():
            if self._group.is_leader:
                refuse_full_disk(job, self._store)
            if job.seconds and self._speaks:
                console.print(job.about, job.cost, sep="\n")
            # What an older or interrupted tdyn measured is judged first, so that it is whole if it is superseded.
            context.on_leader(lambda _: store_judgements(self._store))
            yield context
            context.on_leader(lambda _: write_up(self._store, self.config.wandb if publish else None))

    def _open(self) -> Run:
        return Run(self._store.folder)

    @torch_defaults()
    def check(self) -> JobOverview:
        """Open every checkpoint, and refuse whatever `run` would. It downloads a series on the hub."""
        job = overview(self._context(), self._plan_run())
        if self._speaks:
            print(job, flush=True)
        with self._locked():
            refuse_full_disk(job, self._store)
            check_series(self.source)
        return job

    @torch_defaults()
    def extract(self) -> Run:
        """Run each checkpoint on the probe."""
        with self._stage(Wanted()) as context:
            extract_series(context)
        return self._open()

    @torch_defaults()
    def fit(self) -> Run:
        """Fit the masked dictionary, label its features, and measure each component's roles."""
        with self._stage(Wanted(fit=True)) as context:
            fit_series(context)
        return self._open()

    @torch_defaults()
    def lineage(self) -> Run:
        """Name each feature's births, splits and other events, and the mechanisms that they make up."""
        with self._stage(Wanted(fit=True, lineage=True)) as context:
            fit_series(context)
            trace_series(context)
        return self._open()

    @torch_defaults()
    def intervene(self) -> Run:
        """Screen every present edge and every link, and ablate the leading ones, for each task and checkpoint."""
        sampled = self._coefficient_tasks
        with self._stage(Wanted(fit=True, tasks=self._tasks, sampled=sampled)) as context:
            if not self._tasks:
                raise InputError("`tasks` is empty, so there is nothing to intervene on")
            fit_series(context)
            intervene_series(context, self._models, self._tasks)
            if sampled:
                measure_coefficients(context, self._models, sampled)
        return self._open()

    @torch_defaults()
    def forecast(self) -> Run:
        """Store a forecast, and score the earlier ones whose checkpoints have arrived."""
        pilots, request = self._pilots, self._request
        with self._stage(Wanted(pilots=pilots, request=request)) as context:
            if self._group.broadcast(continued_history(context)):
                fit_series(context)
            forecast_series(context, pilots, request, self._outcome_source())
        return self._open()

    @torch_defaults()
    def backtest(self) -> Run:
        """Score forecasts from every cutoff, at each horizon and early to late."""
        pilots, cutoffs = self._pilots, choose_cutoffs(self.source.steps, self.config.backtest.start, few=None)
        with self._stage(Wanted(fit=True, pilots=pilots, cutoffs=cutoffs)) as context:
            fit_series(context)
            backtest_series(context, pilots, cutoffs)
        return self._open()

    @torch_defaults()
    def report(self) -> Run:
        """Write report.html and log to W&B, from what the folder holds. Only a folder with no fit is fitted first."""
        if not self._has_fit():
            self.fit()
        if self._group.is_leader:
            stored, given = self._store.manifest().config, self.config.model_dump(mode="json")
            if differing := [key for key in stored if stored[key] != given.get(key) and key not in _CHANGE_NO_RESULT]:
                logger.warning("The report is of the stored results, which had another %s.", ", ".join(differing))
            report_run(self._store.folder, self.config.wandb)
        self._group.wait()
        return self._open()

    def _plan_run(self) -> Wanted:
        """Read the tasks, pilots, forecast and cutoffs of a run, so that bad input fails before the long stages."""
        steps, wanted = self.source.steps, self.config.forecast
        self._schedule.as_of(len(steps))
        tasks, sampled = self._tasks if self.config.series else [], self._coefficient_tasks
        context, asked = self._context(), wanted.until is not None or wanted.steps or wanted.plans
        has_past = (continued_history(context) or steps)[1:]
        request = self._request if (asked or has_past) and not past_is_gone(context) else None
        few = wanted.cutoffs if len(steps) >= LEAST_CHECKPOINTS else 0
        pilots, cutoffs = self._pilots, choose_cutoffs(steps, self.config.backtest.start, few) if few else []
        return Wanted(
            fit=True, lineage=True, tasks=tasks, sampled=sampled, pilots=pilots, request=request, cutoffs=cutoffs
        )

    @torch_defaults()
    def run(self) -> Run:
        """Do every stage that the input allows, with a backtest of a few cutoffs."""
        wanted = self._plan_run()
        tasks, pilots, request, cutoffs = wanted.tasks, wanted.pilots, wanted.request, wanted.cutoffs
        with self._stage(wanted, publish=True) as context:
            fit_series(context)
            trace_series(context)  # before the long stage, during which a training job may delete a checkpoint
            if tasks:
                intervene_series(context, self._models, tasks)
            else:
                context.on_leader(lambda _: self._store.withdraw("intervene", names.LINKS, names.MECHANISM_EFFECTS))
            if self._coefficient_tasks:
                measure_coefficients(context, self._models, self._coefficient_tasks)
            forecast_series(context, pilots, request, self._outcome_source())
            if cutoffs:
                backtest_series(context, pilots, cutoffs)
        return self._open()

    @torch_defaults()
    def encode(self, texts: str | Sequence[str]) -> TokenLatents:
        """Give new text in the fit's features. It runs the anchor checkpoints on that text."""
        source = self._models
        if self.config.features_of:
            raise InputError(f"these features are those of {self.config.features_of}: encode with that run's pipeline")
        return encode_texts([texts] if isinstance(texts, str) else list(texts), source, self._stored_fit())

    @torch_defaults()
    def track(self, series: Any, out: Path | str, **changes: Any) -> Run:
        """Fit another series, which shares the tokenizer, with this one's features. `changes` are other config keys."""
        self._stored_fit()
        own = dict.fromkeys(["exposure", "base_model"]) | {"series": series, "features_of": self._store.folder}
        config = self.config.changed(own | changes)
        return Pipeline(config, out, progress=self._speaks, distributed=self._group.size > 1).fit()

    @torch_defaults()
    def promoted_tokens(self, step: int) -> pd.DataFrame:
        """Give the table of `Run.promoted` for any checkpoint."""
        source, fit = self._models, self._stored_fit()
        index = self._index_of(step, fit)
        with source.hooked(index) as hooked:
            return promoted_tokens(hooked, source.tokenizer, partial(fit.directions, source.steps[index]))

    def _steps_of(self, fit: StoredFit) -> list[int]:
        """List the fit's steps whose checkpoints are at hand."""
        return [step for step in fit.steps if step in self.source.steps]

    def _index_of(self, step: int | None, fit: StoredFit) -> int:
        """Find a step in the series. By default it is the last that the fit has."""
        steps = self._steps_of(fit)
        if not steps or (step is not None and step not in steps):
            shared = ", ".join(map(str, steps)) or "none"
            raise InputError(f"there is no step {step!r} in both the fit and the series: they share {shared}")
        return self.source.steps.index(steps[-1] if step is None else step)

    def _has_fit(self) -> bool:
        return self._group.broadcast(self._store.exists() and bool(self._store.published(names.FIT)))

    def _stored_fit(self) -> StoredFit:
        """Open the folder's fit for a query, which never replaces it. Only a folder with no fit is fitted first."""
        store = self._store
        if not self._has_fit():
            self.fit()
        if differing := fingerprints.changed_since_fit(self._context()):
            raise InputError(
                f"the fit in {store.folder} is of another config or series: its {differing[0]} differs. Use the config "
                "that made it, or call `fit()`, which numbers the features anew and keeps this fit as `run.earlier`"
            )
        return StoredFit(store)

    @contextmanager
    def experiment(self, task: Any, step: int | None = None, to: Baseline | None = None) -> Iterator[Experiment]:
        """Hold a checkpoint, by default the last, for ablations of your own.

        `task` is the name of one of the config's tasks, or anything that `tasks` may hold.
        """
        with ExitStack() as held:
            with torch_defaults():  # the caller's own block runs with the caller's settings
                source, known = self._models, {configured.name: configured.config for configured in self._tasks}
                wanted = parse_task(known.get(task, task) if isinstance(task, str) else task, to)
                chosen, fit = make_task(wanted, self.config, source), self._stored_fit()
                decoders = self._decoders(fit, index := self._index_of(step, fit), [*self._tasks, chosen])
                hooked, budget = held.enter_context(source.hooked(index)), self._workspace.budget
                experiment = Experiment(TaskRunners(hooked, decoders, chosen, budget), self.config.seed)
            yield experiment

    def _decoders(self, fit: StoredFit, index: int, tasks: list[Task]) -> CheckpointDecoders:
        with self._locked():
            extract_checkpoints(self._context(), [index])  # another config's may have taken its place
            return checkpoint_decoders(self._context(), fit, index, tasks)

    @contextmanager
    def steer(
        self,
        step: int | None = None,
        scale: Mapping[Target, float] | None = None,
        add: Mapping[Target, float] | None = None,
        *,
        mechanisms: Mapping[int, float] | None = None,
        positions: Collection[int] | None = None,
    ) -> Iterator[Any]:
        """Give a checkpoint's transformers model, by default the last, with features scaled or added as it runs.

        A key is a feature, or a (component, feature) pair. An amount is in the units of `Run.codes`. `mechanisms` are
        scaled by number. With `positions`, only those tokens of each sequence are edited, counted from 0.
        """
        with ExitStack() as held:
            with torch_defaults():
                source, fit = self._models, self._stored_fit()
                index = self._index_of(step, fit)
                mask = fit.mask(source.steps[index])
                factors, run = list((scale or {}).items()), self._open()
                for mechanism, factor in (mechanisms or {}).items():
                    if not (edges := run.edges_of(mechanism, source.steps[index])):
                        raise InputError(f"mechanism {mechanism} has no present edge at step {source.steps[index]}")
                    factors += [(edge, factor) for edge in edges]
                steering = Steering(source.layout, mask, factors, add or {}, positions)
                decoders, hooked = self._decoders(fit, index, self._tasks), held.enter_context(source.hooked(index))
            held.enter_context(in_two_passes(hooked.model, partial(steering.hooks, hooked, decoders, source.tokenizer)))
            yield hooked.model

    @property
    def tokenizer(self) -> Any:
        """This is the series' tokenizer."""
        return self._models.tokenizer

    @torch_defaults()
    def export_sae(self, component: str, out: Path | str, step: int | None = None) -> dict[str, float]:
        """Write a component, by default of the last checkpoint, as a new SAELens folder. Return its fidelity."""
        source, fit = self._models, self._stored_fit()
        return write_sae(source, fit, self._index_of(step, fit), component, Path(out), self.config.seed)

    @torch_defaults()
    def export_delphi(self, out: Path | str) -> None:
        """Write the features' activations on the probe into a new folder, in the format of delphi's cache."""
        tokenizer = self.tokenizer
        write_delphi(self._stored_fit().code.token_latents, tokenizer, Path(out))

    def indirect_effects(
        self, task: Any, steps: Sequence[int] | None = None, method: Method = "integrated", to: Baseline | None = None
    ) -> xr.DataArray:
        """Give each edge's effect as (step, component, feature), by default at every checkpoint."""
        effects = []
        for step in self._steps_of(self._stored_fit()) if steps is None else steps:
            with self.experiment(task, step, to) as experiment:
                effects.append(experiment.indirect_effects(method).expand_dims(step=[step]))
        if not effects:
            raise InputError("`steps` is empty")
        return xr.concat(effects, "step")


def _choose_device(named: str | None, group: ProcessGroup) -> torch.device:
    device = torch.device(named or default_device())
    if device.type == "cuda" and group.size > 1:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device}, but torch sees {torch.cuda.device_count()} GPU(s)")
    return device
