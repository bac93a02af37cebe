"""All that invalidates a result.

Each public function describes one piece of the run folder: its name, and a digest of everything that it depends on.
A stage redoes a piece whose record differs. An input has the same name in every piece that uses it, so that the store
can tell which results a new fit supersedes.

The version of tdyn is no input. Records of released versions hold these digests, so changing how one is computed would
supersede users' results.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
from jaxtyping import Bool

from tdyn.causal.tasks.metrics import LogProbabilities
from tdyn.causal.tasks.task import Task
from tdyn.digest import digest
from tdyn.forecast.look_ahead import STEADY_LOOK_AHEADS
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.look_ahead.optimizer_state import optimizer_file
from tdyn.look_ahead.size import BYTES_PER_PARAMETER
from tdyn.model.activations import Activations, ModelActivations
from tdyn.run_folder import names
from tdyn.run_folder.manifest import records_in
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.forecasts import StoredForecast
from tdyn.run_folder.store import Piece, Store
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import ForecastRequest, TrainingPlan
from tdyn.stages.fitting.continuation import has_lost_checkpoints

Inputs = dict[str, str]


def extraction(context: StageContext, index: int) -> Piece:
    return Piece(names.extraction(context.source.steps[index]), activations(context.source, [index]))


def code(context: StageContext) -> Piece:
    """The code takes the longest to make, so it is a piece that needs neither the threshold nor the prior."""
    source, config, count = context.source, context.config, len(context.source.steps)
    learning: list[Any]
    if config.features_of:
        learning = [lent_code(context), source.steps]
    else:
        sizes = asdict(context.settings) | {"threshold": None}
        learning = [sizes, config.seed, source.steps, context.clock(count).tolist()]
    return Piece(names.CODE, activations(source, range(count)) | {"learning": digest(learning)})


def fit(context: StageContext) -> Piece:
    """Where the stored fit is continued, this is that fit with the series' later checkpoints added."""
    steps = context.source.steps
    inputs = _continued(context) or _up_to(context, len(steps)) | {"steps": digest(steps)} | _prior(context)
    return Piece(names.FIT, inputs | context.store.identity(names.CODE))


def continues_fit(context: StageContext) -> bool:
    """Say whether checkpoints of the stored fit have been deleted, while all else that it rests on is as it was."""
    return _continued(context) is not None


def changed_since_fit(context: StageContext) -> list[str]:
    """Name the stored fit's inputs that are now different, whichever checkpoints have come or gone since."""
    source, stored, before = context.source, StoredFit(context.store), _stored_inputs(context)
    shared = [index for index, step in enumerate(source.steps) if step in stored.steps]
    now = activations(source, shared) | _dictionary(context) | _prior(context)
    changed = [name for name, value in now.items() if before[name] != value]
    lender = context.config.features_of
    same_lender = stored.about["features_of"] == (lender and str(lender))
    lent = stored.about.get("lent_code", lent_code(context))  # 0.4.0 did not note it
    return changed if same_lender and lent == lent_code(context) else [*changed, "features_of"]


def lent_code(context: StageContext) -> str | None:
    """Identify the code of the run that `features_of` names, which is another whenever that run is fitted anew."""
    lender = context.config.features_of
    return Store(lender).identity(names.CODE)[names.CODE] if lender else None


def labels(context: StageContext) -> tuple[Piece, dict[int, Piece]]:
    """There is a piece for the features, and one for each of the fit's steps. All stay when the fit gains steps."""
    inputs = _fit_identity(context) | {"views": digest(context.views.identity)}
    of_steps = {step: Piece(names.at_step(names.LABELS, step), inputs) for step in StoredFit(context.store).steps}
    return Piece(names.FEATURE_LABELS, inputs), of_steps


def lineage(context: StageContext) -> Piece:
    """The code's identity stands for the steps, so a lineage of a fit's earlier steps agrees with its later inputs."""
    inputs = {name: value for name, value in fit(context).inputs.items() if name not in ("prior", "steps")}
    return Piece(names.LINEAGE, inputs | {"lineage": digest(context.config.lineage.model_dump())})


def mechanisms(context: StageContext) -> Piece:
    return Piece(names.MECHANISMS, _under_mechanisms(context) | {"steps": digest(StoredFit(context.store).steps)})


def mechanism_effects(context: StageContext, step: int) -> Piece:
    """It stays as it is when later steps add mechanisms. The step's interventions stand for the tasks."""
    store = context.store
    own = store.identity(names.MECHANISMS) | store.identity(names.interventions(step))
    if context.config.links.count:
        own |= store.identity(names.at_step(names.LINKS, step))
    return Piece(names.at_step(names.MECHANISM_EFFECTS, step), _under_mechanisms(context) | own)


def links(context: StageContext, step: int) -> Piece:
    """The step's interventions stand for the tasks."""
    own = context.store.identity(names.interventions(step)) | {"links": digest(context.config.links.model_dump())}
    return Piece(names.at_step(names.LINKS, step), _fit_identity(context) | own)


def readout(context: StageContext, index: int, tokens: Bool[np.ndarray, " token"]) -> str:
    """A stored readout is no result, so one of another version or kind of device is simply fitted again."""
    inputs = _fit_identity(context) | context.store.identity(names.extraction(context.source.steps[index]))
    return digest([inputs, np.packbits(tokens).tobytes().hex(), context.source.workspace.device.type, version("tdyn")])


def learning_coefficients(context: StageContext, tasks: Sequence[Task], source: ModelActivations) -> dict[int, Piece]:
    """There is a piece for each of the fit's steps, so asking for more of them only adds."""
    asked = context.config.learning_coefficients.model_dump(exclude={"steps"})
    inputs = _fit_identity(context) | {"sampling": digest([asked, [_task(task, source) for task in tasks]])}
    steps = StoredFit(context.store).steps
    return {step: Piece(names.at_step(names.LEARNING_COEFFICIENTS, step), inputs) for step in steps}


def _under_mechanisms(context: StageContext) -> Inputs:
    store = context.store
    return _fit_identity(context) | store.identity(names.FEATURE_LABELS) | store.identity(names.LINEAGE)


def interventions(context: StageContext, tasks: Sequence[Task], source: ModelActivations) -> dict[int, Piece]:
    """There is a piece for each of the fit's steps, which stays as it is when the fit gains later ones."""
    store = context.store
    asked = digest([[_task(task, source) for task in tasks], context.config.intervene.model_dump()])
    # A function passed in Python has a new version in each process, so all take the leader's.
    inputs = _fit_identity(context) | {"tasks": context.group.broadcast(asked)}
    return {step: Piece(names.interventions(step), inputs) for step in StoredFit(store).steps}


def forecast(context: StageContext, pilots: Sequence[Pilot], request: ForecastRequest) -> Piece:
    """Its name comes from its inputs, so that no forecast replaces another. One that is stored keeps its name."""
    cutoff = context.source.steps[request.count - 1]
    planned = {name: _plan(plan, cutoff, request.horizons) for name, plan in request.all_plans.items()}
    if is_history_of(context, request.count):
        past = {name: value for name, value in fit(context).inputs.items() if name not in (names.CODE, "steps")}
    else:
        past = _up_to(context, request.count)
    inputs = past | _pilots(pilots) | _prior(context) | {"forecast": digest([cutoff, request.horizons, planned])}
    inputs |= _foresight(context, range(request.count)[-STEADY_LOOK_AHEADS:])
    stored = (
        name for name, record in records_in(context.store.folder, "forecast").items() if record["inputs"] == inputs
    )
    return Piece(next(stored, names.forecast(cutoff, digest(inputs))), inputs)


def _plan(plan: TrainingPlan, cutoff: int, steps: Iterable[int]) -> list[Any]:
    """An onset may be dated past the last step asked for, so the training there counts too."""
    added = plan.added and [_documents(plan.added.documents), plan.added.share]
    far = (factor * max(cutoff, 1) for factor in (2, 4, 8))
    return [[plan.exposure.at(step) for step in (*steps, *far)], plan.frozen, plan.ablated, added]


def _foresight(context: StageContext, indices: Iterable[int]) -> Inputs:
    """Look-aheads from these checkpoints, and roles, rest on this besides the activations."""
    passes, source = context.config.look_ahead.passes, context.source
    trained = None
    if passes and isinstance(source, ModelActivations):
        files = filter(None, (optimizer_file(source.checkpoints[index]) for index in indices))
        # The weights' fingerprint already tells one run's state from another's, and the files are large.
        states = [(path.parent.name, path.stat().st_size) for path in files]
        fits = BYTES_PER_PARAMETER * source.models.parameters <= source.workspace.budget
        trained = [passes, fits, _documents(context.training_documents), states]
    return {"look-ahead": digest(trained), "views": digest(context.views.identity)}


def _documents(documents: Sequence[Document]) -> str:
    return digest([(document.content, document.domain) for document in documents])


def is_history_of(context: StageContext, count: int) -> bool:
    """Say whether the stored fit is of this config, and ends at the cutoff after `count` checkpoints."""
    store, steps = context.store, context.source.steps
    # Another run's code may have read the future, and so has a fit whose later checkpoints were deleted.
    if context.config.features_of or count != len(steps) or not store.published(names.FIT):
        return False
    return StoredFit(store).steps[-1] == steps[-1] and store.holds(fit(context))


def outcome(stored: StoredForecast, checkpoint: Checkpoint) -> Piece:
    inputs = _checkpoint(checkpoint)
    return Piece(names.outcome(stored.name, checkpoint.step, digest(inputs)), inputs)


def backtest(context: StageContext, pilots: Sequence[Pilot]) -> list[Piece]:
    """There is a piece for each checkpoint that might be a cutoff."""
    horizons = {"horizons": digest(sorted({1, *context.config.backtest.horizons}))}
    inputs = {**fit(context).inputs, **_pilots(pilots), **horizons, **_foresight(context, [])}
    return [Piece(names.backtest(step), inputs) for step in context.source.steps]


def activations(source: Activations, indices: Iterable[int]) -> Inputs:
    """Activations depend on the probe, the components, and each checkpoint's weights."""
    inputs = dict(source.recipe)
    for index in indices:
        inputs |= _checkpoint(source.checkpoints[index])
    return inputs


def _checkpoint(checkpoint: Checkpoint) -> Inputs:
    return {names.checkpoint_input(checkpoint.step): checkpoint.fingerprint}


def _up_to(context: StageContext, count: int) -> Inputs:
    """Any result that uses a code of the first `count` checkpoints, at the config's threshold, rests on these."""
    context.schedule.as_of(count)  # refuses a table that ends too soon
    return _by_checkpoint(context, context.source.steps[:count]) | _dictionary(context)


def _by_checkpoint(context: StageContext, steps: list[int]) -> Inputs:
    """Describe the checkpoints that the series has of these steps, each with the steps and the training before it."""
    indices = {step: index for index, step in enumerate(context.source.steps) if step in steps}
    # By step, so that a checkpoint slipped in earlier counts as a change, and rows added to the plan do not.
    pasts = {
        f"past of {step}": digest([steps[: steps.index(step)], context.schedule.identity(index)])
        for step, index in indices.items()
    }
    return activations(context.source, indices.values()) | pasts


def _continued(context: StageContext) -> Inputs | None:
    if not has_lost_checkpoints(context) or changed_since_fit(context):
        return None
    context.schedule.as_of(len(context.source.steps))
    fitted = StoredFit(context.store).steps
    steps = fitted + [step for step in context.source.steps if step > fitted[-1]]
    # The stored steps keep their past, because a growing log's account of it shifts a little with every new row.
    return _by_checkpoint(context, steps) | _stored_inputs(context) | {"steps": digest(steps)}


def _fit_identity(context: StageContext) -> Inputs:
    return context.store.identity(names.CODE) | context.store.identity(names.FIT)


def _stored_inputs(context: StageContext) -> Inputs:
    return context.store.published(names.FIT)[names.FIT]["inputs"]


def _dictionary(context: StageContext) -> Inputs:
    return {"dictionary": digest([asdict(context.settings), context.config.seed])}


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
