"""What `fit_source` and `trace_source` need, for activations too large for memory."""

from crosscoders.data.folds import assign_folds
from crosscoders.data.source import Source
from crosscoders.data.statistics import measure_series_stats

__all__ = ["Source", "assign_folds", "measure_series_stats"]
