"""Turning a record into a document: finding its text, chat or token ids, and its domain."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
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


def content_columns(probe: ProbeConfig) -> tuple[str, ...]:
    """Return the columns that may hold a document's content, in order of preference."""
    return (column_name(probe.text_column),) if probe.text_column else _TEXT_COLUMNS + _LIST_COLUMNS


def to_document(record: Record, probe: ProbeConfig, tokenizer: Any) -> Document:
    """Return the record's document. A chat goes through the tokenizer's template, and token ids lose their padding."""
    place, fields = record
    column = _choose_column(record, probe)
    value = fields[column]
    domain = _domain(fields, probe)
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


def _domain(fields: dict[str, Any], probe: ProbeConfig) -> str | None:
    value: Any = fields
    for key in (probe.domain_column or "domain").split("."):
        value = as_fields(value).get(column_name(key)) if isinstance(value, Mapping) else None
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
