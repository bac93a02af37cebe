"""The steps of a series that is given as a list."""

from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import PurePath

from crosscoders import InputError
from tdyn.config.schema import CheckpointConfig
from tdyn.inputs.series.names import NamedStep, number_names, read_name
from tdyn.progress import logger


def listed_steps(entries: list[CheckpointConfig]) -> list[int]:
    """Return each entry's step: the one that it gives, or else the one in its name, or else its place in the list."""
    given = [entry.step for entry in entries if entry.step is not None]
    if not entries or 0 < len(given) < len(entries):
        raise InputError("a listed series needs a checkpoint, and a step on every entry or on none")
    if given:
        return given
    places = _distinguishing_places(entries)
    named = [(place, name) for place in places if (name := read_name(place.name))]
    if len(named) == len(places) and (steps := _from_names(named)):
        return steps
    for (earlier, first), (later, second) in pairwise(named):
        if first.step > second.step and first.stage == second.stage:
            logger.warning(
                "The series is numbered 0, 1, … as it is listed, which puts %s before %s. To set the order, give "
                "each entry a `step`.",
                earlier,
                later,
            )
            break
    return list(range(len(entries)))


def _distinguishing_places(entries: list[CheckpointConfig]) -> list[PurePath]:
    """Return each path with its revision, less any ending that all share, as in `step-100/hf` and `step-200/hf`."""
    places = [PurePath(entry.path, entry.revision or "") for entry in entries]
    while len(set(places)) > 1 and len({place.name for place in places}) == 1 and places[0].name:
        places = [place.parent for place in places]
    return places


def _from_names(named: list[tuple[PurePath, NamedStep]]) -> list[int] | None:
    """Return the steps, if the names are those of one counter or of numbered stages."""
    if any(name.stage is not None for _, name in named):
        with suppress(InputError):  # they are of parallel runs, or have the same step
            numbered = number_names((place.name for place, _ in named), [], "the list", quiet=True)
            steps = {name: step for step, name in numbered.items()}
            if len(steps) == len(named):
                return [steps[place.name] for place, _ in named]
        return None
    counted = [name.step for _, name in named]
    return counted if len(set(counted)) == len(counted) and not _restarts(named) else None


def _restarts(named: list[tuple[PurePath, NamedStep]]) -> bool:
    """Tell whether runs are listed one after another and a later one counts anew, as fine-tuning does."""
    runs = [
        (run, [name.step for _, name in members])
        for run, members in groupby(named, key=lambda entry: (entry[0].parent, entry[1].run))
    ]
    in_turn = len(dict(runs)) == len(runs)
    return in_turn and any(min(later) < max(earlier) for (_, earlier), (_, later) in pairwise(runs))
