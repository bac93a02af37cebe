"""Turning what the libraries say or raise in loading into errors that name the checkpoint."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from crosscoders import InputError


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers: its bars would break up ours, and what it warns of in loading is an error here."""
    from transformers.utils import logging

    showing = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if showing:
            logging.enable_progress_bar()


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn any failure in a `with` block into an InputError that names `what`."""
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # a damaged file can make the libraries raise anything
        cause = str(error) or type(error).__name__
        if "trust_remote_code=True" in cause:
            cause = "it needs code of its own. If you trust that code, set `trust_remote_code: true`"
        elif "weights_only" in cause:
            cause = "its .bin file is damaged, or holds objects other than tensors, which could run code"
        raise InputError(f"cannot load {what}: {cause}") from error


def refuse_tensors(fault: str, names: Collection[str], advice: str = "") -> None:
    """Raise an error for `reading` to pass on, if there are any names."""
    if names:
        raise ValueError(f"{len(names)} tensor(s) are {fault}, such as {min(names)}" + (advice and f". {advice}"))
