"""How much training, and on which mix of domains, lies between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from crosscoders import InputError

_MEASURES = ("step", "tokens", "learning_rate")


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
        return [column for column in self.table if column not in _MEASURES]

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


def read_exposure(path: Path) -> Exposure:
    try:
        cells = pd.read_csv(path, sep=r"[,;\t]", engine="python", header=None, dtype=str, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read the exposure table {path}, which must be a header and then rows of as many plain numbers, "
            f"with no title and no commas inside numbers: {error}"
        ) from error
    cells = cells.apply(lambda column: column.str.strip(' "')).replace("", None)
    cells = cells.dropna(how="all").dropna(how="all", axis=1)
    header = [str(name).lower() for name in cells.iloc[0]] if len(cells) else []
    header = ["learning_rate" if name in ("lr", "learning rate") else name for name in header]
    if "step" not in header or len(cells) < 2 or len(set(header)) < len(header):
        raise InputError(f"{path} must start with a header of distinct names, `step` among them, and have rows")
    cells = cells.iloc[1:].set_axis(header, axis=1)
    table = cells.apply(pd.to_numeric, errors="coerce").astype(float)
    for row, column in np.argwhere(~(np.isfinite(table) & (table >= 0)).to_numpy())[:1]:
        raise InputError(
            f"{path}, row {row + 1}: {header[column]} is {cells.fillna('').iloc[row, column]!r}. Every column must "
            "hold plain numbers such as 0.25 or 1e-3, at least 0"
        )
    exposure = Exposure(table[table["step"] > 0].sort_values("step", ignore_index=True), path.name)
    _check(exposure, path)
    return exposure


def _check(exposure: Exposure, path: Path) -> None:
    table = exposure.table
    if table.empty:
        raise InputError(f"{path} has no row after step 0")
    faults = {
        "is not a whole number": table["step"] % 1 != 0,
        "has two rows": table["step"].duplicated(),
        "has fewer tokens so far than the row before": table.get("tokens", table["step"]).diff() < 0,
    }
    if exposure.domains:
        faults[f"has domain shares ({', '.join(exposure.domains)}) that do not add up to 1"] = (
            table[exposure.domains].sum(axis=1) - 1
        ).abs() > 0.02
    for fault, rows in faults.items():
        if rows.any():
            raise InputError(f"{path}: step {table['step'][rows].iloc[0]:g} {fault}")
