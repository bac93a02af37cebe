"""Other finished runs that a forecaster may learn from, provided that they do not hold this series' future."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from crosscoders import InputError
from tdyn.digest import digest
from tdyn.forecast.history import History
from tdyn.forecast.onsets.roles import RoleRun
from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.progress import logger
from tdyn.run_folder import names
from tdyn.run_folder.pieces.fit import StoredFit
from tdyn.run_folder.pieces.labels import StoredLabels
from tdyn.run_folder.store import MissingResult, Store
from tdyn.stages.cutoff.history import history_of_fit
from tdyn.stages.cutoff.onsets import course_of, role_history


@dataclass(frozen=True)
class Pilot:
    folder: Path
    identity: str
    fingerprints: dict[int, str]
    history: History
    roles: RoleRun | None
    """A fit that is older than roles has none."""

    @classmethod
    def open(cls, folder: Path) -> "Pilot":
        try:
            store = Store(folder)
            fit = StoredFit.published_in(store)
        except (InputError, MissingResult) as error:
            raise InputError(f"cannot use the pilot {folder}: {error}") from error
        if fit.about["features_of"]:
            raise InputError(
                f"the pilot {folder} has the features of another run, which may have read this one's future"
            )
        if len(fit.steps) < 2:
            raise InputError(f"the pilot {folder} has one checkpoint, so it has nothing to teach")
        record = store.record(names.FIT)
        assert record is not None
        fingerprints = {step: record["inputs"][names.checkpoint_input(step)] for step in fit.steps}
        # A fit keeps its id when it gains steps.
        identity = digest([record["id"], fit.steps]) if "features_until" in fit.about else record["id"]
        roles = None
        if labels := store.published(names.LABELS):
            history = role_history(StoredLabels(fit, labels).roles_by_text, fit.layout)
            roles = RoleRun(history, course_of(fit.clocks, fit.about["exposure"]))
            identity = digest([identity, [piece["id"] for piece in labels.values()]])
        else:
            logger.warning("The pilot %s has no roles, so it says nothing of onsets: run `tdyn fit` on it.", folder)
        return cls(folder, identity, fingerprints, history_of_fit(fit), roles)

    def shares_future_of(self, past: Sequence[Checkpoint]) -> bool:
        """Say whether it has one of these checkpoints, and is not seen to have branched off by the last."""
        shared = [checkpoint.step for checkpoint in past if checkpoint.fingerprint in self.fingerprints.values()]
        return bool(shared) and not any(later.step > shared[-1] and later.step in self.fingerprints for later in past)


def usable_pilots(pilots: Sequence[Pilot], checkpoints: Sequence[Checkpoint], count: int) -> list[Pilot]:
    """Choose for the cutoff after `count` checkpoints. Later ones are only hashed, and can only cause a refusal."""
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
