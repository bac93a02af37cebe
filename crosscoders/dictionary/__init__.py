"""The sparse code a that all components and checkpoints share: learning it, applying it and comparing it."""

from crosscoders.dictionary.identifiability import Unidentified
from crosscoders.dictionary.latents import Latents
from crosscoders.dictionary.matching import SAME_FEATURE, code_correlation, match_features
from crosscoders.dictionary.readout import Readout, fit_readout
from crosscoders.dictionary.shared_encoder import SharedEncoder

__all__ = [
    "SAME_FEATURE",
    "Latents",
    "Readout",
    "SharedEncoder",
    "Unidentified",
    "code_correlation",
    "fit_readout",
    "match_features",
]
