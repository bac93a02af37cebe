"""Telling a series that has lost checkpoints of the stored fit from one in which the user chose others."""

from tdyn.config.schema import SeriesConfig
from tdyn.inputs.series.checkpoints import steps_on_hand
from tdyn.run_folder import names
from tdyn.run_folder.fit_files import StoredFit
from tdyn.stages.context import StageContext


def has_lost_checkpoints(context: StageContext) -> bool:
    """Say whether the series is the stored fit's, less some deleted checkpoints and perhaps with later ones.

    Only steps are compared here. A fit of the rest alone would lose results that cannot be made again.
    """
    source, store = context.source, context.store
    if not (store.exists() and store.published(names.FIT)):
        return False
    fitted, present = set(StoredFit(store).steps), set(source.steps)
    if fitted <= present:
        return False
    on_hand = present if context.config.series is None else steps_on_hand(context.config.series)
    if on_hand is None or fitted <= on_hand:
        return False
    left_out = fitted & on_hand - present
    slipped_in = {step for step in present - fitted if step < max(fitted)}
    # `count` chooses among what is on hand, so its choice may shift though the user has changed nothing.
    chosen_by_count = isinstance(context.config.series, SeriesConfig) and context.config.series.count is not None
    return chosen_by_count or not (left_out or slipped_in)
