"""Turning measurements into the arrays that a forecaster sees."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from crosscoders import Layout
from crosscoders.dictionary import Latents
from crosscoders.strength import Measurements
from tdyn.forecast.history import History
from tdyn.inputs.exposure.table import Exposure
from tdyn.inputs.probe.domains import probe_domains
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.token_latents import TokenLatents


def training_domains(tokens: pd.DataFrame, exposure: Exposure) -> list[str]:
    """List the probe's domains and the mix's. One that the probe lacks still shakes the model when it arrives."""
    return sorted({*map(str.lower, probe_domains(tokens)), *exposure.domains})


def feature_shares(code: Latents, tokens: pd.DataFrame, clocks: pd.DataFrame) -> Float[np.ndarray, "feature domain"]:
    """Give each domain's share of a feature's firing, for the domains of the clocks."""
    shares = TokenLatents.of(tokens, code).domain_shares.T.groupby(str.lower).sum().T
    return np.ascontiguousarray(shares.reindex(columns=clocks.columns[1:], fill_value=0), float)


def make_history(
    layout: Layout,
    measurements: Measurements,
    threshold: float,
    code: Latents,
    tokens: pd.DataFrame,
    clocks: pd.DataFrame,
) -> History:
    """`clocks` is `Exposure.clocks` at the steps that were read."""
    return History(
        layout=layout,
        strength=measurements.strength.value.numpy() / threshold,
        error=measurements.strength.error.numpy() / threshold,
        direction_change=measurements.direction_change.numpy(),
        fvu=measurements.fvu.numpy(),
        firing_rate=code.firing_rate,
        domain_shares=feature_shares(code, tokens, clocks),
        clock=np.array(clocks.iloc[:, 0], float),
        clock_by_domain=np.ascontiguousarray(clocks.iloc[:, 1:], float),
    )


def history_of_fit(fit: StoredFit) -> History:
    """Make the history of the whole series from what its fit measured."""
    code = fit.code.token_latents
    return make_history(fit.layout, fit.measurements, fit.settings.threshold, code.latents, code.table, fit.clocks)
