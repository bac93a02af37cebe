"""What a stage is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders import InputError, Settings
from crosscoders.data import EXCLUDED
from crosscoders.runtime import GB, SINGLE_PROCESS, ProcessGroup
from tdyn.config.limits import within_limit
from tdyn.config.schema import Config
from tdyn.inputs.exposure.sources import Schedule
from tdyn.inputs.probe.conversion import Document
from tdyn.inputs.probe.documents import read_documents
from tdyn.inputs.series.catalog import Catalog
from tdyn.interpret.views import Views
from tdyn.model.activations import Activations, ModelActivations
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.store import MissingResult, Store

_KEYS_OF_LATER_STAGES = {
    names.LABELS: {"views"},
    "lineage": {"lineage"},
    names.MECHANISMS: {"lineage"},
    "intervene": {"tasks", "intervene"},
    names.MECHANISM_EFFECTS: {"tasks", "intervene"},
    names.LINKS: {"links"},
    names.LEARNING_COEFFICIENTS: {"learning_coefficients"},
    "forecast": {"forecast", "look_ahead", "pilots"},
    "backtest": {"backtest", "look_ahead", "pilots"},
}
"""Every other key of the config belongs to the fit."""


@dataclass(frozen=True)
class StageContext:
    """The series and its activations, the config, the exposure, the run folder, and the processes at work."""

    source: Activations
    config: Config
    schedule: Schedule
    store: Store
    group: ProcessGroup
    catalog: Catalog
    views: Views

    @cached_property
    def settings(self) -> Settings:
        """Choose the dictionary's sizes. They are refused if the job would pass a limit or the memory budget."""
        source, lender = self.source, self.config.features_of
        given = self.config.dictionary.model_dump(exclude_none=True)
        if lender:
            lent = asdict(_lent_settings(lender, source))
            for name in given.keys() & {"features", "active"}:
                if given[name] != lent[name]:
                    raise InputError(f"dictionary.{name} is {given[name]}, but {lender} has {lent[name]}")
            given = lent | given
        settings = Settings.suited_to(int((source.folds != EXCLUDED).sum()), source.layout.width, **given)
        _refuse_too_large(settings, source)
        return settings

    @cached_property
    def training_documents(self) -> Sequence[Document]:
        """A look-ahead trains on those of these that it does not measure."""
        source, text = self.source, self.config.look_ahead.text
        if text and isinstance(source, ModelActivations):
            try:
                return read_documents(text, source.tokenizer)
            except InputError as error:
                raise InputError(f"look_ahead.text: {error}") from error
        return source.documents

    def clock(self, count: int) -> Float[Tensor, " step"]:
        """Give the training done by each of the first `count` checkpoints, as it was known at the last of them."""
        return torch.from_numpy(self.schedule.as_of(count).clock(self.source.steps[:count]))

    def publish(self, stage: str, pieces: Iterable[str]) -> None:
        """Show readers the stage's finished pieces, once every process has written its own."""
        keys = _KEYS_OF_LATER_STAGES.get(stage) or Config.model_fields.keys() - set().union(
            *_KEYS_OF_LATER_STAGES.values()
        )
        config = self.config.model_dump(mode="json", include=keys)
        self.group.wait()
        self.on_leader(lambda _: self.store.publish(stage, pieces, config, self.config.backtest.start or 0))

    def on_leader(self, work: Callable[["StageContext"], None]) -> None:
        """Have the leading process do work that is not shared, as if it were alone, while the others wait."""
        if self.group.is_leader:
            work(replace(self, group=SINGLE_PROCESS))
        self.group.wait()


def _lent_settings(lender: Path, source: Activations) -> Settings:
    """Read the settings of the run whose features are taken, once it is seen to have had the same tokens."""
    try:
        fit = StoredFit.published_in(Store(lender))
    except MissingResult as error:
        raise InputError(f"features_of names {lender}, which has no finished fit") from error
    columns = [name for name in ("sequence", "position", "document", "token_id", "token") if name in source.table]
    theirs = fit.code.token_latents.table.reindex(columns=columns)
    if len(theirs) != len(source.table) or (theirs.to_numpy() != source.table[columns].to_numpy()).any():
        raise InputError(f"to take the features of {lender}, give this run the same probe, tokenizer and seed")
    return fit.settings


def _refuse_too_large(settings: Settings, source: Activations) -> None:
    edges = len(source.steps) * len(source.layout.names) * settings.features
    within_limit("checkpoints × components × features", edges, "the job")
    needed, budget = settings.least_memory(source.layout.width) / GB, source.workspace.budget / GB
    if needed > budget:
        raise InputError(
            f"{settings.features:,} features on components {source.layout.width:,} wide need {needed:.3g} GB, and "
            f"budget.memory is {budget:.3g}: raise it, or choose fewer components.layers or dictionary.features"
        )
