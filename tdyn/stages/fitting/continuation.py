"""Telling a series that has lost checkpoints of the stored fit from another, or from the user's choice of others."""

from pathlib import Path
from typing import Any

from tdyn.config.schema import SeriesConfig
from tdyn.inputs.series.checkpoints import steps_on_hand
from tdyn.model.weights.signature import are_strangers
from tdyn.run_folder import names
from tdyn.run_folder.pieces.extraction import StoredExtraction
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.stages.context import StageContext

_SERIES_KEYS = "series", "activations"


def has_lost_checkpoints(context: StageContext) -> bool:
    """Say whether the series is the stored fit's, less some deleted checkpoints and perhaps with later ones.

    A fit of the rest alone would lack results that cannot be made again. The caller compares the shared checkpoints.
    """
    store, series = context.store, context.config.series
    if not (store.exists() and store.published(names.FIT)):
        return False
    fitted, present = set(StoredFit(store).steps), set(context.source.steps)
    if fitted <= present:
        return False
    before, now = store.manifest().config, context.config.model_dump(mode="json", include=set(_SERIES_KEYS))
    if series is None:
        on_hand = present
    elif isinstance(series, list):
        on_hand = present if _only_deleted_are_unlisted(before.get("series"), now["series"]) else fitted
    else:
        on_hand = steps_on_hand(series, context.catalog)
    if fitted <= on_hand:
        return False
    # An early checkpoint in common proves little: two runs can share their start.
    same_place = all(key in before and before[key] == now[key] for key in _SERIES_KEYS)
    if max(fitted) not in present and not (same_place and _may_descend(context, max(fitted))):
        return False
    left_out = fitted & on_hand - present
    slipped_in = {step for step in present - fitted if step < max(fitted)}
    # `count` chooses among what is on hand, so its choice may shift though the user has changed nothing.
    chosen_by_count = isinstance(series, SeriesConfig) and series.count is not None
    return chosen_by_count or not (left_out or slipped_in)


def _only_deleted_are_unlisted(before: Any, now: list[dict[str, Any]]) -> bool:
    if not isinstance(before, list):
        return False
    unlisted = [Path(entry["path"]) for entry in before if entry not in now]
    return all(path.is_absolute() and not path.exists() for path in unlisted)


def _may_descend(context: StageContext, last_fitted: int) -> bool:
    """A new training job may have been started in the same folder."""
    steps = context.source.steps
    nearest = next((step for step in steps if step > last_fitted), steps[-1])
    signatures = (StoredExtraction(context.store, step).signature for step in sorted((last_fitted, nearest)))
    return not (context.config.one_run and are_strangers(*signatures))
