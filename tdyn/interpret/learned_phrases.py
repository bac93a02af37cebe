"""Which phrases a series learns, and when: those whose surprisal falls far more than that of the others."""

from itertools import pairwise

import numpy as np
import pandas as pd
from jaxtyping import Float

_LEAST_FALL = 10.0
"""A learned phrase becomes likelier by this many nats. Brief fine-tuning moves ordinary phrases by up to about 6."""
_LEAST_SHARE = 2 / 3
"""It loses this share of its surprisal, so a long phrase must be known, and not just of a kind that is now familiar."""
_LEAD, _OF_OTHERS = 3.0, 0.75
"""Its fall is this many times that quantile of the other phrases' falls. Early in training all of them fall."""
_EDGES = 0.1
"""A fall is dated from the last step with under this share of it made, to the first with under this share to go."""


def date_phrases(phrases: pd.DataFrame, surprisal: pd.DataFrame) -> pd.DataFrame:
    """Give each phrase the steps `before` and `after` its greatest fall, and say whether it was `learned` then.

    `surprisal` has a row for each phrase and a column for each step. A phrase that overlaps a learned one with a larger
    fall gives that one its features, and is left out. The rows are in order of `fall`.
    """
    values, steps, rows = surprisal.to_numpy(), surprisal.columns.to_numpy(), []
    pairs = [set(pairwise(ids)) for ids in phrases["ids"]]
    for index, own in enumerate(values):
        before, after = _date_fall(own)
        falls = values[:, before] - values[:, after]
        others = falls[[not pairs[index] & theirs for theirs in pairs]]
        usual = np.quantile(others, _OF_OTHERS) if len(others) else 0
        learned = falls[index] >= max(_LEAST_FALL, _LEAST_SHARE * own[before], _LEAD * usual)
        rows.append((learned, falls[index], steps[before], steps[after], own[before], own[after]))
    columns = ["learned", "fall", "before", "after", "surprisal_before", "surprisal_after"]
    table = phrases[["text"]].join(pd.DataFrame(rows, columns=columns), how="inner").astype({"learned": bool})
    table = table.sort_values("fall", ascending=False, kind="stable")
    features: dict[int, list[int]] = {}
    for index in table.index:
        wholes = (whole for whole in features if table["learned"][whole] and pairs[whole] & pairs[index])
        features.setdefault(next(wholes, index), []).extend(map(int, phrases["features"][index]))
    return table.loc[list(features)].assign(features=list(map(tuple, features.values()))).reset_index(drop=True)


def _date_fall(surprisal: Float[np.ndarray, " step"]) -> tuple[int, int]:
    """Give the indices of the checkpoints either side of the greatest fall. They are equal if there is none."""
    lowest = int((np.maximum.accumulate(surprisal) - surprisal).argmax())
    highest = int(surprisal[: lowest + 1].argmax())
    fallen, whole = surprisal[highest] - surprisal, surprisal[highest] - surprisal[lowest]
    after = highest + int((fallen[highest:] >= (1 - _EDGES) * whole).argmax())
    return int(np.flatnonzero(fallen[: after + 1] <= _EDGES * whole)[-1]), after
