"""Finding a series' checkpoints. Listing one opens nothing, so a later checkpoint cannot affect an earlier."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from crosscoders import InputError
from tdyn.config.limits import within_limit
from tdyn.config.schema import HUB_ID, CheckpointConfig, SeriesConfig
from tdyn.digest import digest, digest_files
from tdyn.inputs.series.catalog import Catalog, asking
from tdyn.inputs.series.hub import Snapshot
from tdyn.inputs.series.listed import listed_steps
from tdyn.inputs.series.names import choose_steps, number_names, read_name
from tdyn.inputs.series.stale_weights import find_difference, other_weights, refuse_stale
from tdyn.inputs.series.state_dicts import refuse_state_dicts

ADAPTER_CONFIG = "adapter_config.json"
_USUAL_HUB_COUNT = 24
"""Each revision is a download, so by default only this many are taken. docs/probes.md advises 15 to 30."""
_FORMS = {
    "config.json": (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
}
"""These weights go with each kind of config, in the order in which transformers prefers them."""
_TOKENIZER_PARTS = (
    *("token*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "chat_template.*"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "*.model", "*.model.v*", "*.tiktoken"),
)
"""Loading a tokenizer may read any file that matches one of these."""


class _Form(NamedTuple):
    config: str
    weights: str
    """This file holds the weights, or the index of their shards."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint is a model or a PEFT adapter at one training step, or a file of its activations."""

    step: int
    location: str
    """This is an absolute path, or a hub id."""
    revision: str | None = None
    base_model: str | None = None
    """An adapter is merged into this, in place of the model that it names."""
    trusted: bool = False
    """Code that comes with the checkpoint may run only if this is true."""
    catalog: Catalog = field(default_factory=Catalog, compare=False, repr=False)
    """A series' checkpoints and their bases share one, so that the hub is asked nothing twice."""

    def __str__(self) -> str:
        return f"checkpoint {self.step} ({self.place})"

    @property
    def place(self) -> str:
        return str(self.snapshot) if self.on_hub else self.location

    @property
    def on_hub(self) -> bool:
        return not Path(self.location).is_absolute()

    @cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.location, self.revision, self.catalog)

    @cached_property
    def files(self) -> dict[str, int]:
        """Return each file's size in bytes, by name."""
        if self.on_hub:
            return {name: file.size for name, file in self.snapshot.files.items()}
        return {path.name: path.stat().st_size for path in Path(self.location).glob("*") if path.is_file()}

    def small_file(self, name: str) -> Path:
        """Return a local path to a file such as a config. Fetching it does not count against `budget.downloads`."""
        return self.snapshot.download(name) if self.on_hub else Path(self.location) / name

    def fetch_tokenizer(self) -> None:
        """Put the tokenizer's files in the hub's cache, from which transformers can load them without a request."""
        if self.on_hub:
            self.snapshot.cache_small_files(_TOKENIZER_PARTS)

    def _json(self, name: str, key: str) -> Any:
        try:
            return json.loads(self.small_file(name).read_bytes())[key]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {key} from the {name} of {self}: {error}") from error

    @cached_property
    def _form(self) -> _Form:
        weights = {config: [name for name in names if name in self.files] for config, names in _FORMS.items()}
        forms = [_Form(config, names[0]) for config, names in weights.items() if names and config in self.files]
        if not forms:
            if not self.on_hub and (path := Path(self.location)).is_file():
                refuse_state_dicts(self, [path.name], path.parent)
            refuse_state_dicts(self, self.files, None if self.on_hub else Path(self.location))
            raise InputError(
                f"{self} has no config.json with weights (model.safetensors or pytorch_model.bin, whole or in "
                "shards), and is no PEFT adapter"
            )
        if len(forms) > 1:
            raise InputError(f"{self} holds both a whole model and an adapter: keep them in separate folders")
        return forms[0]

    @cached_property
    def weight_files(self) -> list[str]:
        """Return the files that are loaded. Stale ones beside them are refused: on the hub, once they are fetched."""
        weights = self._form.weights
        names = sorted(set(self._json(weights, "weight_map").values())) if weights.endswith(".json") else [weights]
        for name in names:
            if name not in self.files:
                raise InputError(f"{self} lacks the shard {name}")
        if not self.on_hub:
            used = [Path(self.location, name) for name in names]
            others = [Path(self.location, name) for name in other_weights(names, self.files)]
            refuse_stale(self, find_difference(used, others))
        return names

    @property
    def needed_files(self) -> list[str]:
        """Return the names of all the files that loading the checkpoint reads."""
        code = [name for name in self.files if self.trusted and name.endswith(".py")]
        return sorted({*self._form, *self.weight_files, *code})

    @property
    def size(self) -> int:
        return sum(self.files[name] for name in self.needed_files)

    @cached_property
    def base(self) -> "Checkpoint | None":
        """Return the model that an adapter is merged into, or None for a whole model."""
        if self._form.config != ADAPTER_CONFIG:
            return None
        if self.base_model:
            return replace(self, location=self.base_model, revision=None, base_model=None)
        named = self._json(ADAPTER_CONFIG, "base_model_name_or_path") or ""
        # A relative path starts from wherever the training was run, which is usually above the adapter.
        above = [] if self.on_hub or not named else Path(self.location).parents
        for folder in (start / named for start in above):
            # The run's own folder may be named after the base, and hold the final, merged model.
            is_run_folder = folder.resolve() in above and not Path(named).is_absolute()
            if (folder / "config.json").is_file() and not is_run_folder:
                return replace(self, location=str(folder.resolve()))
        if not HUB_ID.fullmatch(named):
            raise InputError(f"{self} is an adapter of {named!r}, which is not there: name it with `base_model:`")
        revision = json.loads(self.small_file(ADAPTER_CONFIG).read_bytes()).get("revision")
        return replace(self, location=named, revision=revision)

    @cached_property
    def fingerprint(self) -> str:
        """Return the hub commit, or a hash of the files. An adapter's covers its base."""
        if self.on_hub:
            version = self.snapshot.commit
        elif (path := Path(self.location)).is_file():
            return digest_files([path])
        else:
            patterns = ["*.safetensors", "pytorch_model*.bin", self._form.config, *["*.py"] * self.trusted]
            names = {name for name in self.files for pattern in patterns if fnmatchcase(name, pattern)}
            version = digest_files(path / name for name in names.union(self.weight_files))
        return digest([version, self.base.fingerprint]) if self.base else version


def find_series(
    series: str | SeriesConfig | list[CheckpointConfig],
    *,
    base_model: str | None = None,
    trusted: bool = False,
    until: int | None = None,
    also: Collection[int] = (),
    catalog: Catalog | None = None,
) -> list[Checkpoint]:
    """Return the checkpoints of a folder, a hub repository or a list, in order of step.

    Each gets the `base_model`, `trusted` and `catalog` that are given here: see `Checkpoint`. Where `count` thins the
    series, those up to `until` are chosen as if it ended there, and the steps in `also` are not left out.
    """
    catalog = catalog or Catalog()
    if isinstance(series, list):
        checkpoints = _listed(series)
    else:
        wanted = _as_config(series)
        on_hand = _on_hand(wanted, catalog, quiet=False)
        usual_count = None if Path(wanted.path).is_absolute() else _USUAL_HUB_COUNT
        steps = choose_steps(list(on_hand), wanted, usual_count, until=until, also=also)
        checkpoints = [on_hand[step] for step in steps]
    within_limit("checkpoints", len(checkpoints), "the series")
    return [replace(checkpoint, base_model=base_model, trusted=trusted, catalog=catalog) for checkpoint in checkpoints]


def steps_on_hand(series: str | SeriesConfig, catalog: Catalog) -> set[int]:
    """Return all the steps of a folder or repository, before `count`, `steps` and `skip` choose."""
    return set(_on_hand(_as_config(series), catalog, quiet=True))


def _as_config(series: str | SeriesConfig) -> SeriesConfig:
    return SeriesConfig.model_construct(path=series) if isinstance(series, str) else series


def _on_hand(series: SeriesConfig, catalog: Catalog, quiet: bool) -> dict[int, Checkpoint]:
    folder = Path(series.path)
    if not folder.is_absolute():
        with asking(f"the series {series.path}"):
            revisions = catalog.revisions(series.path)
        named = number_names(revisions, series.match, series.path, quiet)
        return {step: Checkpoint(step, series.path, name) for step, name in named.items()}
    if not folder.is_dir():
        refuse_state_dicts(f"the series {folder}", [folder.name] * folder.is_file(), folder.parent)
        raise InputError(f"the series {folder} is not a folder")
    folders = [path.name for path in folder.iterdir() if path.is_dir()]
    try:
        named = number_names(folders, series.match, series.path, quiet)
    except InputError:
        if not any(map(read_name, folders)):
            refuse_state_dicts(f"the series {folder}", [path.name for path in folder.iterdir()], folder)
        raise
    return {step: Checkpoint(step, str(folder / name)) for step, name in named.items()}


def _listed(entries: list[CheckpointConfig]) -> list[Checkpoint]:
    steps = listed_steps(entries)
    checkpoints = [Checkpoint(step, entry.path, entry.revision) for step, entry in zip(steps, entries, strict=True)]
    checkpoints.sort(key=lambda checkpoint: checkpoint.step)
    for earlier, later in pairwise(checkpoints):
        if earlier.step == later.step:
            raise InputError(f"{earlier} and {later} have the same step")
    return checkpoints


def find_activation_files(folder: Path) -> list[Checkpoint]:
    if not (names := [path.stem for path in folder.glob("*.safetensors")]):
        raise InputError(f"{folder} is not a folder of step-N.safetensors files")
    named = number_names(names, [], str(folder))
    within_limit("checkpoints", len(named), folder)
    return [Checkpoint(step, str(folder / f"{name}.safetensors")) for step, name in named.items()]
