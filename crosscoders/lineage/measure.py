"""What lineage reads from a series, measured in one pass on two halves of the documents.

Nothing here uses the prior, the order of the code's columns or their scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int, Integer
from scipy.sparse import csr_array
from torch import Tensor

from crosscoders.data.folds import FOLDS, is_training
from crosscoders.data.statistics import ActivationStats
from crosscoders.dictionary.latents import Latents
from crosscoders.footprint import QUARTERS
from crosscoders.lineage.directions import Directions, Pairs
from crosscoders.lineage.readability import Readability
from crosscoders.lineage.support import Support
from crosscoders.sparse import cross_product
from crosscoders.strength.decoders import DecoderRegression
from crosscoders.strength.jackknife import Strength, measure_strength
from crosscoders.strength.measure import StrengthMeter
from crosscoders.strength.moments import Moments, measure_moments

_NESTED_SHARE = 0.8
"""A feature is part of another that fires on this share of its tokens. It is below 1 because a fitted code errs."""
_NESTED_SIZES = (0.05, 0.8)
"""A part fires this often, relative to its parent. Any rare feature lies in a dense one, and an equal is no part."""


@dataclass(frozen=True)
class Traces:
    """All the measurements from which events are named."""

    strength: Strength
    """It is stacked over the steps."""
    energy: Float[Tensor, "step component feature"]
    """Σ‖r‖² where the feature fires, in the checkpoint's own units."""
    supported: Bool[Tensor, "step component feature"]
    """Whether the edge's measurement rests on more than a few tokens and documents. See `Support`."""
    readable: Float[Tensor, "step half feature"]
    """The share of the feature's variance that the activations give. See `Readability`."""
    knows_tokens: bool
    """Whether `readable` leaves out what token identity gives."""
    parallel: Pairs
    """The pairs whose directions are alike, or nearly so, at some step."""
    nested: Pairs
    """Each pair is a feature, and another that nearly always fires when it does."""
    gram: Float[Tensor, "feature feature"]
    """The centred AᵀA."""
    mean: Float[Tensor, " feature"]
    """The code's mean, ā."""


def measure_traces(
    meters: Sequence[StrengthMeter],
    series_stats: Sequence[ActivationStats],
    tokens: Integer[Tensor, " token"] | None,
    floor: float,
    beside: int,
) -> list[Traces]:
    """Read each checkpoint once, and measure each code's strengths, readability and the geometry of related pairs.

    The meters' codes have the same source and folds. `tokens` gives each token's type, where it is known. At each step,
    parallel pairs are sought only among the features that have an edge as strong as `floor`. A code's cosines must find
    room `beside` that many bytes.
    """
    workspace, steps = meters[0].workspace, range(len(series_stats))
    tracers = [_Tracer(meter, len(steps), floor, beside) for meter in meters]
    codes = [meter.latent_moments for meter in meters]
    with_values = [(meter.latent_moments, meter.code.values) for meter in meters]
    readability = Readability(with_values, meters[0].code.folds, tokens, workspace)

    def measure(step: int, stats: ActivationStats) -> None:
        supports = [Support(code, stats) for code in codes]
        moments = measure_moments(codes, step, stats, readability.watch, *(support.watch for support in supports))
        readable = readability.measure(moments, stats.mean)
        for at, tracer in enumerate(tracers):
            tracer.add(step, moments[at], supports[at].measure(), readable[at])

    for step in workspace.progress(steps, "Tracing features"):
        measure(step, series_stats[step])
    return [tracer.traces(knows_tokens=tokens is not None) for tracer in tracers]


class _Tracer:
    """It gathers one code's `Traces`, a checkpoint at a time."""

    def __init__(self, meter: StrengthMeter, steps: int, floor: float, beside: int) -> None:
        self._code = meter.latent_moments
        self._floor = floor
        self._regression = DecoderRegression(self._code, QUARTERS)
        self._nested = _find_nested(meter.code, meter.workspace.device)
        self._directions = Directions(steps, self._code.features, meter.workspace, beside)
        self._strengths: list[Strength] = []
        self._by_step: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(
        self,
        step: int,
        moments: Moments,
        supported: Bool[Tensor, "component feature"],
        readable: Float[Tensor, "half feature"],
    ) -> None:
        """This overwrites the moments' AᵀR."""
        strength, decoders = measure_strength(self._regression, moments)
        self._strengths.append(strength)
        energy = (moments.firing_energy[:FOLDS].sum(0) * moments.scale.square()).T.cpu()
        self._by_step.append((energy, supported, readable))
        writes = self._regression.solve_by_parts(moments.cross, decoders).mul_(self._code.mean[:, None])
        self._directions.add(step, writes, (strength.value >= self._floor).any(0).to(writes.device))

    def traces(self, knows_tokens: bool) -> Traces:
        energy, supported, readable = map(torch.stack, zip(*self._by_step, strict=True))
        return Traces(
            strength=Strength.stack(self._strengths),
            energy=energy,
            supported=supported,
            readable=readable,
            knows_tokens=knows_tokens,
            parallel=self._directions.parallel(),
            nested=self._directions.of(self._nested),
            gram=self._code.gram.cpu(),
            mean=self._code.mean.cpu(),
        )


def _find_nested(code: Latents, device: torch.device) -> Int[Tensor, "pair 2"]:
    """Find the pairs (child, parent) in which the parent fires on nearly all of the child's tokens."""
    firing = csr_array(code.values[is_training(code.folds).numpy()] > 0)
    together = cross_product(firing, firing, device)
    counts = together.diagonal()
    pairs = (together >= (_NESTED_SHARE * counts[:, None]).clamp_min(1)).nonzero()
    size = counts[pairs[:, 0]] / counts[pairs[:, 1]]
    smallest, largest = _NESTED_SIZES
    return pairs[(size >= smallest) & (size <= largest)].cpu()
