"""The extract stage: check each checkpoint, run it once, take its statistics, and cache what the disk budget allows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from crosscoders import InputError
from crosscoders.data import ActivationStats, measure_stats
from tdyn.model.activations import Activations
from tdyn.model.weights import Digests
from tdyn.model.weights.signature import Signature
from tdyn.run_folder.pieces.extraction import StoredExtraction, save_extraction, save_signature
from tdyn.stages import fingerprints
from tdyn.stages.check import WeightCheck
from tdyn.stages.context import StageContext


def extract_series(context: StageContext, count: int | None = None) -> list[ActivationStats]:
    """Give the statistics of the first `count` checkpoints, or of all. Those not yet extracted are run."""
    return extract_checkpoints(context, range(count or len(context.source.steps)))


def extract_checkpoints(context: StageContext, indices: Sequence[int]) -> list[ActivationStats]:
    source, store = context.source, context.store
    source.describe(indices)
    pieces = {index: fingerprints.extraction(context, index) for index in indices}
    missing = [index for index in indices if not store.holds(pieces[index])]
    own, check = context.group.share(missing), WeightCheck(source)
    _recall_stored(context, check, max(indices), missing)
    # Reading what is on disk is cheap, so it is all done first. The hub's are checked as they arrive.
    local = [index for index in own if not source.checkpoints[index].on_hub]
    for index in source.workspace.progress(local, "Checking"):
        check.read(index)
    check.refuse_faults()
    for index in source.each(own, "Extracting"):
        digests, signature = check.read(index)
        check.refuse_faults(around=index)
        with store.writing(pieces[index]) as folder:
            _extract(source, index, digests, folder)
            if signature:
                save_signature(folder, signature.to_json())
    context.group.wait()
    if missing:
        _recall_stored(context, check, max(indices), missing)  # for what the other processes have extracted
        check.refuse_faults()
        if context.group.is_leader:
            check.say_doubts(missing)
    return [StoredExtraction(store, source.steps[index]).stats for index in indices]


def extracted_steps(context: StageContext) -> list[int]:
    return [step for step in context.source.steps if StoredExtraction(context.store, step).inputs]


def _extract(source: Activations, index: int, digests: Digests, folder: Path) -> None:
    with source.extracting(index) as extraction:
        spans = zip(source.spans, extraction.chunks, strict=True)
        stats = measure_stats(spans, source.layout, source.folds, str(source.checkpoints[index]))
    save_extraction(folder, stats, extraction.bases, digests, extraction.precision)


def _recall_stored(context: StageContext, check: WeightCheck, last: int, new: Sequence[int]) -> None:
    """Tell the check what is stored of the checkpoints up to index `last`."""
    for index, checkpoint in enumerate(context.source.checkpoints[: last + 1]):
        stored = StoredExtraction(context.store, checkpoint.step)
        with suppress(InputError):  # it is named if it is ever needed
            if (inputs := stored.inputs) and checkpoint.fingerprint in inputs.values():
                saved = stored.signature
                check.recall(index, stored.digests, Signature.from_json(saved) if saved else None)
                if not saved and index + 1 in new and not checkpoint.on_hub:
                    check.read(index)  # it was stored without a signature, and the next one needs it
