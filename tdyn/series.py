"""Finding a series' checkpoints. Listing one opens nothing, so a later checkpoint cannot affect an earlier."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from crosscoders import InputError
from tdyn.config import CheckpointConfig
from tdyn.digest import digest_files

_NUMBERED = re.compile(r"(?:checkpoint|ckpt|(?:global_)?step)[-_]?(\d+)")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    location: str
    """An absolute path, or a hub id."""
    revision: str | None = None

    def __str__(self) -> str:
        return f"checkpoint {self.step} ({self.location})"

    @property
    def on_hub(self) -> bool:
        return not Path(self.location).is_absolute()

    @cached_property
    def fingerprint(self) -> str:
        """The hub commit, or a hash of the files."""
        if self.on_hub:
            from huggingface_hub import hf_hub_download

            try:
                return Path(hf_hub_download(self.location, "config.json", revision=self.revision)).parent.name
            except (OSError, ValueError) as error:
                raise InputError(f"{self} is not a folder, and the hub did not supply it: {error}") from error
        path = Path(self.location)
        if path.is_file():
            return digest_files([path])
        weights = [*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")]
        if not weights or not (path / "config.json").is_file():
            raise InputError(f"{self} is not a folder with config.json and weights (.safetensors or .bin)")
        return digest_files([path / "config.json", *weights])


def find_series(series: str | list[CheckpointConfig]) -> list[Checkpoint]:
    if isinstance(series, str):
        if not (Path(series).is_absolute() and Path(series).is_dir()):
            raise InputError(
                f"the series {series} is not a folder. For checkpoints on the hub, list them: "
                "[{path: OWNER/NAME, revision: step1000, step: 1000}, …]"
            )
        folders = (path for path in Path(series).iterdir() if path.is_dir())
        return _numbered({path: path.name for path in folders}, f"{series} has no checkpoint-N or step-N folders")
    if not series or len({entry.step is None for entry in series}) > 1:
        raise InputError("a listed series needs a checkpoint, and a step on every entry or on none")
    return _in_order(
        Checkpoint(index if entry.step is None else entry.step, entry.path, entry.revision)
        for index, entry in enumerate(series)
    )


def find_activation_files(folder: Path) -> list[Checkpoint]:
    files = {path: path.stem for path in folder.glob("*.safetensors")}
    return _numbered(files, f"{folder} is not a folder of step-N.safetensors files")


def _numbered(names: dict[Path, str], complaint: str) -> list[Checkpoint]:
    matches = {path: _NUMBERED.fullmatch(name) for path, name in names.items()}
    checkpoints = _in_order(Checkpoint(int(match[1]), str(path)) for path, match in matches.items() if match)
    if not checkpoints:
        raise InputError(complaint)
    return checkpoints


def _in_order(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    ordered = sorted(checkpoints, key=lambda checkpoint: checkpoint.step)
    for earlier, later in pairwise(ordered):
        if earlier.step == later.step:
            raise InputError(f"{earlier} and {later} have the same step")
    return ordered


def find_tokenizer(first: Checkpoint, named: str | None) -> tuple[str, str | None]:
    """Its location and revision. Given a folder without one, transformers would invent one in silence."""
    location = Path(named or first.location)
    if not location.is_absolute():
        return (named, None) if named else (first.location, first.revision)
    folders = [location] if named else [location, location.parent]
    for folder in folders:
        if any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return str(folder), None
    raise InputError(f"there is no tokenizer in {' or '.join(map(str, folders))}: name one with `tokenizer:`")
