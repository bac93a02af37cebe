"""All that invalidates a result.

Each public function describes one piece of the run folder: its name, and a digest of everything that it depends on.
A stage redoes a piece whose record differs, and readers hide it until then. An input has the same name in every piece
that uses it, because the folder keeps one latest digest for each name.

Records of released versions hold these digests, so changing how one is computed makes users' results stale.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from tdyn.causal.metrics import LogProbabilities
from tdyn.causal.tasks import Task
from tdyn.digest import digest
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.activations import Activations, ModelActivations
from tdyn.run_folder import names
from tdyn.run_folder.forecast_files import StoredForecast
from tdyn.run_folder.store import Piece, Store
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import ForecastRequest

Inputs = dict[str, str]


def extraction(context: StageContext, index: int) -> Piece:
    return _piece(names.extraction(context.source.steps[index]), activations(context.source, [index]))


def code(context: StageContext) -> Piece:
    """The code takes the longest to make, so it is a piece that needs neither the threshold nor the prior."""
    source, config, count = context.source, context.config, len(context.source.steps)
    learning: list[Any]
    if config.features_of:
        learning = [Store(config.features_of).identity(names.CODE)[names.CODE], source.steps]
    else:
        sizes = asdict(context.settings) | {"threshold": None}
        learning = [sizes, config.seed, source.steps, context.clock(count).tolist()]
    return _piece(names.CODE, activations(source, range(count)) | {"learning": digest(learning)})


def fit(context: StageContext) -> Piece:
    return _piece(names.FIT, _whole_series(context) | _prior(context))


def lineage(context: StageContext) -> Piece:
    return _piece(names.LINEAGE, _whole_series(context) | {"lineage": digest(context.config.lineage.model_dump())})


def interventions(context: StageContext, tasks: Sequence[Task], source: ModelActivations) -> list[Piece]:
    """There is a piece for each checkpoint."""
    asked = digest([[_task(task, source) for task in tasks], context.config.intervene.model_dump()])
    # A function passed in Python has a new version in each process, so all take the leader's.
    inputs = {**fit(context).inputs, **context.store.identity(names.FIT), "tasks": context.group.broadcast(asked)}
    return [_piece(names.interventions(step), inputs) for step in source.steps]


def forecast(context: StageContext, pilots: Sequence[Pilot], request: ForecastRequest) -> Piece:
    """Its name comes from its inputs, so that no forecast replaces another."""
    cutoff, exposures = context.source.steps[request.count - 1], {"": request.exposure} | request.plans
    planned = {name: [exposure.at(step) for step in request.horizons] for name, exposure in exposures.items()}
    asked = {"forecast": digest([cutoff, request.horizons, planned])}
    inputs = _up_to(context, request.count) | _pilots(pilots) | _prior(context) | asked
    return _piece(names.forecast(cutoff, forecast_hash(inputs)), inputs)


def forecast_hash(inputs: Mapping[str, str]) -> str:
    return digest([inputs, version("tdyn")])


def outcome(stored: StoredForecast, checkpoint: Checkpoint) -> Piece:
    """What came of a forecast stays as it was first measured, by whichever version."""
    inputs = _checkpoint(checkpoint)
    return Piece(names.outcome(stored.name, checkpoint.step, digest(inputs)), inputs, version=None)


def backtest(context: StageContext, pilots: Sequence[Pilot], cutoffs: Sequence[int]) -> dict[int, Piece]:
    """There is a piece for each cutoff, keyed by its index."""
    horizons = {"horizons": digest(sorted({1, *context.config.backtest.horizons}))}
    inputs = {**fit(context).inputs, **_pilots(pilots), **horizons}
    return {index: _piece(names.backtest(context.source.steps[index]), inputs) for index in cutoffs}


def activations(source: Activations, indices: Iterable[int]) -> Inputs:
    """Activations depend on the probe, the components, and each checkpoint's weights."""
    inputs = dict(source.recipe)
    for index in indices:
        inputs |= _checkpoint(source.checkpoints[index])
    return inputs


def _piece(name: str, inputs: Inputs) -> Piece:
    return Piece(name, inputs, version("tdyn"))


def _checkpoint(checkpoint: Checkpoint) -> Inputs:
    return {names.checkpoint_input(checkpoint.step): checkpoint.fingerprint}


def _up_to(context: StageContext, count: int) -> Inputs:
    """Any result that uses a code of the first `count` checkpoints, at the config's threshold, rests on these."""
    steps, schedule = context.source.steps[:count], context.schedule
    schedule.as_of(count)  # refuses a table that ends too soon
    # By step, so that a checkpoint slipped in earlier counts as a change, and rows added to the plan do not.
    pasts = {f"past of {step}": digest([steps[:end], schedule.identity(end)]) for end, step in enumerate(steps)}
    dictionary = digest([asdict(context.settings), context.config.seed])
    return activations(context.source, range(count)) | pasts | {"dictionary": dictionary}


def _whole_series(context: StageContext) -> Inputs:
    """Any result that uses the stored code rests on these."""
    steps = context.source.steps
    return _up_to(context, len(steps)) | {"steps": digest(steps)} | context.store.identity(names.CODE)


def _prior(context: StageContext) -> Inputs:
    return {"prior": digest(context.config.prior.model_dump())}


def _pilots(pilots: Sequence[Pilot]) -> Inputs:
    return {"pilots": digest([pilot.identity for pilot in pilots])}


def _task(task: Task, source: ModelActivations) -> str:
    parts: list[Any] = [task.name, task.config.domain, task.config.to, task.floor]
    for examples in filter(None, (task.screen, task.test, task.reserve, task.all_pairs)):
        parts += [ids.tolist() for ids in (examples.ids, examples.counterfactual) if ids is not None]
        if isinstance(metric := examples.metric, LogProbabilities):
            parts += [metric.targets.tolist(), metric.weights.tolist()]
        else:
            parts += [
                metric.version,
                metric.fingerprint(source.vocabulary, len(examples.ids), source.workspace.device),
            ]
    return digest(parts)
