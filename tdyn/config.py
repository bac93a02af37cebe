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
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.functional_validators import AfterValidator, BeforeValidator

from tdyn.config_file import ConfigPath, Section, beside_config, read_config
from tdyn.task_config import TaskConfig


def _folder_or_hub_id(name: str, info: ValidationInfo) -> str:
    """A hub id is kept as written. Anything that starts at an existing folder is made absolute."""
    on_hub = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not beside_config(name.split("/")[0], info).exists()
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


class ProbeConfig(Section):
    path: ConfigPath
    """JSON Lines with `text` and optionally `domain`, or plain text with blank lines between documents."""
    tokens: PositiveInt | None = None
    """By default 262,144, or all there are if that is fewer."""
    context: Annotated[int, Field(ge=4)] | None = None
    """By default 128, or the model's limit if that is less."""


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

    features: PositiveInt | None = None
    active: PositiveInt | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    rank: PositiveInt | None = None
    anchors: PositiveInt | None = None
    steps: PositiveInt | None = None


class PriorConfig(Section):
    allocation: Literal["finite", "one-parameter", "stick-breaking"] = "finite"
    hierarchy: bool = True
    dynamics: Literal["refresh", "markov", "dependent", "sticky"] = "markov"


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


class WandbConfig(Section):
    project: str = "tdyn"
    entity: str | None = None
    name: str | None = None
    mode: Literal["offline", "online", "disabled"] = "offline"
    """WANDB_MODE overrides it."""


class Config(Section):
    series: list[CheckpointConfig] | Location | None = None
    """A folder of checkpoints, or a list of them."""
    probe: ProbeConfig | None = None
    activations: ConfigPath | None = None
    """A folder of `step-N.safetensors`, in place of `series` and `probe`."""
    tokenizer: Location | None = None
    """By default the one in the first checkpoint, or else in the folder above it."""
    exposure: ConfigPath | None = None
    """A table or a trainer_state.json. By default the checkpoints' own Trainer state, or the series' known schedule."""
    components: ComponentsConfig = ComponentsConfig()
    dictionary: DictionaryConfig = DictionaryConfig()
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
        # A list is checked entry by entry, so that an error does not also say that it is no folder.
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


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> Config:
    return read_config(Config, path, overrides)
