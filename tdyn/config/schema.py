"""What an analysis can be told. docs/configuration.md has the same keys as a table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.functional_validators import AfterValidator, BeforeValidator

from crosscoders import InputError
from crosscoders.priors import Family
from tdyn.config.limits import MOST
from tdyn.config.tasks import TaskConfig
from tdyn.config.yaml_file import ConfigPath, Section, beside_config, describe_errors, read_config

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def _folder_or_hub_id(name: str, info: ValidationInfo) -> str:
    """A hub id is kept as written. Anything that starts at an existing folder is made absolute."""
    on_hub = HUB_ID.fullmatch(name) and not beside_config(name.split("/")[0], info).exists()
    return name if on_hub else str(beside_config(name, info))


Location = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), AfterValidator(_folder_or_hub_id)
]


class CheckpointConfig(Section):
    path: Location
    """A folder or a hub id."""
    step: NonNegativeInt | None = None
    revision: str | None = None
    """The branch, tag or commit of a hub id."""


class SeriesConfig(Section):
    """Some of the checkpoints of a folder or a hub repository."""

    path: Location
    count: PositiveInt | None = None
    """By default all of a folder's, and 24 of a repository's."""
    spacing: Literal["log", "linear"] = "log"
    steps: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    skip: list[NonNegativeInt] = Field(default=[])
    """Steps to leave out."""
    match: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(default=[])
    """Patterns such as `stage1-*`, one of which a checkpoint's name must match."""


class ProbeConfig(Section):
    path: ConfigPath | None = None
    """A file or a folder of text, chats or token ids."""
    dataset: str | None = None
    """A data set on the hub, in place of `path`."""
    subset: str | None = None
    split: str | None = None
    """Of the data set. By default the first that it has of validation, test and train."""
    revision: str | None = None
    text_column: str | None = None
    """By default text, messages, input_ids or the like."""
    domain_column: str | None = None
    """By default `domain`, if there is one. `meta.source` looks inside a column."""
    tokens: Annotated[int, Field(gt=0, le=MOST["probe tokens"])] | None = None
    """By default 262,144, or all there are if that is fewer."""
    context: Annotated[int, Field(ge=4, le=MOST["positions in a sequence"])] | None = None
    """By default 128, or less if the model or the documents are shorter."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("give either `path` or `dataset`")
        if self.path and (self.subset or self.revision):
            raise ValueError("`subset` and `revision` belong to a `dataset`")
        return self


class ComponentsConfig(Section):
    layers: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """By default all."""
    heads: bool = True
    mlp: bool = True
    mlp_groups: PositiveInt = 1
    """Cut each MLP's channels into this many components."""
    residual: bool = False
    """The stream after each layer."""


class DictionaryConfig(Section):
    """See `crosscoders.Settings`, which fills in what is left out."""

    features: Annotated[int, Field(gt=0, le=MOST["features"])] | None = None
    active: PositiveInt | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    rank: PositiveInt | None = None
    anchors: PositiveInt | None = None
    steps: PositiveInt | None = None


class PriorConfig(Section):
    """See `crosscoders.priors.Family`, which has the choices."""

    allocation: str = Family.allocation
    hierarchy: bool = Family.hierarchy
    dynamics: str = Family.dynamics

    @property
    def family(self) -> Family:
        return Family(**self.model_dump())

    @model_validator(mode="after")
    def _known_family(self) -> Self:
        _ = self.family
        return self


class LineageConfig(Section):
    second_seed: bool = True
    """Fit a second dictionary, to say which features and events recur."""


class InterveneConfig(Section):
    tokens: PositiveInt = 4096
    """Task text for the screen, and as much again for exact ablation. What that leaves unsettled gets twice more."""
    edges: NonNegativeInt = 6
    """Edges ablated exactly for each task and checkpoint: those the screen is surest of."""
    features: NonNegativeInt = 2
    """Features ablated in all their components at once, likewise."""
    audit: NonNegativeInt = 4
    """Edges that the screen calls idle, drawn at random and ablated exactly to check it."""
    components: NonNegativeInt = 32
    """Components whose coverage is measured for each task and checkpoint, ranked likewise."""
    floor: NonNegativeFloat = 0.002
    """The least effect that matters, in nats per token."""


class PlanConfig(Section):
    """What changes after the cutoff. All else goes on as `exposure` says."""

    path: ConfigPath | None = None
    """An exposure table."""
    mix: dict[str, NonNegativeFloat] | None = None
    """Each domain's weight."""
    learning_rate: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.path is None) == (self.mix is None and self.learning_rate is None):
            raise ValueError("a plan is either a table, or a `mix`, a `learning_rate` or both")
        names = [name.lower() for name in self.mix or {}]
        if self.mix is not None and (not sum(self.mix.values()) or len(set(names)) < len(names)):
            raise ValueError("a mix must name each domain once, and give weight to some")
        return self


class ForecastConfig(Section):
    until: NonNegativeInt | None = None
    """The forecast reads nothing after this step. By default the last checkpoint."""
    steps: Annotated[list[PositiveInt], Field(min_length=1)] | None = None
    """By default one interval on."""
    plans: dict[str, PlanConfig] = Field(default={})
    """Other courses that training might take, by name."""
    cutoffs: NonNegativeInt = 3
    """How many cutoffs `tdyn run` backtests."""

    @field_validator("plans")
    @classmethod
    def _own_names(cls, plans: dict[str, PlanConfig]) -> dict[str, PlanConfig]:
        if {"", "default"} & plans.keys():
            raise ValueError("a plan needs a name, and `default` is that of the exposure's own")
        return plans


class BacktestConfig(Section):
    horizons: list[PositiveInt] = Field(default=[1, 2, 4])
    """In checkpoints. Horizon 1 is always taken."""
    start: NonNegativeInt | None = None
    """The first step to take as a cutoff."""


class BudgetConfig(Section):
    memory: PositiveFloat | None = None
    """GB of working arrays. By default 4 on the CPU, and half of a GPU's memory."""
    disk: NonNegativeFloat = 16
    """GB of cached activations. Checkpoints that do not fit are run again when needed."""
    downloads: PositiveFloat | None = None
    """GB of weights from the hub to keep, in the run folder. By default all stay in the hub's own cache."""


class WandbConfig(Section):
    project: str = "tdyn"
    entity: str | None = None
    name: str | None = None
    mode: Literal["offline", "online", "disabled"] = "offline"
    """WANDB_MODE overrides it."""


class Config(Section):
    series: list[CheckpointConfig] | SeriesConfig | Location | None = None
    """A folder of checkpoints, a hub repository whose revisions are checkpoints, or a list."""
    probe: ProbeConfig | None = None
    activations: ConfigPath | None = None
    """A folder of `step-N.safetensors`, in place of `series` and `probe`."""
    tokenizer: Location | None = None
    """By default the one in the first checkpoint, or else in the folder above it."""
    base_model: Location | None = None
    """What PEFT adapters are merged into. By default the model that each names."""
    trust_remote_code: bool = False
    """Whether to run code that comes with a checkpoint or a tokenizer."""
    precision: Literal["auto", "fp32"] = "auto"
    """Of the forward passes that read activations. `auto` takes a faster type where it agrees with fp32."""
    exposure: ConfigPath | None = None
    """A table or a trainer_state.json. By default the checkpoints' own Trainer state, or the series' known schedule."""
    components: ComponentsConfig = ComponentsConfig()
    dictionary: DictionaryConfig = DictionaryConfig()
    features_of: ConfigPath | None = None
    """A run folder whose features are tracked through this series, in place of learning new ones."""
    prior: PriorConfig = PriorConfig()
    tasks: list[TaskConfig] | None = None
    """By default each domain's loss."""
    lineage: LineageConfig = LineageConfig()
    intervene: InterveneConfig = InterveneConfig()
    forecast: ForecastConfig = ForecastConfig()
    backtest: BacktestConfig = BacktestConfig()
    pilots: list[ConfigPath] = Field(default=[])
    """Run folders of other training runs, for the forecaster to learn from."""
    budget: BudgetConfig = BudgetConfig()
    wandb: WandbConfig = WandbConfig()
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] | None = None
    """By default CUDA when there is one."""
    seed: NonNegativeInt = 0

    @field_validator("series", mode="wrap")
    @classmethod
    def _series(cls, given: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        # Each form is checked as itself, so that an error does not also say that it is none of the others.
        if isinstance(given, dict):
            return SeriesConfig.model_validate(given, context=info.context)
        if isinstance(given, list):
            return [CheckpointConfig.model_validate(entry, context=info.context) for entry in given]
        return handler(given)

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if self.activations is None:
            if self.series is None or self.probe is None:
                raise ValueError("`series` and `probe` are required, or else `activations`")
        elif self.series or self.probe or self.tasks or self.tokenizer or self.components != ComponentsConfig():
            raise ValueError("`activations` has no model: leave out series, probe, tokenizer, components and tasks")
        if not (self.components.heads or self.components.mlp or self.components.residual):
            raise ValueError("`components` must leave on at least one of heads, mlp and residual")
        return self

    def changed(self, keys: dict[str, Any]) -> Self:
        """With these top-level keys replaced."""
        try:
            return self.model_validate({name: getattr(self, name) for name in self.model_fields_set} | keys)
        except ValidationError as error:
            raise InputError(describe_errors(error)) from error


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> Config:
    return read_config(Config, path, overrides)
