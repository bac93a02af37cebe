"""Reading steps from the names of folders and hub revisions, and choosing among them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

import numpy as np

from crosscoders import InputError
from tdyn.config.schema import SeriesConfig
from tdyn.progress import note_left_out

_NUMBER = r"(?P<step>\d+(?:\.\d+(?=[kmb]))?)(?P<unit>k|(?-i:[MB])|)(?![a-z\d]|\.\d)"
_STEP = rf"(?:checkpoint|ckpt|(?:global_?)?steps?|iter(?:ation)?)[-_=]?{_NUMBER}"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_USUAL = re.compile(
    rf"(?:stage(?P<stage>\d+)-)?(?P<branch>ingredient\d+-)?{_STEP}(?:-tokens[\d.]+[a-z]?)?", re.IGNORECASE
)
_ANY = re.compile(rf"(?P<stage>)(?P<branch>.*?)(?:epoch[-_=]?\d+[-_])?{_STEP}.*", re.IGNORECASE)
_NAMES_SHOWN = 4


def number_names(names: Iterable[str], patterns: list[str], owner: str) -> dict[int, str]:
    """By step, in order. Names such as `tmp-checkpoint-5` count only where there are no usual ones."""
    names = sorted(set(names))
    matching = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
    found = [*filter(None, map(_USUAL.fullmatch, matching))] or [*filter(None, map(_ANY.fullmatch, matching))]
    if not found:
        wanted = f"that match {', '.join(patterns)}" if patterns else "named checkpoint-N, step-N or the like"
        shown = f"; it has {', '.join(names[:_NAMES_SHOWN])}" if names else ""
        raise InputError(f"{owner} has no checkpoints {wanted}{shown}. To number them yourself, list them in `series`")
    unread = sorted({name for name in matching if re.search(r"\d", name)} - {match.string for match in found})
    note_left_out(unread, owner, "are not named like the rest, and could be listed in `series`")
    numbered: dict[int, str] = {}
    for stage in sorted({int(match["stage"] or 0) for match in found}):
        own = [match for match in found if int(match["stage"] or 0) == stage]
        if len(branches := {match["branch"]: match.string for match in own}) > 1:
            raise InputError(
                f"{owner} holds parallel runs, such as {' and '.join(list(branches.values())[:_NAMES_SHOWN])}: "
                "choose one with `series.match`, which takes patterns such as [stage1-*, stage2-ingredient1-*]"
            )
        steps, end = [round(float(each["step"]) * _UNITS[each["unit"].lower()]) for each in own], max([0, *numbered])
        # Where a stage's counter restarts, it goes on from the end of the stage before, which is its step 0.
        start = end if numbered and min(steps) < end else 0
        for step, match in zip(steps, own, strict=True):
            if end and start + step == end:
                continue
            if numbered.setdefault(start + step, match.string) != match.string:
                raise InputError(f"in {owner}, {numbered[start + step]} and {match.string} have the same step")
    return dict(sorted(numbered.items()))


def choose_steps(steps: list[int], wanted: SeriesConfig, usual_count: int | None) -> list[int]:
    for key in "steps", "skip":
        for step in set(getattr(wanted, key) or ()) - set(steps):
            nearest = min(steps, key=lambda each: abs(each - step))
            raise InputError(f"series.{key} names step {step}, which {wanted.path} lacks; the nearest is {nearest}")
    steps = sorted(set(wanted.steps or steps) - set(wanted.skip))
    if not steps:
        raise InputError("series.skip leaves no checkpoint")
    count = wanted.count or (None if wanted.steps else usual_count)
    if count is None or count >= len(steps):
        return steps
    places = np.array(steps, float)
    if wanted.spacing == "log":
        places = np.log(np.maximum(places, steps[1] / 2 if steps[0] == 0 else 0))
    # From the last back to the first, each time spreading those still to choose over what is left.
    chosen = [len(steps) - 1]
    for left in range(count - 1, 0, -1):
        target = places[0] + (places[chosen[-1]] - places[0]) * (left - 1) / left
        chosen.append(left - 1 + int(np.abs(places[left - 1 : chosen[-1]] - target).argmin()))
    return [steps[index] for index in reversed(chosen)]
