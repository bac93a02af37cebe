"""Which stages of a run folder are finished, and what all of its results share."""

from functools import cached_property
from pathlib import Path
from typing import Any

from tdyn.code_view import CodeView
from tdyn.store import Store, read_json

STAGES = ("extract", "fit", "lineage", "intervene", "forecast", "backtest")


class MissingResult(AttributeError):
    """The stage that makes this result has not been run on the folder's latest inputs."""


class RunFolder:
    def __init__(self, folder: Path | str) -> None:
        self._store = Store(folder)
        self._store.manifest()
        self.folder = self._store.folder

    def has(self, stage: str) -> bool:
        """Whether the stage has been finished on the folder's latest inputs."""
        pieces = self._store.current(stage)
        if pieces and stage == "intervene":
            return len(pieces) == len(self.about["steps"])
        return bool(pieces)

    def _pieces(self, stage: str) -> list[Path]:
        if not self.has(stage):
            state = "is unfinished, or was made from other inputs" if (self.folder / stage).exists() else "is missing"
            raise MissingResult(f"the {stage} result in {self.folder} {state}: run `tdyn {stage}`")
        return list(self._store.current(stage))

    def _folder(self, stage: str) -> Path:
        return self._pieces(stage)[0]

    @property
    def seconds(self) -> dict[str, float]:
        """What each stage took when it was computed."""
        records = {stage: [*self._store.current(stage).values()] for stage in STAGES}
        records["fit"] += self._store.current("code").values() if records["fit"] else []
        return {stage: round(sum(r["seconds"] for r in each), 2) for stage, each in records.items() if each}

    @cached_property
    def about(self) -> dict[str, Any]:
        """The fit's steps, components, settings, learned prior, unit of exposure, and count of sinks."""
        return read_json(self._folder("fit") / "fit.json")

    @cached_property
    def code(self) -> CodeView:
        fit = self._folder("fit")
        # Format 1 kept it in the fit.
        return CodeView.saved_in(fit if (fit / "codes.npz").is_file() else self.folder / "code")
