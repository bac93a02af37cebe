"""Given the code: each checkpoint's decoders v, and the strength of every edge with its standard error."""

from crosscoders.strength.fvu import fvu_by_component, total_fvu
from crosscoders.strength.jackknife import Strength
from crosscoders.strength.measure import Measurements, StrengthMeter

__all__ = ["Measurements", "Strength", "StrengthMeter", "fvu_by_component", "total_fvu"]
