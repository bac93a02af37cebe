"""The extract stage: run each checkpoint once, survey it, and cache what the disk budget allows."""

from collections.abc import Sequence

from safetensors.torch import load_file, save_file
from torch import Tensor

from crosscoders.survey import Survey, survey
from tdyn.sources import Activations
from tdyn.store import Store


def _piece(source: Activations, index: int) -> str:
    return f"extract/step-{source.steps[index]}"


def extract(source: Activations, store: Store, count: int) -> list[Survey]:
    """Survey the first `count` checkpoints, where that is not already done."""
    return extract_each(source, store, range(count))


def extracted_steps(source: Activations, store: Store) -> list[int]:
    return [step for index, step in enumerate(source.steps) if store.record(_piece(source, index))]


def extract_each(source: Activations, store: Store, indices: Sequence[int]) -> list[Survey]:
    missing = [index for index in indices if not store.reuse(_piece(source, index), source.inputs([index]))]
    for index in source.workspace.progress(missing, "Extracting"):
        with store.writing(_piece(source, index), source.inputs([index])) as folder:
            with source.extracting(index) as (chunks, bases):
                spans = zip(source.spans, chunks, strict=True)
                found = survey(spans, source.layout, source.folds, str(source.checkpoints[index]))
            save_file(vars(found), folder / "survey.safetensors")
            save_file(
                {name: basis.cpu().contiguous().clone() for name, basis in bases.items()}, folder / "bases.safetensors"
            )
    return [Survey(**load_file(store.folder / _piece(source, index) / "survey.safetensors")) for index in indices]


def load_bases(source: Activations, store: Store, index: int) -> dict[str, Tensor]:
    return load_file(store.folder / _piece(source, index) / "bases.safetensors")
