"""Finding what a command has left to do, by asking the store for the pieces that its stages will ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from crosscoders.runtime import SINGLE_PROCESS
from tdyn.causal.tasks.task import Task
from tdyn.model.activations import ModelActivations
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.store import Piece
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext
from tdyn.stages.cutoff.pilots import Pilot
from tdyn.stages.cutoff.request import ForecastRequest
from tdyn.stages.cutoff.stored_outcomes import unscored_steps
from tdyn.stages.forecast import continued_history


@dataclass(frozen=True)
class Wanted:
    """What a command asks for. Every command wants the checkpoints extracted."""

    fit: bool = False
    lineage: bool = False
    tasks: list[Task] = field(default_factory=list)
    sampled: list[Task] = field(default_factory=list)
    """These tasks get learning coefficients."""
    pilots: Sequence[Pilot] = ()
    request: ForecastRequest | None = None
    cutoffs: Sequence[int] = ()

    def count(self, steps: Sequence[int]) -> int:
        """Count the checkpoints that may be looked at beforehand. A forecast alone must see none after its cutoff."""
        return self.request.count if self.request and not self.fit else len(steps)


@dataclass(frozen=True)
class Work:
    """What is wanted and is not stored. A number counts checkpoints, unless it says otherwise."""

    wanted: Wanted
    extracted: int
    code: bool
    solved: int
    labels: bool
    described: int
    traced_codes: int
    mechanisms: bool
    ablated: int
    linked: int
    """These lack links or mechanisms' effects."""
    sampled: int
    forecast: bool
    forecast_code: bool
    """Whether the forecast must learn a code of its own."""
    outcomes: int
    cutoffs: list[int]
    """These are indices of checkpoints."""


def find_work(context: StageContext, wanted: Wanted) -> Work:
    """Each process may call this alone."""
    context = replace(context, group=SINGLE_PROCESS)
    source, config, holds, steps = context.source, context.config, context.store.holds, context.source.steps
    count, stored, request = wanted.count(steps), context.store.exists(), wanted.request
    fits = wanted.fit or bool(request and continued_history(context))
    continued = fits and fingerprints.continues_fit(context)
    code = fits and not continued and not (stored and holds(fingerprints.code(context)))
    solves = code or (fits and not holds(fingerprints.fit(context)))
    kept = fits and (continued or not solves)  # the stored fit stays, and so may all that rests on it

    traces = wanted.lineage and not (kept and holds(fingerprints.lineage(context)))
    second_seed = config.lineage.second_seed and not config.features_of and not continued
    mechanisms = wanted.lineage and (traces or solves or not holds(fingerprints.mechanisms(context)))
    of_features, of_steps = fingerprints.labels(context) if kept else (None, {})
    labels = fits and not (of_features and holds(of_features))
    mechanisms |= wanted.lineage and labels
    ablated, linked, sampled = _interventions(context, wanted, kept, mechanisms)

    forecast = bool(request and not (stored and holds(fingerprints.forecast(context, wanted.pilots, request))))
    history_is_fit = fits or (stored and fingerprints.is_history_of(context, count))
    history_is_fit &= bool(request and request.count == len(steps) and not config.features_of)
    waiting = unscored_steps(context.store).values() if stored and request else ()
    of_cutoffs = fingerprints.backtest(context, wanted.pilots) if wanted.cutoffs and not solves else None
    cutoffs = [index for index in wanted.cutoffs if not (of_cutoffs and holds(of_cutoffs[index]))]
    return Work(
        wanted=wanted,
        extracted=sum(not holds(fingerprints.extraction(context, index)) for index in range(count)),
        code=code and not config.features_of,
        solved=count * solves,
        labels=labels,
        described=len(_lacking(context, of_steps)) if fits else 0,
        traced_codes=traces * (1 + second_seed),
        mechanisms=mechanisms,
        ablated=ablated,
        linked=linked,
        sampled=sampled,
        forecast=forecast,
        forecast_code=forecast and not history_is_fit,
        outcomes=sum(step in source.steps for each in waiting for step in each),
        cutoffs=[] if continued else cutoffs,
    )


def _lacking(context: StageContext, pieces: Mapping[int, Piece]) -> set[int]:
    """Find the steps whose piece is not stored, and those after the last that has one."""
    last = max(pieces, default=-1)
    return {
        step
        for step in context.source.steps
        if step > last or (step in pieces and not context.store.holds(pieces[step]))
    }


def _interventions(context: StageContext, wanted: Wanted, kept: bool, new_mechanisms: bool) -> tuple[int, int, int]:
    """Count the checkpoints that are to be `ablated`, `linked` and `sampled`. `kept` says whether the fit stays."""
    source, config = context.source, context.config
    ablated: set[int] = set()
    linked: set[int] = set()
    sampled: set[int] = set()
    if not isinstance(source, ModelActivations):
        return 0, 0, 0
    if wanted.tasks:
        fitted = StoredFit(context.store).steps if kept else []
        ablated = _lacking(context, fingerprints.interventions(context, wanted.tasks, source) if kept else {})
        if config.links.count:
            linked |= ablated | _lacking(context, {step: fingerprints.links(context, step) for step in fitted})
        if new_mechanisms or (kept and context.store.published(names.MECHANISMS)):
            effects = {step: fingerprints.mechanism_effects(context, step) for step in fitted}
            linked |= ablated | _lacking(context, {} if new_mechanisms else effects)
    if wanted.sampled:
        sampled = _lacking(context, fingerprints.learning_coefficients(context, wanted.sampled, source) if kept else {})
        sampled &= set(config.learning_coefficients.steps or source.steps)
    return len(ablated), len(linked), len(sampled)
