"""The probe's domains, and on which of them each feature fires."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array


def probe_domains(tokens: pd.DataFrame) -> list[str]:
    return sorted(tokens["domain"].dropna().unique()) if "domain" in tokens else []


def domain_shares(codes: csr_array, tokens: pd.DataFrame) -> pd.DataFrame:
    """Return each domain's share of each feature's firing rates, with a row per feature and a column per domain.

    With r[f, d] the fraction of domain d's tokens on which feature f fires, the share is r[f, d] / Σ_d r[f, d]. Rates
    are compared, not counts, so the probe's own mix does not matter. `codes` and `tokens` both have a row per token.
    """
    firing = (codes > 0).astype(np.float32)
    groups = tokens.groupby("domain", observed=True).indices if "domain" in tokens else {}
    rates = pd.DataFrame({domain: firing[rows].mean(axis=0) for domain, rows in groups.items()}, range(codes.shape[1]))
    return rates.div(rates.sum(axis=1).clip(lower=1e-30), axis=0).rename_axis("feature")


def domain_features(shares: pd.DataFrame) -> pd.DataFrame:
    """Return whether each domain has over half of each feature's firing rates, given `domain_shares`.

    Every feature has that on one of two domains, so with two it takes three quarters.
    """
    return shares > (0.75 if shares.shape[1] == 2 else 0.5)
