"""What happened to each feature: births, splits, moves, and their reverses."""

from crosscoders.lineage.events import Event
from crosscoders.lineage.tracing import STEPS_APART, recurring, trace_codes

__all__ = ["STEPS_APART", "Event", "recurring", "trace_codes"]
