"""Which crossings of the threshold are real: those with a doubling or halving on both halves of the documents."""

from dataclasses import dataclass

import numpy as np

from crosscoders.lineage.measure import Traces

_CLEAR = 3.0
"""Standard errors."""


@dataclass(frozen=True)
class Switches:
    """Arrays of [step, component, feature]."""

    held: np.ndarray
    """It changes only at a confirmed switch, so an edge that hovers about the threshold keeps its state."""
    above: np.ndarray
    """Whether the measured strength reaches the threshold."""
    before: np.ndarray
    """At a switch, the strengths that confirmed it. They may lie some steps either side."""
    after: np.ndarray


def find_switches(traces: Traces, threshold: float) -> Switches:
    """Each step is set against the edge's extreme since its last switch, so that slow changes count too."""
    value, error, gap = (each.numpy() for each in vars(traces.strength).values())
    energy, above = traces.energy.numpy(), value >= threshold
    flips, before, after = np.zeros_like(above), np.zeros_like(value), np.zeros_like(value)
    on, extreme, crossing = above[0].copy(), np.zeros(above.shape[1:], int), np.zeros(above.shape[1:], int)
    edges = tuple(np.indices(on.shape))
    for step in range(1, len(value)):
        crossing[above[step] != above[step - 1]] = step
        low, high = (np.where(on, step, extreme), *edges), (np.where(on, extreme, step), *edges)
        doubled = value[high] - 2 * value[low] >= np.abs(gap[high] - 2 * gap[low])
        clear = value[high] - value[low] >= _CLEAR * np.hypot(error[high], error[low])
        # Strength is a share, so it also moves when the component's other writes do.
        written = value[high] * energy[high] >= 2 * (value[low] + error[low]) * energy[low]
        from_nothing = ~on & (value[low] <= _CLEAR * error[low])
        switched = (above[step] != on) & doubled & clear & (written | from_nothing)

        at, earlier = (crossing[switched], *np.nonzero(switched)), value[extreme, *edges]
        flips[at], before[at], after[at] = True, earlier[switched], value[step][switched]
        extreme[switched | np.where(on, value[step] > earlier, value[step] < earlier)] = step
        on ^= switched
    return Switches(above[0] ^ np.logical_xor.accumulate(flips), above, before, after)
