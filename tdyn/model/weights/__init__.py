"""What a checkpoint's files hold, and whether the weights of a series are those of one run, in order."""

from tdyn.model.weights.repeats import Digests, refuse_repeats

__all__ = ["Digests", "refuse_repeats"]
