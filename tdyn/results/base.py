"""Which stages of a run folder are finished, and what all of its results share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from crosscoders import InputError
from tdyn.results.judgements import Judgement
from tdyn.run_folder import names
from tdyn.run_folder.earlier import earlier_folders
from tdyn.run_folder.manifest import Record, records_in
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.tables import load_table
from tdyn.run_folder.store import Store
from tdyn.run_folder.token_latents import TokenLatents


class RunBase:
    """What it has shown stays as it was, whatever is written to the folder while it is open."""

    def __init__(self, folder: Path | str) -> None:
        self._opened = Store(folder)
        self._opened.manifest()
        self._shown: dict[str, dict[str, Record]] = {}
        self._stored_fit: StoredFit | None = None
        self._seen: tuple[int, int] | None = None
        self._records(names.FIT)

    @property
    def _store(self) -> Store:
        """If results that it has shown are superseded, it follows them into `earlier/`."""
        status = (self._opened.folder / names.MANIFEST).stat()
        if self._seen != (status.st_ino, status.st_mtime_ns):
            self._seen = status.st_ino, status.st_mtime_ns
            stores = [self._opened, *map(Store, earlier_folders(self._opened.folder)[::-1])]
            self._opened = next(filter(self._has_what_was_shown, stores), self._opened)
        return self._opened

    def _has_what_was_shown(self, store: Store) -> bool:
        def ids(records: dict[str, Record]) -> set[str]:
            return {record["id"] for record in records.values()}

        # A stored forecast is never superseded.
        shown = {stage: records for stage, records in self._shown.items() if stage != "forecast"}
        return all(ids(records) <= ids(store.published(stage)) for stage, records in shown.items())

    @property
    def folder(self) -> Path:
        """This is where the results lie."""
        return self._store.folder

    @property
    def config(self) -> dict[str, Any]:
        """These are the config's keys as the stages had them. A folder from 0.4.0 has none."""
        return self._store.manifest().config

    @property
    def earlier(self) -> list[Self]:
        """These are the folder's superseded analyses, oldest first."""
        return [type(self)(folder) for folder in earlier_folders(self.folder)]

    def _records(self, stage: str) -> dict[str, Record]:
        if stage == "extract":  # no reader sees an extraction, so it is never published
            return records_in(self.folder, stage)
        has_features = stage in (names.FIT, "forecast", names.OUTCOMES) or self.has(names.FIT)
        if stage not in self._shown and has_features and (records := self._store.published(stage)):
            self._shown[stage] = records
        return self._shown.get(stage, {})

    def has(self, stage: str) -> bool:
        """Say whether the stage has been finished, and not superseded since."""
        return bool(self._records(stage))

    def _finished(self, stage: str) -> dict[str, Record]:
        if not (records := self._records(stage)):
            raise self._store.missing(stage)
        return records

    def _pieces(self, stage: str) -> list[Path]:
        return [self.folder / name for name in self._finished(stage)]

    def _table(self, stage: str, name: str, order: list[str]) -> pd.DataFrame:
        table = pd.concat([load_table(piece, name) for piece in self._pieces(stage)])
        if "step" in table:  # the fit may have gained steps since it was opened
            table = table[table["step"] <= self.about["steps"][-1]]
        return table.sort_values(order, kind="stable", ignore_index=True)

    def _judged_by_step(self, stage: str, judge: Callable[[int], Mapping[str, pd.DataFrame]]) -> list[Judgement]:
        """There is one for each measured step, in order, so that a step's verdicts stay when later steps are added."""
        records = self._finished(stage)
        pieces = {step: names.at_step(stage, step) for step in self.about["steps"]}
        return [
            Judgement.of(self._store, name, records[name]["id"], partial(judge, step))
            for step, name in pieces.items()
            if name in records
        ]

    def judgements(self) -> list[Judgement]:
        """List what is judged from the finished measurements, for the command that made them to store."""
        return []

    @property
    def seconds(self) -> dict[str, float]:
        """Each finished stage took this long when it was computed."""
        records = {stage: list(self._records(stage).values()) for stage in names.STAGES}
        for result, stage in names.MADE_BY.items():
            records[stage] += self._records(result).values()
        return {
            stage: round(sum(record["seconds"] for record in pieces), 2) for stage, pieces in records.items() if pieces
        }

    @property
    def _fit(self) -> StoredFit:
        self._finished(names.FIT)
        store, before = self._store, self._stored_fit
        if before is not None and before.folder.parent == store.folder:
            return before
        self._stored_fit = StoredFit(store)
        # Its steps are settled now, because the fit may gain more.
        self._stored_fit.about = before.about if before else self._stored_fit.about
        return self._stored_fit

    @property
    def about(self) -> dict[str, Any]:
        """This holds the fit's steps, components, settings, learned prior, unit of exposure, and outliers."""
        return self._fit.about

    @property
    def code(self) -> TokenLatents:
        """This is the fit's sparse code, beside the tokens that it describes."""
        return self._fit.code.token_latents


def with_tuples(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Parquet gives lists back as arrays."""
    return table.assign(
        **{name: table[name].map(lambda values: tuple(np.asarray(values).tolist())) for name in columns}
    )


def check_known(what: str, given: Sequence[Any], known: list[Any]) -> None:
    for value in given:
        if value not in known:
            raise InputError(f"there is no {what} {value!r}: the run has {', '.join(map(str, known)) or 'none'}")
