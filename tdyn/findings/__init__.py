"""What a run shows, in plain sentences."""

from tdyn.findings.arrivals import describe_arrivals
from tdyn.findings.changes import describe_changes, describe_phrases
from tdyn.findings.circuits import describe_coefficients, describe_handovers, describe_links
from tdyn.findings.finding import Finding
from tdyn.findings.forecasts import describe_forecasts
from tdyn.findings.lineage import describe_lineage
from tdyn.findings.mechanisms import describe_mechanisms, describe_missed
from tdyn.findings.outliers import describe_outliers
from tdyn.findings.presence import describe_presence
from tdyn.findings.use import describe_heads, describe_use
from tdyn.results.derived.counts import edges_by_domain, events_by_step
from tdyn.results.run import Run
from tdyn.run_folder import names

__all__ = ["Finding", "edges_by_domain", "events_by_step", "findings", "linked_findings"]


def linked_findings(run: Run) -> list[Finding]:
    """Describe each finished stage, in sentences that link to their evidence. The leading ones come first."""
    parts = [
        (names.LABELS, describe_phrases),
        (names.MECHANISMS, describe_mechanisms),
        (names.LINKS, describe_links),
        (names.LABELS, describe_changes),
        ("intervene", describe_heads),
        ("intervene", describe_missed),
        ("intervene", describe_handovers),
        (names.LEARNING_COEFFICIENTS, describe_coefficients),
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
