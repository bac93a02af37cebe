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
"""A message lists this many names, which is enough to show their form."""


def number_names(names: Iterable[str], patterns: list[str], owner: str) -> dict[int, str]:
    """Return the names that match one of the patterns (all, if there is none) by their steps, in order.

    Where a stage's counter restarts, it goes on from the end of the stage before, which is its step 0. Messages call
    the folder or repository `owner`.
    """
    matches = _match_names(sorted(set(names)), patterns, owner)
    numbered: dict[int, str] = {}
    for stage in sorted({int(match["stage"] or 0) for match in matches}):
        in_stage = [match for match in matches if int(match["stage"] or 0) == stage]
        if len(branches := {match["branch"]: match.string for match in in_stage}) > 1:
            raise InputError(
                f"{owner} holds parallel runs, such as {' and '.join(list(branches.values())[:_NAMES_SHOWN])}: "
                "choose one with `series.match`, which takes patterns such as [stage1-*, stage2-ingredient1-*]"
            )
        steps = [round(float(match["step"]) * _UNITS[match["unit"].lower()]) for match in in_stage]
        previous_end = max(numbered, default=0)
        start = previous_end if min(steps) < previous_end else 0
        for step, match in zip(steps, in_stage, strict=True):
            if previous_end and start + step == previous_end:
                continue
            if numbered.setdefault(start + step, match.string) != match.string:
                raise InputError(f"in {owner}, {numbered[start + step]} and {match.string} have the same step")
    return dict(sorted(numbered.items()))


def _match_names(names: list[str], patterns: list[str], owner: str) -> list[re.Match[str]]:
    """Names such as `tmp-checkpoint-5` count only where there are no usual ones."""
    selected = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
    matches = [*filter(None, map(_USUAL.fullmatch, selected))] or [*filter(None, map(_ANY.fullmatch, selected))]
    if not matches:
        wanted = f"that match {', '.join(patterns)}" if patterns else "named checkpoint-N, step-N or the like"
        shown = f"; it has {', '.join(names[:_NAMES_SHOWN])}" if names else ""
        raise InputError(f"{owner} has no checkpoints {wanted}{shown}. To number them yourself, list them in `series`")
    unread = sorted({name for name in selected if re.search(r"\d", name)} - {match.string for match in matches})
    note_left_out(unread, owner, "are not named like the rest, and could be listed in `series`")
    return matches


def choose_steps(steps: list[int], wanted: SeriesConfig, usual_count: int | None) -> list[int]:
    """Return the steps that the config names and does not skip, thinned to its `count` and `spacing`.

    `usual_count` applies where the config gives neither `count` nor `steps`, and None takes all.
    """
    for key in "steps", "skip":
        for missing in set(getattr(wanted, key) or ()) - set(steps):
            nearest = min(steps, key=lambda step: abs(step - missing))
            raise InputError(f"series.{key} names step {missing}, which {wanted.path} lacks; the nearest is {nearest}")
    steps = sorted(set(wanted.steps or steps) - set(wanted.skip))
    if not steps:
        raise InputError("series.skip leaves no checkpoint")
    count = wanted.count or (None if wanted.steps else usual_count)
    if count is None or count >= len(steps):
        return steps
    return _thin(steps, count, wanted.spacing)


def _thin(steps: list[int], count: int, spacing: str) -> list[int]:
    """Choose from the last step back to the first, each time spreading those still to choose over what is left."""
    scaled = np.array(steps, float)
    if spacing == "log":  # step 0 has no logarithm, so it stands at half of the next step
        scaled = np.log(np.maximum(scaled, steps[1] / 2 if steps[0] == 0 else 0))
    chosen = [len(steps) - 1]
    for left in range(count - 1, 0, -1):
        target = scaled[0] + (scaled[chosen[-1]] - scaled[0]) * (left - 1) / left
        chosen.append(left - 1 + int(np.abs(scaled[left - 1 : chosen[-1]] - target).argmin()))
    return [steps[index] for index in reversed(chosen)]
