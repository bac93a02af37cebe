"""The extract stage: check each checkpoint, run it once, take its statistics, and cache what the disk budget allows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from crosscoders import InputError
from crosscoders.data import ActivationStats, measure_stats
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.activations import Activations
from tdyn.model.weights import Digests, refuse_repeats
from tdyn.run_folder.extract_files import StoredExtraction, save_extraction
from tdyn.stages import fingerprints
from tdyn.stages.context import StageContext


def extract_series(context: StageContext, count: int | None = None) -> list[ActivationStats]:
    """Give the statistics of the first `count` checkpoints, or of all. Those not yet extracted are run."""
    return extract_checkpoints(context, range(count or len(context.source.steps)))


def extract_checkpoints(context: StageContext, indices: Sequence[int]) -> list[ActivationStats]:
    source, store = context.source, context.store
    source.describe(indices)
    pieces = {index: fingerprints.extraction(context, index) for index in indices}
    missing = [index for index in indices if not store.holds(pieces[index])]
    digests, own = _stored_digests(context, max(indices)), context.group.share(missing)

    def check(index: int) -> Digests:
        digests[source.checkpoints[index]] = found = source.digests(index)
        refuse_repeats(digests, "tensors")
        return found

    # Reading what is on disk is cheap, so it is all done first. The hub's are checked as they arrive.
    local = [index for index in own if not source.checkpoints[index].on_hub]
    for index in source.workspace.progress(local, "Checking"):
        check(index)
    for index in source.each(own, "Extracting"):
        with store.writing(pieces[index]) as folder:
            _extract(source, index, check(index), folder)
    context.group.wait()
    refuse_repeats(_stored_digests(context, max(indices)) if missing else digests, "tensors")
    return [StoredExtraction(store, source.steps[index]).stats for index in indices]


def extracted_steps(context: StageContext) -> list[int]:
    return [step for step in context.source.steps if StoredExtraction(context.store, step).inputs]


def _extract(source: Activations, index: int, digests: Digests, folder: Path) -> None:
    with source.extracting(index) as extraction:
        spans = zip(source.spans, extraction.chunks, strict=True)
        stats = measure_stats(spans, source.layout, source.folds, str(source.checkpoints[index]))
    save_extraction(folder, stats, extraction.bases, digests, extraction.precision)


def _stored_digests(context: StageContext, last: int) -> dict[Checkpoint, Digests]:
    found: dict[Checkpoint, Digests] = {}
    for checkpoint in context.source.checkpoints[: last + 1]:
        stored = StoredExtraction(context.store, checkpoint.step)
        with suppress(InputError):  # it is named if it is ever needed
            if (inputs := stored.inputs) and checkpoint.fingerprint in inputs.values():
                found[checkpoint] = stored.digests
    return found
