"""The one error that bad input raises, here and in tdyn."""


class InputError(ValueError):
    """What the caller supplied cannot be used. The message names the cause."""
