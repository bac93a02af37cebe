"""From measured strengths to the mask B, under a prior."""

from crosscoders.presence.mask import to_mask
from crosscoders.presence.prediction import PriorForecaster

__all__ = ["PriorForecaster", "to_mask"]
