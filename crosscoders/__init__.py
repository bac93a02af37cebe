"""Masked crosscoder dictionaries over a series of checkpoints, on plain tensors."""

from crosscoders.data.layout import Layout
from crosscoders.errors import InputError
from crosscoders.fitting import Fit, fit, fit_source
from crosscoders.lineage.tracing import Lineage, trace, trace_source
from crosscoders.runtime.workspace import Workspace
from crosscoders.settings import Settings

__all__ = [
    "Fit",
    "InputError",
    "Layout",
    "Lineage",
    "Settings",
    "Workspace",
    "fit",
    "fit_source",
    "source",
    "trace",
    "trace_source",
]
