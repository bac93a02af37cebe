"""What a run shows, in plain sentences."""

from tdyn.findings.arrivals import describe_arrivals
from tdyn.findings.finding import Finding
from tdyn.findings.forecasts import describe_forecasts
from tdyn.findings.lineage import describe_lineage
from tdyn.findings.outliers import describe_outliers
from tdyn.findings.presence import describe_presence
from tdyn.findings.use import describe_heads, describe_use
from tdyn.results.counts import edges_by_domain, events_by_step
from tdyn.results.run import Run

__all__ = ["Finding", "edges_by_domain", "events_by_step", "findings", "linked_findings"]


def linked_findings(run: Run) -> list[Finding]:
    """Describe each finished stage, in sentences that link to their evidence. The leading ones come first."""
    parts = [
        ("intervene", describe_heads),
        ("fit", describe_arrivals),
        ("lineage", describe_lineage),
        ("intervene", describe_use),
        (None, describe_forecasts),
        ("fit", describe_presence),
        ("fit", describe_outliers),
    ]
    described = [finding for stage, describe in parts if stage is None or run.has(stage) for finding in describe(run)]
    return sorted(described, key=lambda finding: not finding.leading)


def findings(run: Run) -> list[str]:
    """Give the sentences of `linked_findings` alone."""
    return [finding.text for finding in linked_findings(run)]
