"""Which crossings of the threshold are real: those with a doubling or halving on both halves of the documents."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from crosscoders.lineage.measure import Traces

_CLEAR = 3.0
"""A switch must change the strength by this many standard errors. Fewer would find more switches, and more noise."""


@dataclass(frozen=True)
class Switches:
    """Each edge's state at each step, and the strengths at which it switched."""

    held: Bool[np.ndarray, "step component feature"]
    """It changes only at a confirmed switch, so an edge that hovers about the threshold keeps its state."""
    above: Bool[np.ndarray, "step component feature"]
    """Whether the measured strength reaches the threshold."""
    before: Float[np.ndarray, "step component feature"]
    """With `after`, the strengths that confirmed a switch, and 0 elsewhere. They may lie some steps either side."""
    after: Float[np.ndarray, "step component feature"]


def find_switches(traces: Traces, threshold: float) -> Switches:
    """Find the crossings of the threshold at which the strength, and the write itself, clearly double or halve.

    Each step is set against the edge's extreme since its last switch, so that slow changes count too. A switch is
    dated at the latest crossing.
    """
    value = traces.strength.value.numpy()
    above = value >= threshold
    flips = np.zeros_like(above)
    before, after = np.zeros_like(value), np.zeros_like(value)
    on = above[0].copy()
    extreme_step = np.zeros(on.shape, int)
    crossing_step = np.zeros(on.shape, int)
    edges = tuple(np.indices(on.shape))
    for step in range(1, len(value)):
        crossing_step[above[step] != above[step - 1]] = step
        switched = above[step] != on
        crossed = np.nonzero(switched)
        switched[crossed] = _is_confirmed(traces, crossed, on[crossed], step, extreme_step[crossed])
        extreme = value[extreme_step, *edges]
        dated = (crossing_step[switched], *np.nonzero(switched))
        flips[dated] = True
        before[dated], after[dated] = extreme[switched], value[step][switched]
        extreme_step[switched | np.where(on, value[step] > extreme, value[step] < extreme)] = step
        on ^= switched
    return Switches(above[0] ^ np.logical_xor.accumulate(flips), above, before, after)


def _is_confirmed(
    traces: Traces,
    edges: tuple[Int[np.ndarray, " edge"], ...],
    on: Bool[np.ndarray, " edge"],
    step: int,
    extreme_step: Int[np.ndarray, " edge"],
) -> Bool[np.ndarray, " edge"]:
    """Say whether each edge has clearly halved since its extreme if it is on, or doubled if it is off.

    `edges` gives their components and their features.
    """
    value, error = traces.strength.value.numpy(), traces.strength.error.numpy()
    deviation = traces.strength.split_half_deviation.numpy()
    energy = traces.energy.numpy()
    low = (np.where(on, step, extreme_step), *edges)
    high = (np.where(on, extreme_step, step), *edges)
    doubled_on_both_halves = value[high] - 2 * value[low] >= np.abs(deviation[high] - 2 * deviation[low])
    clear = value[high] - value[low] >= _CLEAR * np.hypot(error[high], error[low])
    # Strength is a share, so it also moves when the component's other writes do.
    write_doubled = value[high] * energy[high] >= 2 * (value[low] + error[low]) * energy[low]
    from_nothing = ~on & (value[low] <= _CLEAR * error[low])
    return doubled_on_both_halves & clear & (write_doubled | from_nothing)
