"""The extract stage: check each checkpoint, run it once, survey it, and cache what the disk budget allows."""

from collections.abc import Sequence
from contextlib import suppress

from safetensors.torch import load_file, save_file
from torch import Tensor

from crosscoders import InputError
from crosscoders.survey import Survey, survey
from crosscoders.team import ALONE, Team
from tdyn.series import Checkpoint
from tdyn.sources import Activations
from tdyn.store import Store, read_json, write_json
from tdyn.weights import Digests, refuse_repeats


def _piece(source: Activations, index: int) -> str:
    return f"extract/step-{source.steps[index]}"


def extract(source: Activations, store: Store, count: int, team: Team = ALONE) -> list[Survey]:
    """Survey the first `count` checkpoints, where that is not already done."""
    return extract_each(source, store, range(count), team)


def extracted_steps(source: Activations, store: Store) -> list[int]:
    return [step for index, step in enumerate(source.steps) if store.record(_piece(source, index))]


def extract_each(source: Activations, store: Store, indices: Sequence[int], team: Team = ALONE) -> list[Survey]:
    source.describe(indices)
    missing = [index for index in indices if not store.reuse(_piece(source, index), source.inputs([index]))]
    digests, own = _stored_digests(source, store, max(indices)), team.share(missing)

    def check(index: int) -> Digests:
        digests[source.checkpoints[index]] = found = source.digests(index)
        refuse_repeats(digests, "tensors")
        return found

    # Reading what is on disk is cheap, so it is all done first. The hub's are checked as they arrive.
    for index in source.workspace.progress([i for i in own if not source.checkpoints[i].on_hub], "Checking"):
        check(index)
    for index in source.each(own, "Extracting"):
        with store.writing(_piece(source, index), source.inputs([index])) as folder:
            write_json(folder / "weights.json", check(index))
            with source.extracting(index) as extraction:
                spans = zip(source.spans, extraction.chunks, strict=True)
                found = survey(spans, source.layout, source.folds, str(source.checkpoints[index]))
            save_file(vars(found), folder / "survey.safetensors")
            bases = {name: basis.cpu().contiguous().clone() for name, basis in extraction.bases.items()}
            save_file(bases, folder / "bases.safetensors")
            write_json(folder / "extract.json", {"precision": extraction.precision})
    team.wait()
    refuse_repeats(_stored_digests(source, store, max(indices)) if missing else digests, "tensors")
    return [Survey(**load_file(store.folder / _piece(source, index) / "survey.safetensors")) for index in indices]


def _stored_digests(source: Activations, store: Store, last: int) -> dict[Checkpoint, Digests]:
    found = {}
    for index, checkpoint in enumerate(source.checkpoints[: last + 1]):
        record, path = store.record(_piece(source, index)), store.folder / _piece(source, index) / "weights.json"
        with suppress(InputError):  # it is named if it is ever needed
            if record and path.is_file() and checkpoint.fingerprint in record["inputs"].values():
                found[checkpoint] = read_json(path)
    return found


def load_bases(source: Activations, store: Store, index: int) -> dict[str, Tensor]:
    return load_file(store.folder / _piece(source, index) / "bases.safetensors")


def precisions(source: Activations, store: Store) -> list[str | None]:
    """In which each checkpoint was run."""
    folders = (store.folder / _piece(source, index) for index in range(len(source.steps)))
    return [read_json(folder / "extract.json")["precision"] for folder in folders]
