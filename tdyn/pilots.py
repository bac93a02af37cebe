"""Other finished runs that a forecaster may learn from, provided that they do not hold this series' future."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from crosscoders import InputError
from tdyn.fit import load_history
from tdyn.forecast.history import History
from tdyn.results import Run
from tdyn.run_folder import MissingResult
from tdyn.series import Checkpoint
from tdyn.store import Store


@dataclass(frozen=True)
class Pilot:
    folder: Path
    identity: str
    fingerprints: dict[int, str]
    history: History

    @classmethod
    def open(cls, folder: Path) -> "Pilot":
        try:
            run = Run(folder)
            history, record = load_history(run), Store(folder).record("fit")
        except (InputError, MissingResult) as error:
            raise InputError(f"cannot use the pilot {folder}: {error}") from error
        if run.about.get("features_of"):
            raise InputError(
                f"the pilot {folder} has the features of another run, which may have read this one's future"
            )
        if len(history) < 2:
            raise InputError(f"the pilot {folder} has one checkpoint, so it has nothing to teach")
        assert record is not None
        fingerprints = {step: record["inputs"][f"checkpoint {step}"] for step in run.about["steps"]}
        return cls(folder, record["id"], fingerprints, history)

    def shares_future_of(self, past: Sequence[Checkpoint]) -> bool:
        """Whether it has one of these checkpoints, and is not seen to have branched off by the last of them."""
        shared = [each.step for each in past if each.fingerprint in self.fingerprints.values()]
        return bool(shared) and not any(each.step > shared[-1] and each.step in self.fingerprints for each in past)


def usable_pilots(pilots: Sequence[Pilot], checkpoints: Sequence[Checkpoint], count: int) -> list[Pilot]:
    """For the cutoff after `count` checkpoints. Later ones are only hashed, and can only cause a refusal."""
    usable = [pilot for pilot in pilots if not pilot.shares_future_of(checkpoints[:count])]
    later = {}
    for checkpoint in checkpoints[count:] if usable else ():
        with suppress(InputError):  # it may be half written
            later[checkpoint.fingerprint] = checkpoint
    for pilot in usable:
        for shared in later.keys() & pilot.fingerprints.values():
            raise InputError(
                f"the pilot {pilot.folder} holds {later[shared]}, which is after the cutoff "
                f"{checkpoints[count - 1].step}: a pilot must be another training run"
            )
    return usable
