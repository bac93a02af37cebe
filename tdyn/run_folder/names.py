"""The name of everything at the top of a run folder, and of each piece of work in it.

The files inside a piece are named by the module of `pieces` that writes and reads them.
"""

STAGES = ("extract", "fit", "lineage", "intervene", "forecast", "backtest")
"""Each keeps its pieces in a folder of its name."""
CODE, FIT, LINEAGE, OUTCOMES = "code", "fit", "lineage", "outcomes"
LABELS, MECHANISMS, MECHANISM_EFFECTS = "labels", "mechanisms", "mechanism-effects"
LINKS, LEARNING_COEFFICIENTS = "links", "learning-coefficients"
MADE_BY = {LABELS: FIT, MECHANISMS: LINEAGE} | dict.fromkeys(
    [LINKS, MECHANISM_EFFECTS, LEARNING_COEFFICIENTS], "intervene"
)
"""A stage publishes these apart from its other results, so they can be added to a folder that has only those."""
FEATURE_LABELS = f"{LABELS}/features"
JUDGED, EARLIER = "judged", "earlier"
MANIFEST, LOCK, RECORD = "run.json", "run.lock", "record.json"
SUMMARY, REPORT, WANDB = "summary.json", "report.html", "wandb"
CACHE, DOWNLOADS, SCRATCH, KEPT = "cache", "downloads", ".tdyn-partial", "kept"
RESERVED = (*STAGES, *MADE_BY, CODE, OUTCOMES, JUDGED, CACHE, DOWNLOADS, WANDB, SUMMARY, REPORT)
"""A folder that holds one of these and no manifest is someone else's."""

_HASH_IN_NAME = 12
"""Hex digits: 48 bits, so two forecasts of one folder will not collide."""


def extraction(step: int) -> str:
    return f"extract/step-{step}"


def interventions(step: int) -> str:
    return at_step("intervene", step)


def at_step(result: str, step: int) -> str:
    """The name of one checkpoint's piece of a result."""
    return f"{result}/step-{step}"


def forecast(cutoff: int, identity: str) -> str:
    return f"forecast/cutoff-{cutoff}-{identity[:_HASH_IN_NAME]}"


def outcome(forecast_name: str, step: int, identity: str) -> str:
    return f"{OUTCOMES}/{forecast_name}/step-{step}-{identity}"


def backtest(cutoff: int) -> str:
    return f"backtest/cutoff-{cutoff}"


def checkpoint_input(step: int) -> str:
    """The name under which a record has a checkpoint's fingerprint."""
    return f"checkpoint {step}"
