"""Which stages of a run folder are finished, and what all of its results share."""

from pathlib import Path
from typing import Any, Self

from tdyn.run_folder import names
from tdyn.run_folder.earlier import earlier_folders
from tdyn.run_folder.fit_files import StoredFit
from tdyn.run_folder.manifest import Record, records_in
from tdyn.run_folder.store import Store
from tdyn.run_folder.token_latents import TokenLatents


class RunBase:
    def __init__(self, folder: Path | str) -> None:
        self._opened = Store(folder)
        self._opened.manifest()
        self._fits: dict[Path, StoredFit] = {}
        self._fit_identity = self._opened.identity(names.FIT) if self._opened.published(names.FIT) else None
        self._seen: tuple[int, int] | None = None

    @property
    def _store(self) -> Store:
        """If the fit is superseded while this is open, it follows that fit into `earlier/`, and so never mixes two."""
        status = (self._opened.folder / names.MANIFEST).stat()
        if self._fit_identity and self._seen != (status.st_ino, status.st_mtime_ns):
            self._seen = status.st_ino, status.st_mtime_ns
            stores = [self._opened, *map(Store, earlier_folders(self._opened.folder)[::-1])]
            homes = (
                store
                for store in stores
                if store.published(names.FIT) and store.identity(names.FIT) == self._fit_identity
            )
            self._opened = next(homes, self._opened)
        return self._opened

    @property
    def folder(self) -> Path:
        return self._store.folder

    @property
    def earlier(self) -> list[Self]:
        """These are the folder's superseded analyses, oldest first."""
        return [type(self)(folder) for folder in earlier_folders(self.folder)]

    def _records(self, stage: str) -> dict[str, Record]:
        if stage == "extract":  # no reader sees an extraction, so it is never published
            return records_in(self.folder, stage)
        has_features = stage in ("forecast", names.OUTCOMES) or self._store.published(names.FIT)
        return self._store.published(stage) if has_features else {}

    def has(self, stage: str) -> bool:
        """Say whether the stage has been finished, and not superseded since."""
        return bool(self._records(stage))

    def _finished(self, stage: str) -> dict[str, Record]:
        if not (records := self._records(stage)):
            raise self._store.missing(stage)
        return records

    def _pieces(self, stage: str) -> list[Path]:
        return [self.folder / name for name in self._finished(stage)]

    @property
    def seconds(self) -> dict[str, float]:
        """Each finished stage took this long when it was computed."""
        records = {stage: self._records(stage).values() for stage in names.STAGES}
        return {
            stage: round(sum(record["seconds"] for record in pieces), 2) for stage, pieces in records.items() if pieces
        }

    @property
    def _fit(self) -> StoredFit:
        store = self._store
        if store.folder not in self._fits:
            self._fits = {store.folder: StoredFit.published_in(store)}
        return self._fits[store.folder]

    @property
    def about(self) -> dict[str, Any]:
        """This holds the fit's steps, components, settings, learned prior, unit of exposure, and outliers."""
        return self._fit.about

    @property
    def code(self) -> TokenLatents:
        """This is the fit's sparse code, beside the tokens that it describes."""
        return self._fit.code.token_latents
