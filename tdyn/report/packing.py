"""Data as the page holds it: gzip in base64. No text of the probe's can then be taken for markup."""

import base64
import gzip
from typing import Any


def pack_bytes(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()


def pack_json(value: Any) -> str:
    """Arrays become lists, and NaN becomes null."""
    from plotly.io.json import to_json_plotly

    return pack_bytes(to_json_plotly(value).encode())
