"""Finding a series' checkpoints. Listing one opens nothing, so a later checkpoint cannot affect an earlier."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from crosscoders import InputError
from tdyn.config.limits import within_limit
from tdyn.config.schema import HUB_ID, CheckpointConfig, SeriesConfig
from tdyn.digest import digest, digest_files
from tdyn.inputs.series.hub import Snapshot, list_revisions
from tdyn.inputs.series.names import choose_steps, number_names

ADAPTER_CONFIG = "adapter_config.json"
_USUAL_HUB_COUNT = 24
_FORMS = {
    "config.json": (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    ADAPTER_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
}
"""The weights that go with each kind of config, in the order in which transformers prefers them."""


@dataclass(frozen=True)
class Checkpoint:
    step: int
    location: str
    """An absolute path, or a hub id."""
    revision: str | None = None
    base_model: str | None = None
    """What an adapter is merged into, in place of the model that it names."""
    trusted: bool = False
    """Whether code that comes with it may run."""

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
        return Snapshot(self.location, self.revision)

    @cached_property
    def files(self) -> dict[str, int]:
        """Each one's size."""
        if self.on_hub:
            return {name: file.size for name, file in self.snapshot.files.items()}
        return {path.name: path.stat().st_size for path in Path(self.location).glob("*") if path.is_file()}

    def small_file(self, name: str) -> Path:
        return self.snapshot.download(name) if self.on_hub else Path(self.location) / name

    def _json(self, name: str, key: str) -> Any:
        try:
            return json.loads(self.small_file(name).read_bytes())[key]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {key} from the {name} of {self}: {error}") from error

    @cached_property
    def _form(self) -> tuple[str, str]:
        """Its config, and its weights or their index."""
        forms = {config: [name for name in names if name in self.files] for config, names in _FORMS.items()}
        found = [(config, names[0]) for config, names in forms.items() if names and config in self.files]
        if not found:
            raise InputError(
                f"{self} has no config.json with weights (model.safetensors or pytorch_model.bin, whole or in "
                "shards), and is no PEFT adapter"
            )
        if len(found) > 1:
            raise InputError(f"{self} holds both a whole model and an adapter: keep them in separate folders")
        return found[0]

    @cached_property
    def weight_files(self) -> list[str]:
        weights = self._form[1]
        names = sorted(set(self._json(weights, "weight_map").values())) if weights.endswith(".json") else [weights]
        for name in names:
            if name not in self.files:
                raise InputError(f"{self} lacks the shard {name}")
        return names

    @property
    def needed_files(self) -> list[str]:
        """All that loading it reads."""
        code = [name for name in self.files if self.trusted and name.endswith(".py")]
        return sorted({*self._form, *self.weight_files, *code})

    @property
    def size(self) -> int:
        return sum(self.files[name] for name in self.needed_files)

    @cached_property
    def base(self) -> "Checkpoint | None":
        """Of an adapter."""
        if self._form[0] != ADAPTER_CONFIG:
            return None
        if self.base_model:
            return replace(self, location=self.base_model, revision=None, base_model=None)
        named = self._json(ADAPTER_CONFIG, "base_model_name_or_path") or ""
        # A relative path starts from wherever the training was run, which is usually above the adapter.
        folders = [] if self.on_hub else [start / named for start in Path(self.location).parents]
        for folder in folders if named else ():
            # The run's own folder may be named after the base, and hold the final, merged model.
            own = folder.resolve() in Path(self.location).parents and not Path(named).is_absolute()
            if (folder / "config.json").is_file() and not own:
                return replace(self, location=str(folder.resolve()))
        if not HUB_ID.fullmatch(named):
            raise InputError(f"{self} is an adapter of {named!r}, which is not there: name it with `base_model:`")
        revision = json.loads(self.small_file(ADAPTER_CONFIG).read_bytes()).get("revision")
        return replace(self, location=named, revision=revision)

    @cached_property
    def fingerprint(self) -> str:
        """The hub commit, or a hash of the files. An adapter's covers its base."""
        if self.on_hub:
            own = self.snapshot.commit
        elif (path := Path(self.location)).is_file():
            return digest_files([path])
        else:
            patterns = ["*.safetensors", "pytorch_model*.bin", self._form[0], *["*.py"] * self.trusted]
            names = {name for name in self.files for pattern in patterns if fnmatchcase(name, pattern)}
            own = digest_files(path / name for name in names.union(self.weight_files))
        return digest([own, self.base.fingerprint]) if self.base else own


def find_series(series: str | SeriesConfig | list[CheckpointConfig], **common: Any) -> list[Checkpoint]:
    """`common` are fields that all of its checkpoints share."""
    if isinstance(series, list):
        checkpoints = _listed(series, common)
    else:
        wanted = SeriesConfig.model_construct(path=series) if isinstance(series, str) else series
        folder, on_hub = Path(wanted.path), not Path(wanted.path).is_absolute()
        if not (on_hub or folder.is_dir()):
            raise InputError(f"the series {folder} is not a folder")
        names = list_revisions(wanted.path) if on_hub else [path.name for path in folder.iterdir() if path.is_dir()]
        named = number_names(names, wanted.match, wanted.path)
        checkpoints = [
            Checkpoint(step, wanted.path, named[step], **common)
            if on_hub
            else Checkpoint(step, str(folder / named[step]), **common)
            for step in choose_steps(list(named), wanted, _USUAL_HUB_COUNT if on_hub else None)
        ]
    within_limit("checkpoints", len(checkpoints), "the series")
    return checkpoints


def _listed(entries: list[CheckpointConfig], common: dict[str, Any]) -> list[Checkpoint]:
    if not entries or len({entry.step is None for entry in entries}) > 1:
        raise InputError("a listed series needs a checkpoint, and a step on every entry or on none")
    return _in_order(
        Checkpoint(index if entry.step is None else entry.step, entry.path, entry.revision, **common)
        for index, entry in enumerate(entries)
    )


def find_activation_files(folder: Path) -> list[Checkpoint]:
    if not (names := [path.stem for path in folder.glob("*.safetensors")]):
        raise InputError(f"{folder} is not a folder of step-N.safetensors files")
    named = number_names(names, [], str(folder))
    within_limit("checkpoints", len(named), folder)
    return [Checkpoint(step, str(folder / f"{name}.safetensors")) for step, name in named.items()]


def _in_order(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    ordered = sorted(checkpoints, key=lambda checkpoint: checkpoint.step)
    for earlier, later in pairwise(ordered):
        if earlier.step == later.step:
            raise InputError(f"{earlier} and {later} have the same step")
    return ordered
