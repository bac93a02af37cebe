"""Weights that come back after they have changed."""

from collections.abc import Mapping

from crosscoders import InputError
from tdyn.inputs.series.checkpoints import Checkpoint

Digests = Mapping[str, str | None]


def refuse_repeats(digests: Mapping[Checkpoint, Digests], unit: str) -> None:
    """Refuse a checkpoint in which weights that had changed are back at an earlier checkpoint's values.

    Training never returns to the very same values, so one of the two was saved or served wrongly. `unit` is the
    message's word for what the digests are of, such as "tensors".
    """
    latest: dict[str, tuple[str, Checkpoint]] = {}
    left_behind: dict[tuple[str, str], Checkpoint] = {}
    for checkpoint in sorted(digests, key=lambda checkpoint: checkpoint.step):
        current = {name: digest for name, digest in digests[checkpoint].items() if digest}
        if repeated := [name for name, digest in current.items() if (name, digest) in left_behind]:
            earlier = left_behind[repeated[0], current[repeated[0]]]
            extent = "all" if len(repeated) == len(current) else f"{len(repeated)} of {len(current)}"
            raise InputError(
                f"{checkpoint} repeats the weights of {earlier} in {extent} {unit}, such as {repeated[0]}, though "
                "checkpoints between them differ. One of the two is not what its name says: leave it out with "
                "`series.skip`"
            )
        for name, digest in current.items():
            last_digest, last_holder = latest.get(name, (digest, checkpoint))
            if last_digest != digest:
                left_behind[name, last_digest] = last_holder
            latest[name] = digest, checkpoint
