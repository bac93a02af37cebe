"""What the extract stage keeps of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtyping import Float
from safetensors.torch import load_file, save_file
from torch import Tensor

from crosscoders.data import ActivationStats
from tdyn.files import read_json, write_json
from tdyn.run_folder import names
from tdyn.run_folder.store import Store

_STATS, _BASES, _DIGESTS, _ABOUT = "survey.safetensors", "bases.safetensors", "weights.json", "extract.json"
_SIGNATURE = "signature.json"


def save_extraction(
    folder: Path,
    stats: ActivationStats,
    bases: Mapping[str, Float[Tensor, "_coordinate d_model"]],
    digests: Mapping[str, str | None],
    precision: str | None,
) -> None:
    save_file(vars(stats), folder / _STATS)
    save_file({name: basis.cpu().contiguous().clone() for name, basis in bases.items()}, folder / _BASES)
    write_json(folder / _DIGESTS, digests)
    write_json(folder / _ABOUT, {"precision": precision})


def save_signature(folder: Path, signature: Mapping[str, Any]) -> None:
    write_json(folder / _SIGNATURE, signature)


def load_signature(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / _SIGNATURE) if (folder / _SIGNATURE).is_file() else None


class StoredExtraction:
    def __init__(self, store: Store, step: int) -> None:
        self._store, self._name = store, names.extraction(step)
        self._folder = store.folder / self._name

    @property
    def inputs(self) -> dict[str, str]:
        """What it was made from, which is nothing if the checkpoint has not been extracted."""
        record = self._store.record(self._name)
        return record["inputs"] if record else {}

    @property
    def stats(self) -> ActivationStats:
        return ActivationStats(**load_file(self._folder / _STATS))

    @property
    def bases(self) -> dict[str, Float[Tensor, "_coordinate d_model"]]:
        """Each component's basis in the residual stream, where there is a model."""
        return load_file(self._folder / _BASES)

    @property
    def digests(self) -> dict[str, str | None]:
        """A digest of each of the checkpoint's tensors."""
        return read_json(self._folder / _DIGESTS)

    @property
    def signature(self) -> dict[str, Any] | None:
        """A small sample of the checkpoint's weights. Files of activations have none, nor has a piece from 0.4.0."""
        return load_signature(self._folder)

    @property
    def precision(self) -> str | None:
        """The number type in which the checkpoint was run."""
        return read_json(self._folder / _ABOUT)["precision"]
