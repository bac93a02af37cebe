"""Masked crosscoder dictionaries over a series of checkpoints, on plain tensors."""

from crosscoders.fitting import Fit, fit, fit_source
from crosscoders.layout import InputError, Layout
from crosscoders.lineage import Lineage, trace, trace_source
from crosscoders.settings import Settings
from crosscoders.workspace import Workspace

__all__ = [
    "Fit",
    "InputError",
    "Layout",
    "Lineage",
    "Settings",
    "Workspace",
    "fit",
    "fit_source",
    "trace",
    "trace_source",
]
