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
from tdyn.config.views import ViewName, ViewSource, is_column
from tdyn.config.yaml_file import ConfigPath, Section, beside_config, describe_errors, read_config

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def _folder_or_hub_id(name: str, info: ValidationInfo) -> str:
    """A hub id is kept as written. Anything that starts at an existing folder is made absolute."""
    on_hub = HUB_ID.fullmatch(name) and not beside_config(name.split("/")[0], info).exists()
    return name if on_hub else str(beside_config(name, info))


def _path_as_text(given: Any) -> Any:
    return str(given) if isinstance(given, Path) else given


def _text_as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


Location = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(_folder_or_hub_id)]


class CheckpointConfig(Section):
    path: Location
    """This is a folder or a hub id."""
    step: NonNegativeInt | None = None
    revision: str | None = None
    """A hub id may have a branch, a tag or a commit."""


class SeriesConfig(Section):
    """These keys choose among the checkpoints of a folder or a hub repository."""

    path: Location
    count: PositiveInt | None = None
    """By default all of a folder's checkpoints are taken, and 24 of a repository's."""
    spacing: Literal["log", "linear"] = "log"
    steps: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    skip: list[NonNegativeInt] = Field(default=[])
    """These steps are left out."""
    match: Annotated[list[str], BeforeValidator(_text_as_list)] = Field(default=[])
    """A checkpoint's name must match one of these patterns, such as `stage1-*`."""


class ProbeConfig(Section):
    path: ConfigPath | None = None
    """This file or folder holds text, chats or token ids."""
    dataset: str | None = None
    """A data set on the hub may be named in place of `path`."""
    subset: str | None = None
    split: str | None = None
    """The default is the first that the data set has of validation, test and train."""
    revision: str | None = None
    text_column: str | None = None
    """The default is `text`, `messages`, `input_ids` or the like."""
    domain_column: str | None = None
    """The default is `domain`, if there is one. A name such as `meta.source` looks inside a column."""
    tokens: Annotated[int, Field(gt=0, le=MOST["probe tokens"])] | None = None
    """The default is 262,144, or all there are if that is fewer."""
    context: Annotated[int, Field(ge=4, le=MOST["positions in a sequence"])] | None = None
    """A sequence has by default 128 positions, or fewer if the model or the documents are shorter."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("give either `path` or `dataset`")
        if self.path and (self.subset or self.revision):
            raise ValueError("`subset` and `revision` belong to a `dataset`")
        return self


class ComponentsConfig(Section):
    layers: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """By default all layers are taken."""
    heads: bool = True
    mlp: bool = True
    mlp_groups: PositiveInt = 1
    """Cut each MLP's channels into this many components."""
    residual: bool = False
    """Take the residual stream after each layer as a component."""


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
    """The screen takes this much task text, and exact ablation as much again. What is unsettled gets twice more."""
    edges: NonNegativeInt = 6
    """This many edges, those with the largest screened effects, are ablated exactly for each task and checkpoint."""
    features: NonNegativeInt = 2
    """This many features are ablated in all their components at once: that of the largest edge, then by their sums."""
    audit: NonNegativeInt = 4
    """This many edges that the screen calls idle are drawn at random, and ablated exactly to check it."""
    components: NonNegativeInt = 32
    """This many components, those with the largest screened terms, have their coverage measured, likewise."""
    floor: NonNegativeFloat = 0.002
    """This is the least effect that matters, in nats per token."""


class LinksConfig(Section):
    count: NonNegativeInt = 2
    """This many links between heads, and as many others, are patched for each task and checkpoint. 0 seeks none."""


class LearningCoefficientsConfig(Section):
    """The sampler's defaults are those of Wang et al., arXiv 2410.02984."""

    heads: Annotated[list[str], BeforeValidator(_text_as_list)] = Field(default=[])
    """With none, nothing is sampled."""
    domains: Annotated[list[str], BeforeValidator(_text_as_list)] = Field(default=[])
    """The loss on each is taken in turn, or by default that on the whole probe."""
    steps: list[NonNegativeInt] | None = None
    """The default is every checkpoint."""
    chains: Annotated[int, Field(ge=2)] = 4
    draws: PositiveInt = 100
    burn_in: NonNegativeInt = 100
    batch: PositiveInt = 8
    """It is in sequences."""
    step_size: PositiveFloat = 1e-3
    n_beta: PositiveFloat = 30
    localization: NonNegativeFloat = 200


class AddedTextConfig(Section):
    text: ProbeConfig
    """It has any form that a probe may have."""
    share: Annotated[float, Field(gt=0, le=1)]
    """It takes this share of each batch, and the mix takes the rest."""


class PlanConfig(Section):
    """A plan says what changes after the cutoff. All else goes on as `exposure` says."""

    path: ConfigPath | None = None
    """This is an exposure table."""
    mix: dict[str, NonNegativeFloat] | None = None
    """Each domain has a weight, and the weights need not add up to 1."""
    learning_rate: NonNegativeFloat | None = None
    freeze: Annotated[list[str], BeforeValidator(_text_as_list)] = Field(default=[])
    """These components keep their weights."""
    ablate: Annotated[list[str], BeforeValidator(_text_as_list)] = Field(default=[])
    """These components write nothing."""
    add: AddedTextConfig | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        forms = (self.path is not None) + (self.mix is not None or self.learning_rate is not None)
        if forms > 1 or not (forms or self.freeze or self.ablate or self.add):
            raise ValueError(
                "a plan is either a table, or a `mix`, a `learning_rate` or both. It may also, or only, `freeze`, "
                "`ablate` or `add`"
            )
        names = [name.lower() for name in self.mix or {}]
        if self.mix is not None and (not sum(self.mix.values()) or len(set(names)) < len(names)):
            raise ValueError("a mix must name each domain once, and give weight to some")
        return self


class ForecastConfig(Section):
    until: NonNegativeInt | None = None
    """The forecast reads nothing after this step, which is by default the last checkpoint's."""
    steps: Annotated[list[PositiveInt], Field(min_length=1)] | None = None
    """These steps are forecast. The default is one interval after the cutoff."""
    plans: dict[str, PlanConfig] = Field(default={})
    """Each named plan is another course that training might take."""
    cutoffs: NonNegativeInt = 3
    """`tdyn run` backtests this many cutoffs."""

    @field_validator("plans")
    @classmethod
    def _own_names(cls, plans: dict[str, PlanConfig]) -> dict[str, PlanConfig]:
        if {"", "default"} & plans.keys():
            raise ValueError("a plan needs a name, and `default` is that of the exposure's own")
        return plans


class LookAheadConfig(Section):
    passes: NonNegativeFloat = 2
    """Each look-ahead's training may cost as much as this many forward passes of the probe. 0 makes none."""
    text: ProbeConfig | None = None
    """It trains on this, or by default on the probe's documents that it does not measure."""


class BacktestConfig(Section):
    horizons: list[PositiveInt] = Field(default=[1, 2, 4])
    """Horizons count checkpoints, and horizon 1 is always taken."""
    start: NonNegativeInt | None = None
    """No earlier step is taken as a cutoff."""


class BudgetConfig(Section):
    memory: PositiveFloat | None = None
    """Working arrays may take this many GB. The default is 4 on the CPU, and half of a GPU's memory."""
    disk: NonNegativeFloat = 16
    """Cached activations may take this many GB. Checkpoints that do not fit are run again when needed."""
    downloads: PositiveFloat | None = None
    """The run folder keeps this many GB of weights from the hub. By default all stay in the hub's own cache."""


class WandbConfig(Section):
    project: str = "tdyn"
    entity: str | None = None
    name: str | None = None
    mode: Literal["offline", "online", "disabled"] = "offline"
    """WANDB_MODE overrides it."""


class Config(Section):
    """A config describes one analysis. It needs `series` and `probe`, or else `activations`."""

    series: list[CheckpointConfig] | SeriesConfig | Location | None = None
    """This is a folder of checkpoints, a hub repository whose revisions are checkpoints, or a list."""
    probe: ProbeConfig | None = None
    activations: ConfigPath | None = None
    """A folder of `step-N.safetensors` may be given in place of `series` and `probe`."""
    tokenizer: Location | None = None
    """The default is the one in the first checkpoint, the folder above it, an adapter's base or a later checkpoint."""
    base_model: Location | None = None
    """PEFT adapters are merged into this, or by default into the model that each names."""
    one_run: bool = True
    """While this is true, checkpoints with unrelated weights are refused, and doubts about their order are said."""
    config_may_differ: Annotated[list[str], BeforeValidator(_text_as_list)] = Field(default=[])
    """These settings of config.json, such as `rope_theta`, were changed in training and may differ in the series."""
    trust_remote_code: bool = False
    """Code that comes with a checkpoint or a tokenizer runs only if this is true."""
    precision: Literal["auto", "fp32"] = "auto"
    """With `auto`, the forward passes that read activations take a faster type where it agrees with fp32."""
    exposure: ConfigPath | None = None
    """This is a table or a trainer_state.json. The default is the series' known schedule, or its own records."""
    components: ComponentsConfig = ComponentsConfig()
    dictionary: DictionaryConfig = DictionaryConfig()
    features_of: ConfigPath | None = None
    """This run folder's features are tracked through the series, in place of learning new ones."""
    prior: PriorConfig = PriorConfig()
    views: dict[ViewName, ViewSource] = Field(default={})
    """Each view of your own is a column of the probe, or a function from the table of tokens to a key for each."""
    tasks: list[TaskConfig] | None = None
    """By default each domain's loss is a task."""
    lineage: LineageConfig = LineageConfig()
    intervene: InterveneConfig = InterveneConfig()
    links: LinksConfig = LinksConfig()
    learning_coefficients: LearningCoefficientsConfig = LearningCoefficientsConfig()
    forecast: ForecastConfig = ForecastConfig()
    look_ahead: LookAheadConfig = LookAheadConfig()
    backtest: BacktestConfig = BacktestConfig()
    pilots: list[ConfigPath] = Field(default=[])
    """The forecaster also learns from these run folders of other training runs."""
    budget: BudgetConfig = BudgetConfig()
    wandb: WandbConfig = WandbConfig()
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] | None = None
    """The default is CUDA when there is one."""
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
        elif self.learning_coefficients.heads:
            raise ValueError("`activations` has no weights to sample: leave out learning_coefficients")
        elif self.view_columns:
            raise ValueError("`activations` has no probe to take a view's column from: give a function")
        if not (self.components.heads or self.components.mlp or self.components.residual):
            raise ValueError("`components` must leave on at least one of heads, mlp and residual")
        return self

    @property
    def view_columns(self) -> dict[str, str]:
        """These views are columns of the probe."""
        return {name: str(given) for name, given in self.views.items() if is_column(given)}

    def changed(self, keys: dict[str, Any]) -> Self:
        """Return a checked copy with these top-level keys replaced."""
        try:
            return self.model_validate({name: getattr(self, name) for name in self.model_fields_set} | keys)
        except ValidationError as error:
            raise InputError(describe_errors(error)) from error


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML config, with `overrides` such as `probe.tokens=4096`.

    Relative paths start from the file's folder. An unknown key or an impossible value raises `InputError`.
    """
    return read_config(Config, path, overrides)
