"""Data as the page holds it: gzip in base64. No text of the probe's can then be taken for markup."""

import base64
import gzip
import json
import re
from typing import Any

import pandas as pd

_NO_CHARACTER = "\ufffd"
"""A tokenizer spells a token so if it is only some of a character's bytes."""


def pack_bytes(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()


def pack_json(value: Any) -> str:
    """Arrays become lists, and NaN becomes null."""
    from plotly.io.json import to_json_plotly

    text = to_json_plotly(value)
    if "\\ufffd" in text:  # it may be that character's escape, or a backslash of the probe's
        text = json.dumps(json.loads(text), ensure_ascii=False)
    return pack_bytes(legible(text).encode())


def legible(text: str, name: str = "⟨bytes⟩") -> str:
    return re.sub(f"{_NO_CHARACTER}+", name, text)


def with_bytes_named(table: pd.DataFrame) -> pd.DataFrame:
    """Tell the byte tokens of a table apart by their ids. The folder does not have the bytes themselves."""
    if "token" not in table or "token_id" not in table:
        return table
    tokens = table["token"].astype("str")
    partial = tokens.str.contains(_NO_CHARACTER, regex=False)
    named = [
        legible(token, f"⟨bytes #{number}⟩")
        for token, number in zip(tokens[partial], table["token_id"][partial], strict=True)
    ]
    return table.assign(token=tokens.mask(partial, pd.Series(named, table.index[partial], "str"))) if named else table
