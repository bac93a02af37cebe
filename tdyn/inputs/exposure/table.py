"""How much training, and on which mix of domains, lies between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float, Real

from crosscoders import InputError
from tdyn.progress import logger

MEASURES = ["step", "tokens", "learning_rate"]
"""Every column but these is a domain."""
_COURSE_ROWS = 200
"""A fit stores the course of training in about this many rows, which trades its detail against its size."""
_LEAST_BATCHES_MISSED = 10
"""A domain has left the mix once its usual share would have filled this many batches. Chance explains less."""
_MISSPELLING = 0.8
"""Two names this alike differ by about one letter in five."""


@dataclass(frozen=True)
class Exposure:
    """A row describes the steps since the row before. Past the last row, that row goes on."""

    table: pd.DataFrame
    """It has `step`, and may have `tokens` so far, `learning_rate`, and a column for each domain's share."""
    origin: str = "a table"
    known_until: int | None = None
    """A log vouches for the steps up to this one, wherever its table ends."""

    @classmethod
    def of_steps_alone(cls) -> "Exposure":
        return cls(pd.DataFrame({"step": [1.0]}), "steps alone")

    @property
    def domains(self) -> list[str]:
        return [column for column in self.table if column not in MEASURES]

    @property
    def reach(self) -> int:
        """This is the last step at which a checkpoint may lie."""
        return int(self.table["step"].iloc[-1]) if self.known_until is None else self.known_until

    @property
    def unit(self) -> str:
        if "learning_rate" in self.table:
            return "summed learning rate"
        return "tokens" if "tokens" in self.table else "steps"

    def check_domains(self, probed: Sequence[str]) -> None:
        """Tell of each domain of the probe that the mix lacks, and refuse one that the mix seems to misspell."""
        unprobed = sorted(set(self.domains) - set(map(str.lower, probed)))
        for domain in probed:
            if not self.domains or domain.lower() in self.domains:
                continue
            if alike := get_close_matches(domain.lower(), unprobed, cutoff=_MISSPELLING):
                raise InputError(
                    f"{self.origin} has a column {alike[0]!r}, but the probe's domain is {domain!r}: spell them "
                    f"alike, or add a column {domain!r} of zeros if that domain was not trained on"
                )
            logger.warning("The exposure table has no column %r, so that domain counts as untrained.", domain)

    def clock(self, steps: Sequence[int]) -> Float[np.ndarray, " step"]:
        """Return the training done by each step, in `unit`: the sum of the learning rates, tokens or steps up to it."""
        return self._accumulate(steps, np.ones(len(self.table)))

    def clock_by_domain(self, steps: Sequence[int], domains: Sequence[str]) -> Float[np.ndarray, "step domain"]:
        """Return `clock` with each step weighted by a domain's share. A domain that the table lacks gets none."""
        shares = self.table.reindex(columns=[domain.lower() for domain in domains], fill_value=0.0)
        clocks = [self._accumulate(steps, share) for share in shares.to_numpy().T]
        return np.reshape(clocks, (len(domains), len(steps))).T  # np.stack would refuse an empty list

    def clocks(self, steps: Sequence[int], domains: Sequence[str]) -> pd.DataFrame:
        """Return a row per step, with the training done in all, and then that on each domain."""
        return pd.DataFrame(np.c_[self.clock(steps), self.clock_by_domain(steps, domains)], steps, ["", *domains])

    def mix_between(self, start: int, end: int) -> dict[str, float]:
        """Return each domain's share of the training between two steps. It is empty if there is no mix or training."""
        amounts = np.diff(self.clock_by_domain([start, end], self.domains), axis=0)[0]
        return dict(zip(self.domains, (amounts / amounts.sum()).tolist(), strict=True)) if amounts.sum() > 0 else {}

    def tokens_per_step(self, start: int, end: int) -> float | None:
        return float(np.diff(self._tokens([start, end]))[0]) / (end - start) if "tokens" in self.table else None

    def course(self, checkpoints: Sequence[int]) -> pd.DataFrame:
        """Return rows up to the last checkpoint, with the mean learning rate and shares since the row before.

        The rows are evenly spaced, with more at the checkpoints and at each change of mix.
        """
        shares = self.table.set_index("step")[self.domains]
        last = checkpoints[-1]
        changes = [step for name in shares for step, _ in mix_changes(shares[name]) if step < last]
        steps = np.union1d(np.linspace(0, last, _COURSE_ROWS + 1).astype(int), [*checkpoints, *changes])
        ends = np.r_[0, self.table["step"]]
        widths = np.diff(self.table["step"], prepend=0)
        rates = self.table.drop(columns=["step", "tokens"], errors="ignore")
        sums = {name: np.interp(steps, ends, np.r_[0, (widths * rates[name]).cumsum()]) for name in rates}
        means = {name: np.diff(summed) / np.diff(steps) for name, summed in sums.items()}
        return pd.DataFrame(means, pd.Index(steps[1:], name="step"))

    def changed(self, cutoff: int, change: "Exposure", probed: Sequence[str]) -> "Exposure":
        """Return this exposure with the columns of `change` in place of its own after the step `cutoff`.

        A new mix replaces the whole mix, and may name any of the probe's domains, which are `probed`.
        """
        self._check_change(change, probed)
        change = change._going_on_from(self, cutoff)
        steps = np.union1d(np.r_[self.table["step"], change.table["step"]], [max(cutoff, 1), cutoff + 1])
        rows = self._at_rows(steps)
        new_rows = change._at_rows(steps)
        later = steps > cutoff
        if change.domains:
            rows = rows.assign(**{domain: 0.0 for domain in change.domains if domain not in rows})
            rows.loc[later, self.domains] = 0.0
        replaced = [column for column in new_rows if column in rows]
        rows.loc[later, replaced] = new_rows.loc[later, replaced]
        return Exposure(rows.assign(tokens=rows["tokens"].cumsum()) if "tokens" in rows else rows, self.origin)

    def _check_change(self, change: "Exposure", probed: Sequence[str]) -> None:
        known = [*self.domains, *map(str.lower, probed)]
        if change.domains and not self.domains:
            raise InputError("it gives a mix, but the mix so far is not known: give `exposure` a table with domains")
        if unknown := [domain for domain in change.domains if domain not in known]:
            raise InputError(f"there is no domain {unknown[0]!r}: the domains are {', '.join(sorted(set(known)))}")
        if "learning_rate" in change.table and "learning_rate" not in self.table:
            raise InputError("it gives a learning rate, but the rate so far is not known: give it in `exposure`")
        if not change.domains and self.unit != change.unit:
            raise InputError(f"it gives {change.unit}, which changes nothing: training is measured in {self.unit}")

    def _going_on_from(self, past: "Exposure", cutoff: int) -> "Exposure":
        """A table of tokens so far that starts after the cutoff needs a row for the cutoff."""
        if not ("tokens" in self.table and "tokens" in past.table and 0 < cutoff < self.table["step"].iloc[0]):
            return self
        so_far = past._tokens([cutoff])[0]
        if self.table["tokens"].iloc[0] < so_far:
            raise InputError(f"its tokens must count from the start of training, and the cutoff has {so_far:,.0f}")
        return Exposure(pd.concat([self.table[:1].assign(step=cutoff, tokens=so_far), self.table], ignore_index=True))

    def _tokens(self, steps: Sequence[int]) -> Float[np.ndarray, " step"]:
        return Exposure(self.table[["step", "tokens"]]).clock(steps)

    def _at_rows(self, steps: Real[np.ndarray, " step"]) -> pd.DataFrame:
        """Cut the table at these steps, which include its own. `tokens` then counts each row's alone."""
        rows = self.table.iloc[np.searchsorted(self.table["step"], steps).clip(max=len(self.table) - 1)]
        rows = rows.assign(step=steps).reset_index(drop=True)
        if "tokens" in rows:
            rows["tokens"] = np.diff(self._tokens(steps.tolist()), prepend=0)
        return rows

    def at(self, step: int) -> dict[str, float]:
        """Return all that the table says of the training up to a step."""
        by_domain = self.clock_by_domain([step], self.domains)[0].tolist()
        return {self.unit: float(self.clock([step])[0]), **dict(zip(self.domains, by_domain, strict=True))}

    def _accumulate(self, steps: Sequence[int], share: Real[np.ndarray, " row"]) -> Float[np.ndarray, " step"]:
        ends = np.concatenate([[0], self.table["step"]])
        amounts = np.diff(ends)
        if "learning_rate" in self.table:
            amounts = amounts * self.table["learning_rate"].to_numpy()
        elif "tokens" in self.table:
            amounts = np.diff(self.table["tokens"], prepend=0)
        amounts = amounts * share
        beyond = np.maximum(np.asarray(steps) - ends[-1], 0) * amounts[-1] / (ends[-1] - ends[-2])
        return np.interp(steps, ends, np.concatenate([[0], amounts.cumsum()])) + beyond


def mix_changes(share: pd.Series) -> list[tuple[int, bool]]:
    """Return the steps after which a domain joins the mix (True) or leaves it (False), given its share by step.

    A rare domain is missing from some batches by chance, so an absence must be long for its share.
    """
    absent = (share == 0).to_numpy()
    if absent.all():
        return []
    ends = np.r_[0, share.index]
    switches = ends[np.flatnonzero(np.diff(absent, prepend=False, append=False))]
    least_absence = _LEAST_BATCHES_MISSED / share[~absent].median()
    changes = []
    for leaves, joins in rearrange(switches, "(absence side) -> absence side", side=2):
        if joins - leaves > least_absence:
            changes += [(leaves, False), (joins, True)]
    return [(int(step), joining) for step, joining in changes if 0 < step < ends[-1]]
