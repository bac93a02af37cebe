"""See how features form in a transformer as it trains."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosscoders import InputError
    from tdyn.config import Config, load_config
    from tdyn.exposure_callback import ExposureCallback
    from tdyn.pipeline import Pipeline
    from tdyn.results import Run, open_run
    from tdyn.scoring import brier_skill, score_predictions
    from tdyn.usage import relative_indirect_effect

__all__ = [
    "Config",
    "ExposureCallback",
    "InputError",
    "Pipeline",
    "Run",
    "brier_skill",
    "load_config",
    "open_run",
    "relative_indirect_effect",
    "score_predictions",
]

_HOMES = {
    "Config": "tdyn.config",
    "ExposureCallback": "tdyn.exposure_callback",
    "InputError": "crosscoders",
    "Pipeline": "tdyn.pipeline",
    "Run": "tdyn.results",
    "brier_skill": "tdyn.scoring",
    "score_predictions": "tdyn.scoring",
    "load_config": "tdyn.config",
    "open_run": "tdyn.results",
    "relative_indirect_effect": "tdyn.usage",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `tdyn --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'tdyn' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
