"""The largest inputs that tdyn takes. docs/series.md lists them."""

from crosscoders import InputError

MOST = {
    "checkpoints": 2000,
    "probe tokens": 2**26,
    "positions in a sequence": 2**17,
    "features": 2**17,
    "checkpoints × components × features": 2**30,
    "bytes of probe text": 50 * 10**9,
    "bytes in a table": 10**9,
    "bytes in a config": 10**6,
}


def within_limit(what: str, count: int, owner: object) -> None:
    """Refuse a count above `MOST[what]`, in a message that names its `owner`."""
    if count > MOST[what]:
        raise InputError(f"{owner} has {count:,} {what}, and the limit is {MOST[what]:,}")
