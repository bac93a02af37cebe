"""Looking over a series before it is run, for faults in its weights."""

from collections.abc import Iterable

from tdyn.inputs.series.checkpoints import Checkpoint
from tdyn.model.activations import Activations, ModelActivations
from tdyn.model.weights import Digests, refuse_repeats
from tdyn.model.weights.continuity import doubts, refuse_strangers
from tdyn.model.weights.signature import Signature
from tdyn.progress import logger


class WeightCheck:
    """It gathers what is known of the checkpoints' weights, and judges whether they are one run, in order."""

    def __init__(self, source: Activations) -> None:
        self._source = source
        self._models = source.models if isinstance(source, ModelActivations) else None
        self._one_run = bool(self._models and self._models.one_run)
        self._digests: dict[Checkpoint, Digests] = {}
        self._signatures: dict[Checkpoint, Signature] = {}

    def read(self, index: int) -> tuple[Digests, Signature | None]:
        """Read a checkpoint's weights, if it has any, and refuse them if they are faulty in themselves."""
        found = self._source.digests(index), self._models.signature(index) if self._models else None
        self.recall(index, *found)
        return found

    def recall(self, index: int, digests: Digests, signature: Signature | None) -> None:
        """Take what an earlier reading found."""
        checkpoint = self._source.checkpoints[index]
        self._digests[checkpoint] = digests
        if signature:
            self._signatures[checkpoint] = signature

    def refuse_faults(self, around: int | None = None) -> None:
        """Refuse repeats and checkpoints of another run. With `around`, only that one is set against its neighbours."""
        refuse_repeats(self._digests, "tensors")
        if self._one_run:
            nearby = slice(None) if around is None else slice(max(around - 1, 0), around + 2)
            refuse_strangers(self._source.checkpoints[nearby], self._signatures)

    def say_doubts(self, new: Iterable[int]) -> None:
        """Say what looks wrong with the checkpoints at these indices, but might be right."""
        if self._never_changes():
            steps = [checkpoint.step for checkpoint in self._digests]
            logger.warning(
                "The %d checkpoints from step %d to %d are identical, so they show nothing forming or changing. "
                "Unless training had not yet begun, see that it saved the model that it trained.",
                *(len(steps), min(steps), max(steps)),
            )
        elif self._one_run:
            for doubt in doubts(self._signatures, {self._source.checkpoints[index] for index in new}):
                logger.warning("%s If that is meant, set `one_run: false`.", doubt)

    def _never_changes(self) -> bool:
        """Without a signature, as for files of activations, the files themselves are compared."""
        contents = {
            self._signatures[checkpoint].digest if checkpoint in self._signatures else checkpoint.fingerprint
            for checkpoint in self._digests
        }
        return len(self._digests) > 1 and len(contents) == 1


def check_series(source: Activations) -> None:
    """Open every checkpoint, those on the hub too."""
    indices, check = range(len(source.steps)), WeightCheck(source)
    source.describe(indices)
    for index in source.each(indices, "Checking"):
        check.read(index)
        check.refuse_faults(around=index)
        source.try_out(index)
    check.say_doubts(indices)
