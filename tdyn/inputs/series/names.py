"""Reading steps from the names of folders and hub revisions, and choosing among them."""

import math
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from crosscoders import InputError
from tdyn.config.schema import SeriesConfig
from tdyn.progress import logger, note_left_out

_NUMBER = r"(?P<step>\d+(?:\.\d+(?=[kmb]))?)(?P<unit>k|(?-i:[MB])|)(?![a-z\d]|\.\d)"
_STEP = rf"(?:checkpoint|ckpt|(?:global_?)?steps?|iter(?:ation)?)[-_=]?{_NUMBER}"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_USUAL = re.compile(
    rf"(?:stage(?P<stage>\d+)-)?(?P<branch>ingredient\d+-)?{_STEP}(?:-tokens[\d.]+[a-z]?)?", re.IGNORECASE
)
_ANY = re.compile(rf"(?P<stage>)(?P<branch>.*?)(?:epoch[-_=]?\d+[-_])?{_STEP}.*", re.IGNORECASE)
_NAMES_SHOWN = 4
"""A message lists this many names, which is enough to show their form."""


class NamedStep(NamedTuple):
    step: int
    stage: int | None
    run: str
    """This is what the name has before its step, which tells parallel runs apart."""


def read_name(name: str) -> NamedStep | None:
    """Return what one name says. The `iter` of a name such as `Jupiter-7B` is no word of its own, and says nothing."""
    match = _USUAL.fullmatch(name) or _ANY.fullmatch(name)
    if not match or (match["branch"] or "")[-1:].isalpha():
        return None
    return NamedStep(_step(match), int(match["stage"]) if match["stage"] else None, match["branch"] or "")


def _step(match: re.Match[str]) -> int:
    return round(float(match["step"]) * _UNITS[match["unit"].lower()])


def number_names(names: Iterable[str], patterns: list[str], owner: str, quiet: bool = False) -> dict[int, str]:
    """Return the names that match one of the patterns (all, if there is none) by their steps, in order.

    Where a stage's counter restarts, it goes on from the end of the stage before, which is its step 0. Messages call
    the folder or repository `owner`. Names that are left out are reported, unless `quiet`.
    """
    matches = _match_names(sorted(set(names)), patterns, owner, quiet)
    numbered: dict[int, str] = {}
    for stage in sorted({int(match["stage"] or 0) for match in matches}):
        in_stage = [match for match in matches if int(match["stage"] or 0) == stage]
        if len(branches := {match["branch"]: match.string for match in in_stage}) > 1:
            raise InputError(
                f"{owner} holds parallel runs, such as {' and '.join(list(branches.values())[:_NAMES_SHOWN])}: "
                "choose one with `series.match`, which takes patterns such as [stage1-*, stage2-ingredient1-*]"
            )
        steps = [_step(match) for match in in_stage]
        previous_end = max(numbered, default=0)
        start = previous_end if min(steps) < previous_end else 0
        for step, match in zip(steps, in_stage, strict=True):
            if previous_end and start + step == previous_end:
                continue
            if numbered.setdefault(start + step, match.string) != match.string:
                raise InputError(f"in {owner}, {numbered[start + step]} and {match.string} have the same step")
    return dict(sorted(numbered.items()))


def _match_names(names: list[str], patterns: list[str], owner: str, quiet: bool) -> list[re.Match[str]]:
    """Names such as `tmp-checkpoint-5` count only where there are no usual ones."""
    selected = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
    matches = [*filter(None, map(_USUAL.fullmatch, selected))] or [*filter(None, map(_ANY.fullmatch, selected))]
    if not matches:
        wanted = f"that match {', '.join(patterns)}" if patterns else "named checkpoint-N, step-N or the like"
        shown = f"; it has {', '.join(names[:_NAMES_SHOWN])}" if names else ""
        raise InputError(f"{owner} has no checkpoints {wanted}{shown}. To number them yourself, list them in `series`")
    unread = sorted({name for name in selected if re.search(r"\d", name)} - {match.string for match in matches})
    if not quiet:
        note_left_out(unread, owner, "are not named like the rest, and could be listed in `series`")
    return matches


def choose_steps(
    steps: list[int],
    wanted: SeriesConfig,
    usual_count: int | None,
    *,
    until: int | None = None,
    also: Collection[int] = (),
) -> list[int]:
    """Return the steps that the config names and does not skip, thinned to its `count` and `spacing`.

    `usual_count` applies where the config gives neither `count` nor `steps`, and None takes all. Beyond the count, the
    steps in `also` are spared, and so are those that were chosen when the series ended at `until`.
    """
    _check_named_steps(sorted(steps), wanted)
    steps = sorted(set(steps).intersection(wanted.steps or steps) - set(wanted.skip))
    if not steps:
        raise InputError(f"series.skip and series.steps leave no checkpoint of those in {wanted.path}")
    count = wanted.count or (None if wanted.steps else usual_count)
    if count is None:
        return steps
    past = [step for step in steps if until is None or step <= until]
    spared = {*_thin(steps, count, wanted.spacing), *_thin(past, count, wanted.spacing), *also}
    return [step for step in steps if step in spared]


def _check_named_steps(steps: list[int], wanted: SeriesConfig) -> None:
    """Refuse a step in `steps` or `skip` that the series lacks, unless a trainer may have deleted it."""
    for key in "steps", "skip":
        for missing in sorted(set(getattr(wanted, key) or ()) - set(steps)):
            if not _may_be_deleted(missing, steps):
                nearest = min(steps, key=lambda step: abs(step - missing))
                raise InputError(
                    f"series.{key} names step {missing}, which {wanted.path} lacks; the nearest is {nearest}"
                )
    if gone := sorted(set(wanted.steps or ()) - set(steps) - set(wanted.skip)):
        logger.warning("series.steps names %s, which %s no longer holds.", ", ".join(map(str, gone)), wanted.path)


def _may_be_deleted(step: int, on_hand: list[int]) -> bool:
    """A trainer deletes its oldest checkpoints, but may spare the best one, which is then the first on hand."""
    after_best = len(on_hand) > 1 and step < on_hand[1] and step % math.gcd(*on_hand) == 0
    return step < on_hand[0] or after_best


def _thin(steps: list[int], count: int, spacing: str) -> list[int]:
    """Take the steps in order. Whenever there is one too many, drop the one whose neighbours are closest together.

    The choice thus passes through that of every shorter series: a new step drops one other, mostly the one just before
    it, and brings none back. The first and the last are kept, or the last alone if `count` is 1.
    """
    if count == 1 or count >= len(steps):
        return steps[-count:]
    # Step 0 has no logarithm, so it stands at half of the next step.
    places = np.array([steps[0] or (steps[1] / 2 if spacing == "log" else 0), *steps[1:]], float)
    distance = np.divide if spacing == "log" else np.subtract
    chosen = list(range(count))
    for newest in range(count, len(steps)):
        chosen.append(newest)
        del chosen[1 + int(distance(places[chosen[2:]], places[chosen[:-2]]).argmin())]
    return [steps[index] for index in chosen]
