"""Counts by step, which the findings, the plots and the W&B log all show."""

import pandas as pd

from tdyn.inputs.probe.domains import domain_features
from tdyn.results.run import Run


def edges_by_domain(run: Run) -> pd.DataFrame:
    """Count the present edges of each domain's features, with a row per step and a column per domain."""
    return run.mask.sum("component").to_pandas() @ domain_features(run.domain_shares).astype(int)


def events_by_step(run: Run) -> pd.DataFrame:
    """Count the events after the first checkpoint, with a row per step and a column per kind."""
    events = run.events[run.events["kind"] != "innate"]
    return events.groupby(["step", "kind"]).size().unstack(fill_value=0).reindex(run.about["steps"], fill_value=0)
