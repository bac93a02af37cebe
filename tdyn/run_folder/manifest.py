"""run.json, which lists a folder's finished results, and each piece's record of what it was made from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from crosscoders import InputError
from tdyn.files import read_json, write_json
from tdyn.run_folder import names

FORMAT = 3
Record = dict[str, Any]
"""It has a piece's `inputs`, `id`, `files` and `seconds`, and the version of `tdyn` that made it."""


@dataclass
class Manifest:
    results: dict[str, list[str]] = field(default_factory=dict)
    """The pieces of each finished stage. A piece that is not listed is shown to no reader."""
    config: dict[str, Any] = field(default_factory=dict)
    """The config's keys, each as it was for the stage that it belongs to."""
    backtest_start: int = 0
    """The first cutoff that counts. It is no input of a cutoff's piece, so changing it redoes nothing."""
    written: dict[str, str] = field(default_factory=dict)
    """A digest of the summary and of the report, by which ours are told from files of the user's."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            stored = read_json(folder / names.MANIFEST)
            number = stored.pop("tdyn_format")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder} is not a tdyn run folder: it has no run.json of ours") from error
        if number == 1:
            raise InputError(
                f"{folder} has format 1, which no release of tdyn wrote: run the analysis into a new folder"
            )
        if number == 2:
            return _from_format_2(folder, stored["inputs"])
        if number != FORMAT:
            raise InputError(f"{folder} has format {number}, and this tdyn reads up to format {FORMAT}: upgrade tdyn")
        return cls(**stored)

    @classmethod
    def bring_up_to_date(cls, folder: Path) -> None:
        """Start the manifest, or rewrite one of an older format, which is rightly read only while no piece changes."""
        if not (folder / names.MANIFEST).exists():
            cls().write(folder)
        elif read_json(folder / names.MANIFEST)["tdyn_format"] != FORMAT:
            cls.read(folder).write(folder)

    def write(self, folder: Path) -> None:
        write_json(folder / names.MANIFEST, {"tdyn_format": FORMAT} | asdict(self))


def read_record(piece: Path) -> Record | None:
    path = piece / names.RECORD
    return read_json(path) if path.is_file() else None


def records_in(folder: Path, stage: str) -> dict[str, Record]:
    """Read the record of every piece of a stage, listed or not, by the piece's name."""
    paths = sorted((folder / stage).glob(f"**/{names.RECORD}"))
    return {path.parent.relative_to(folder).as_posix(): read_json(path) for path in paths}


def conflict(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Say whether two sets of inputs give one name different digests."""
    return any(first[name] != second[name] for name in first.keys() & second.keys())


def _from_format_2(folder: Path, latest: dict[str, str]) -> Manifest:
    """Format 2 listed no results. It kept the latest digest of each input, and showed the pieces that agreed."""

    def agreeing(stage: str, inputs: dict[str, str]) -> list[str]:
        return [
            name for name, record in records_in(folder, stage).items() if record["inputs"].items() <= inputs.items()
        ]

    results = {stage: agreeing(stage, latest) for stage in ("forecast", names.OUTCOMES)}
    code, fit = (read_record(folder / name) for name in (names.CODE, names.FIT))
    finish = folder / "backtest" / "backtest.json"  # a backtest wrote it last
    if code and fit and fit["inputs"][names.CODE] == code["id"]:
        # The fit's own inputs come first: a forecast with other settings hid the fit, but it is still finished.
        of_fit = latest | fit["inputs"] | {names.FIT: fit["id"]}
        interventions = agreeing("intervene", of_fit)
        steps = sum(name.startswith("checkpoint ") for name in fit["inputs"])
        results |= {
            names.FIT: [names.CODE, names.FIT],
            names.LINEAGE: agreeing(names.LINEAGE, of_fit),
            "intervene": interventions if len(interventions) == steps else [],
            "backtest": agreeing("backtest", of_fit) if finish.is_file() else [],
        }
    start = read_json(finish)["start"] if finish.is_file() else 0
    return Manifest({stage: pieces for stage, pieces in results.items() if pieces}, backtest_start=start)
