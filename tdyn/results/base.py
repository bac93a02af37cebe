"""Which stages of a run folder are finished, and what all of its results share."""

from functools import cached_property
from pathlib import Path
from typing import Any

from tdyn.run_folder import names
from tdyn.run_folder.fit_files import StoredFit
from tdyn.run_folder.store import Store
from tdyn.run_folder.token_latents import TokenLatents


class RunBase:
    def __init__(self, folder: Path | str) -> None:
        self._store = Store(folder)
        self._store.manifest()
        self.folder = self._store.folder

    def has(self, stage: str) -> bool:
        """Say whether the stage has been finished on the folder's latest inputs."""
        pieces = self._store.current(stage)
        if pieces and stage == "intervene":
            return len(pieces) == len(self.about["steps"])
        return bool(pieces)

    def _pieces(self, stage: str) -> list[Path]:
        if not self.has(stage):
            raise self._store.missing(stage)
        return list(self._store.current(stage))

    @property
    def seconds(self) -> dict[str, float]:
        """Each finished stage took this long when it was computed."""
        records = {stage: [*self._store.current(stage).values()] for stage in names.STAGES}
        if records["fit"]:
            records["fit"] += self._store.current(names.CODE).values()
        return {
            stage: round(sum(record["seconds"] for record in pieces), 2) for stage, pieces in records.items() if pieces
        }

    @cached_property
    def _fit(self) -> StoredFit:
        return StoredFit.current_in(self._store)

    @property
    def about(self) -> dict[str, Any]:
        """This holds the fit's steps, components, settings, learned prior, unit of exposure, and count of sinks."""
        return self._fit.about

    @property
    def code(self) -> TokenLatents:
        """This is the fit's sparse code, beside the tokens that it describes."""
        return self._fit.code.token_latents
