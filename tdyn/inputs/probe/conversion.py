"""Turning a record into a document: finding its text, chat or token ids, and its domain."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import numpy as np
from jinja2 import TemplateError

from crosscoders import InputError
from tdyn.config.schema import ProbeConfig
from tdyn.inputs.probe.encoding import Content
from tdyn.inputs.probe.records import Record, as_fields
from tdyn.inputs.probe.token_arrays import without_padding
from tdyn.inputs.tables import column_name

_TEXT_COLUMNS = ("text", "content")
_LIST_COLUMNS = ("messages", "conversations", "conversation", "input_ids", "tokens")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_CHAT_DATE = date(2024, 1, 1)
"""Some templates write today's date, which would make a new probe every day."""


@dataclass(frozen=True)
class Document:
    content: Content
    domain: str | None = None
    keys: Mapping[str, str] = field(default_factory=dict, hash=False)
    """These are its values in the columns that are views."""


def content_columns(probe: ProbeConfig) -> tuple[str, ...]:
    """Return the columns that may hold a document's content, in order of preference."""
    return (column_name(probe.text_column),) if probe.text_column else _TEXT_COLUMNS + _LIST_COLUMNS


def to_document(record: Record, probe: ProbeConfig, tokenizer: Any, view_columns: Collection[str] = ()) -> Document:
    """Return the record's document. A chat goes through the tokenizer's template, and token ids lose their padding."""
    place, fields = record
    keys = {}
    for column in view_columns:
        value = _look_up(fields, column)
        if isinstance(value, list | Mapping):
            raise InputError(f"{place}: a view's column has one value for a document, and {column} has many")
        if key := _as_name(value):
            keys[column] = key
    document = _read_content(record, probe, tokenizer)
    return replace(document, keys=keys) if keys else document


def _read_content(record: Record, probe: ProbeConfig, tokenizer: Any) -> Document:
    place, fields = record
    column = _choose_column(record, probe)
    value = fields[column]
    domain = _as_name(_look_up(fields, probe.domain_column or "domain"))
    if isinstance(value, str) and value.strip() and column in _LIST_COLUMNS and not probe.text_column:
        raise InputError(f"{place}: {column} is a list written out as text. Save it as JSON Lines or Parquet")
    if value is None or isinstance(value, str):
        # JSON can hold half of a surrogate pair, which is not valid text.
        return Document((value or "").encode(errors="replace").decode(), domain)
    if isinstance(value, list) and all(type(token) is int for token in value):
        return Document(without_padding(np.array(value, int), fields.get("attention_mask"), tokenizer), domain)
    if isinstance(value, list) and all(isinstance(message, Mapping) for message in value):
        return Document(_chat_text(value, tokenizer, place), domain)
    raise InputError(f"{place}: {column} must be a string, a list of token ids or a list of messages")


def _choose_column(record: Record, probe: ProbeConfig) -> str:
    place, fields = record
    columns = [name for name in content_columns(probe) if name in fields]
    if not probe.text_column:  # `tokens` is often a count
        columns = [name for name in columns if name in _TEXT_COLUMNS or not _is_scalar(fields[name])]
    if not columns:
        raise InputError(
            f'{place} must have a "{content_columns(probe)[0]}", and has {", ".join(fields) or "no fields"}: '
            "name the right one with `probe.text_column`"
        )
    return next((name for name in columns if fields[name] is not None), columns[0])


def _is_scalar(value: Any) -> bool:
    return not re.match(r"\s*(\[|$)", value) if isinstance(value, str) else isinstance(value, int | float)


def _look_up(fields: dict[str, Any], column: str) -> Any:
    """A name such as `meta.source` looks inside a column."""
    value: Any = fields
    for key in column.split("."):
        value = as_fields(value).get(column_name(key)) if isinstance(value, Mapping) else None
    return value


def _as_name(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _chat_text(chat: list[Mapping[str, Any]], tokenizer: Any, place: str) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{place} is a chat, but the tokenizer has no chat template: name one that has, with `tokenizer:`"
        )
    try:
        messages = [_with_role(message) for message in chat]
        return tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=_CHAT_DATE.strftime)
    except (KeyError, TypeError, ValueError, TemplateError) as error:
        raise InputError(
            f"{place} does not go through the chat template, which takes a role and a content: {error!r}"
        ) from error


def _with_role(message: Mapping[str, Any]) -> dict[str, Any]:
    """ShareGPT writes `from` and `value` where a template takes `role` and `content`."""
    if "role" in message:
        return dict(message)
    return {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}
