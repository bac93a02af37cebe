"""How much training, and on which mix of domains, lies between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crosscoders import InputError

MEASURES = ["step", "tokens", "learning_rate"]
"""The columns that are not domains."""
_COURSE_ROWS, _LEAST_BATCHES_MISSED = 200, 10


@dataclass(frozen=True)
class Exposure:
    """A row describes the steps since the row before. Past the last row, that row goes on."""

    table: pd.DataFrame
    """step; optionally tokens so far and learning_rate; and each domain's share."""
    origin: str = "a table"

    @classmethod
    def of_steps_alone(cls) -> "Exposure":
        return cls(pd.DataFrame({"step": [1.0]}), "steps alone")

    @property
    def domains(self) -> list[str]:
        return [column for column in self.table if column not in MEASURES]

    @property
    def unit(self) -> str:
        if "learning_rate" in self.table:
            return "summed learning rate"
        return "tokens" if "tokens" in self.table else "steps"

    def clock(self, steps: Sequence[int]) -> np.ndarray:
        """The training done by each step, in `unit`."""
        return self._accumulate(steps, np.ones(len(self.table)))

    def clock_by_domain(self, steps: Sequence[int], domains: Sequence[str]) -> np.ndarray:
        """[step, domain]. A domain that the table lacks gets none."""
        shares = self.table.reindex(columns=[domain.lower() for domain in domains], fill_value=0.0)
        clocks = [self._accumulate(steps, share) for share in shares.to_numpy().T]
        return np.reshape(clocks, (len(domains), len(steps))).T

    def clocks(self, steps: Sequence[int], domains: Sequence[str]) -> pd.DataFrame:
        """A row per step: the training done in all, and then that on each domain."""
        return pd.DataFrame(np.c_[self.clock(steps), self.clock_by_domain(steps, domains)], steps, ["", *domains])

    def course(self, checkpoints: Sequence[int]) -> pd.DataFrame:
        """By step, up to the last checkpoint: the mean learning rate and shares since the row before."""
        shares, last = self.table.set_index("step")[self.domains], checkpoints[-1]
        changes = [step for name in shares for step, _ in mix_changes(shares[name]) if step < last]
        steps = np.union1d(np.linspace(0, last, _COURSE_ROWS + 1).astype(int), [*checkpoints, *changes])
        ends, widths = np.r_[0, self.table["step"]], np.diff(self.table["step"], prepend=0)
        rates = self.table.drop(columns=["step", "tokens"], errors="ignore")
        sums = {name: np.interp(steps, ends, np.r_[0, (widths * rates[name]).cumsum()]) for name in rates}
        means = {name: np.diff(each) / np.diff(steps) for name, each in sums.items()}
        return pd.DataFrame(means, pd.Index(steps[1:], name="step"))

    def changed(self, cutoff: int, change: "Exposure", probed: Sequence[str]) -> "Exposure":
        """After the cutoff, the other table's columns replace this one's. `probed` are the probe's domains."""
        known = [*self.domains, *map(str.lower, probed)]
        if change.domains and not self.domains:
            raise InputError("it gives a mix, but the mix so far is not known: give `exposure` a table with domains")
        if unknown := [domain for domain in change.domains if domain not in known]:
            raise InputError(f"there is no domain {unknown[0]!r}: the domains are {', '.join(sorted(set(known)))}")
        if "learning_rate" in change.table and "learning_rate" not in self.table:
            raise InputError("it gives a learning rate, but the rate so far is not known: give it in `exposure`")
        if not change.domains and self.unit != change.unit:
            raise InputError(f"it gives {change.unit}, which changes nothing: training is measured in {self.unit}")
        change = change._going_on_from(self, cutoff)
        steps = np.union1d(np.r_[self.table["step"], change.table["step"]], [max(cutoff, 1), cutoff + 1])
        old, new, later = self._at_rows(steps), change._at_rows(steps), steps > cutoff
        if change.domains:
            old = old.assign(**{domain: 0.0 for domain in change.domains if domain not in old})
            old.loc[later, self.domains] = 0.0
        replaced = [column for column in new if column in old]
        old.loc[later, replaced] = new.loc[later, replaced]
        return Exposure(old.assign(tokens=old["tokens"].cumsum()) if "tokens" in old else old, self.origin)

    def _going_on_from(self, past: "Exposure", cutoff: int) -> "Exposure":
        """A table of tokens so far that starts after the cutoff needs a row for the cutoff."""
        if not ("tokens" in self.table and "tokens" in past.table and 0 < cutoff < self.table["step"].iloc[0]):
            return self
        so_far = past._tokens([cutoff])[0]
        if self.table["tokens"].iloc[0] < so_far:
            raise InputError(f"its tokens must count from the start of training, and the cutoff has {so_far:,.0f}")
        return Exposure(pd.concat([self.table[:1].assign(step=cutoff, tokens=so_far), self.table], ignore_index=True))

    def _tokens(self, steps: Sequence[int]) -> np.ndarray:
        return Exposure(self.table[["step", "tokens"]]).clock(steps)

    def _at_rows(self, steps: np.ndarray) -> pd.DataFrame:
        """The table cut at these steps, which include its own, with each row's own tokens in place of those so far."""
        rows = self.table.iloc[np.searchsorted(self.table["step"], steps).clip(max=len(self.table) - 1)]
        rows = rows.assign(step=steps).reset_index(drop=True)
        if "tokens" in rows:
            rows["tokens"] = np.diff(self._tokens(steps.tolist()), prepend=0)
        return rows

    def at(self, step: int) -> dict[str, float]:
        """All that the table says of the training up to a step."""
        by_domain = self.clock_by_domain([step], self.domains)[0].tolist()
        return {self.unit: float(self.clock([step])[0]), **dict(zip(self.domains, by_domain, strict=True))}

    def _accumulate(self, steps: Sequence[int], share: np.ndarray) -> np.ndarray:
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
    """The steps after which a domain joins the mix (true) or leaves it, from its share by step.

    A rare domain is missing from some batches by chance, so an absence must be long for its share.
    """
    ends, absent = np.r_[0, share.index], (share == 0).to_numpy()
    if absent.all():
        return []
    runs = ends[np.flatnonzero(np.diff(absent, prepend=False, append=False))].reshape(-1, 2)
    long = runs[runs[:, 1] - runs[:, 0] > _LEAST_BATCHES_MISSED / share[~absent].median()]
    return [(int(step), bool(joins)) for run in long for joins, step in enumerate(run) if 0 < step < ends[-1]]
