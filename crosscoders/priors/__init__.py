"""Priors over masks, and inference under them. docs/priors.md has the model."""

from crosscoders.priors.allocation import Finite, IndianBuffet, OneParameter, StickBreaking
from crosscoders.priors.chains import Filtered, Smoothed
from crosscoders.priors.dynamics import DependentBuffet, MarkovBuffet, Refresh, Setting, Sticky
from crosscoders.priors.inference import MaskModel
from crosscoders.priors.learning import learn_prior
from crosscoders.priors.prior import ALLOCATIONS, DYNAMICS, Family, Prior

__all__ = [
    "ALLOCATIONS",
    "DYNAMICS",
    "DependentBuffet",
    "Family",
    "Filtered",
    "Finite",
    "IndianBuffet",
    "MarkovBuffet",
    "MaskModel",
    "OneParameter",
    "Prior",
    "Refresh",
    "Setting",
    "Smoothed",
    "StickBreaking",
    "Sticky",
    "learn_prior",
]
