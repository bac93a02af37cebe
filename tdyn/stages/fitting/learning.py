"""Learning a code of the series' first checkpoints, as the fit, its second seed and every cutoff do."""

from collections.abc import Callable, Sequence

from crosscoders.data import ActivationStats
from crosscoders.dictionary import Latents, SharedEncoder
from crosscoders.fitting import learn_code
from tdyn.causal.importance import head_importance
from tdyn.model.activations import ModelActivations
from tdyn.stages.context import StageContext


def learn_series_code(
    context: StageContext,
    series_stats: Sequence[ActivationStats],
    seed: int,
    keep: Callable[[SharedEncoder, list[dict[str, float]]], None] | None = None,
) -> Latents:
    """Only the checkpoints that have statistics are read. The heads that matter at the last get more features."""
    source, count = context.source, len(series_stats)
    importance = head_importance(source, count - 1, seed) if isinstance(source, ModelActivations) else None
    clock, workspace = context.clock(count), source.workspace
    return learn_code(source, series_stats, source.folds, clock, context.settings, seed, workspace, keep, importance)
