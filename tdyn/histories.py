"""Turning measurements into the arrays that a forecaster sees."""

import numpy as np
import pandas as pd

from crosscoders import Layout
from crosscoders.fitting import Code
from crosscoders.folds import EXCLUDED
from crosscoders.gauge import Readings
from tdyn.domains import domain_shares, probe_domains
from tdyn.exposure import Exposure
from tdyn.forecast.history import History


def training_domains(tokens: pd.DataFrame, exposure: Exposure) -> list[str]:
    """The probe's domains and the mix's. One that the probe lacks still shakes the model when it arrives."""
    return sorted({*map(str.lower, probe_domains(tokens)), *exposure.domains})


def feature_shares(code: Code, tokens: pd.DataFrame, clocks: pd.DataFrame) -> np.ndarray:
    """[feature, domain], for the domains of the clocks."""
    kept = np.flatnonzero(code.folds != EXCLUDED)
    shares = domain_shares(code.values[kept], tokens.iloc[kept]).T.groupby(str.lower).sum().T
    return np.ascontiguousarray(shares.reindex(columns=clocks.columns[1:], fill_value=0), float)


def make_history(
    layout: Layout, readings: Readings, threshold: float, code: Code, tokens: pd.DataFrame, clocks: pd.DataFrame
) -> History:
    """`clocks` is `Exposure.clocks` at the steps that were read."""
    return History(
        layout=layout,
        strength=readings.strength.value.numpy() / threshold,
        error=readings.strength.error.numpy() / threshold,
        turn=readings.turn.numpy(),
        fvu=readings.fvu.numpy(),
        firing_rate=np.bincount(code.values.indices, minlength=code.values.shape[1])
        / int((code.folds != EXCLUDED).sum()),
        domain_shares=feature_shares(code, tokens, clocks),
        clock=np.array(clocks.iloc[:, 0], float),
        clock_by_domain=np.ascontiguousarray(clocks.iloc[:, 1:], float),
    )
