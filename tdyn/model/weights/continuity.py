"""Whether the checkpoints of a series are one run, in order, that changes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from crosscoders import InputError
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.weights.signature import Signature, aligned, are_related, may_have_forgotten, same_run

Signatures = Mapping[Checkpoint, Signature]

_MUCH_CLOSER = 0.8
"""In a random walk, the next checkpoint but one is 1.41 times as far as the next, and with the two swapped 0.71 times.

Even weights that only jitter about one point give 1.
"""
_LEAST_DISTANCE = 5e-3
"""Saving in bf16 moves weights by about 2e-3 of their length, so a shorter distance says nothing about order."""
_LEAST_MOVED = 200
"""A distance that rests on this many values is known to about 3%."""


def refuse_strangers(series: Sequence[Checkpoint], known: Signatures) -> None:
    """Refuse neighbours in the series whose weights are unrelated. Those without a signature are passed over."""
    for earlier, later in pairwise(series):
        if earlier not in known or later not in known or may_have_forgotten(earlier.step, later.step):
            continue
        if are_related(known[earlier].weights, known[later].weights) is False:
            raise InputError(
                f"{later} does not continue {earlier}: their weights are unrelated, as those of two seeds are. "
                f"{_stranger(earlier, later, known)} is from another run: leave it out with `series.skip`. To "
                "compare unrelated checkpoints, or if this is one run after all, set `one_run: false`"
            )


def _stranger(earlier: Checkpoint, later: Checkpoint, known: Signatures) -> str:
    """Name the one that has fewer relatives in the series."""
    relatives = {
        checkpoint: sum(bool(are_related(known[checkpoint].weights, other.weights)) for other in known.values())
        for checkpoint in (earlier, later)
    }
    if relatives[earlier] == relatives[later]:
        return "One of the two"
    return f"Checkpoint {min(relatives, key=relatives.__getitem__).step}"


def doubts(known: Signatures, new: Collection[Checkpoint]) -> Iterator[str]:
    """Say what suggests, but does not prove, that the `new` checkpoints are not of one run with the rest, in order."""
    series = sorted(known, key=lambda checkpoint: checkpoint.step)
    for earlier, later in pairwise(series):
        if earlier not in new and later not in new:
            continue
        if are_related(known[earlier].weights, known[later].weights) is False:
            yield (
                f"The weights of {later} are unrelated to those of {earlier}. Either one is from another run, or "
                "training has wiped out its start. A checkpoint between them would tell which."
            )
        elif same_run(known[earlier], known[later]) is False:
            yield f"The adapter of {later} is unrelated to that of {earlier}: it is from another run on the same base."
    for origin, neighbour, beyond in _out_of_order([known[checkpoint] for checkpoint in series]):
        if any(series[index] in new for index in (origin, neighbour, beyond)):
            yield (
                f"The series may be out of order, or mix runs that share a start: the weights of {series[origin]} are "
                f"much closer to those of {series[beyond]} than to those of {series[neighbour]}, which lies between."
            )
            return


def _out_of_order(signatures: Sequence[Signature]) -> Iterator[tuple[int, int, int]]:
    """Find each checkpoint that is much closer to one beyond its neighbour than to that neighbour."""
    if len(signatures) < 3 or not (matrices := aligned([own.weights | own.adapter for own in signatures])):
        return
    points = _directions(matrices)
    distances = np.sqrt((2 - 2 * points @ points.T).clip(min=0))
    for origin in range(len(points)):
        for ahead in range(origin + 1, len(points)), range(origin - 1, -1, -1):
            if len(ahead) < 2:
                continue
            neighbour = ahead[0]
            beyond = ahead[1 + int(distances[origin, ahead[1:]].argmin())]
            much_closer = distances[origin, beyond] < _MUCH_CLOSER * distances[origin, neighbour]
            if much_closer and _is_measurable(points[neighbour] - points[origin]):
                yield origin, neighbour, beyond


def _directions(matrices: list[Float[np.ndarray, "checkpoint _value"]]) -> Float[np.ndarray, "checkpoint place"]:
    """Give unit vectors in which all matrices count alike. Lengths are left out, since they rise and fall in a run."""
    tiny = np.finfo(np.float32).tiny
    units = [values / np.linalg.norm(values.astype(float), axis=1, keepdims=True).clip(tiny) for values in matrices]
    return np.concatenate(units, axis=1) / len(units) ** 0.5


def _is_measurable(move: Float[np.ndarray, " place"]) -> bool:
    squares = move**2
    return bool(squares.sum() > _LEAST_DISTANCE**2 and squares.sum() ** 2 > _LEAST_MOVED * (squares**2).sum())
