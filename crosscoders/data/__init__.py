"""What a fit reads: components' activations, the folds of their documents, and each checkpoint's statistics."""

from crosscoders.data.folds import EXCLUDED, FOLDS, HELD_OUT, assign_folds, is_training
from crosscoders.data.layout import Component
from crosscoders.data.outliers import find_sinks
from crosscoders.data.source import PackedActivations
from crosscoders.data.statistics import ActivationStats, measure_stats, weigh_tokens

__all__ = [
    "EXCLUDED",
    "FOLDS",
    "HELD_OUT",
    "ActivationStats",
    "Component",
    "PackedActivations",
    "assign_folds",
    "find_sinks",
    "is_training",
    "measure_stats",
    "weigh_tokens",
]
