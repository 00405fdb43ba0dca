"""Finds the conversation in a record under chat_version=1. The fingerprints of such runs depend on every detail."""

import json
from collections.abc import Mapping
from typing import Any

from maxtext.data.readers.conversations import StoredConversation
from maxtext.errors import InputError, brief

OPTIONAL = ("tools",)


class _ContentInParts(Exception):
    """A message's content is a list of parts, which this version does not read."""


def choices(named: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Returns the groups of fields that can hold a document under use_sft, in the order in which they are tried."""
    own = [] if set(named) in ({"text"}, {"prompt", "completion"}) else [named]
    return [*own, ("messages",), ("prompt", "completion"), ("text",)]


def stored(record: Mapping[str, Any], named: tuple[str, ...], where: str) -> Any:
    """Returns a record's `StoredConversation`, or its field of plain text as it is. A record of nulls gives None."""
    names = next((names for names in choices(named) if all(record.get(name) is not None for name in names)), ())
    values = [record[name] for name in names]
    if not names:
        if given := [name for each in choices(named) for name in each if record.get(name) is not None]:
            raise InputError(f"{where} has the field {given[0]!r}, but a null for its other half.")
        return None
    if len(names) == 1 and isinstance(values[0], str | bytes) and names != ("messages",):
        return values[0]
    try:
        if len(names) == 1:
            messages = json.loads(values[0]) if isinstance(values[0], str | bytes) else values[0]
        else:
            messages = [*_turns(values[0], "user"), *_turns(values[1], "assistant")]
        tools = record.get("tools")
        tools = json.loads(tools or "null") if isinstance(tools, str | bytes) else tools
        conversation = StoredConversation.of(list(map(_message, messages)), tools)
        return conversation if messages else None
    except _ContentInParts as error:
        raise InputError(f"{where} has a message whose content is a list of parts. Join them into a text.") from error
    except (TypeError, ValueError, KeyError, RecursionError) as error:
        raise InputError(
            f'{where} has no list of messages of the form {{"role": "user", "content": "Hello"}} in '
            f"{' and '.join(map(repr, names))}, but {brief(values[0], 60)}."
        ) from error


def _turns(value: Any, role: str) -> list[Any]:
    text = value.decode() if isinstance(value, bytes) else value
    return [{"role": role, "content": text}] if isinstance(text, str) else list(value)


def _message(message: Any) -> dict[str, Any]:
    """Checks a message and drops its nulls, as a table gives every message the fields that any has."""
    if isinstance(message, Mapping) and isinstance(message.get("content"), list):
        raise _ContentInParts
    if not isinstance(message["role"], str) or not (message.get("tool_calls") or isinstance(message["content"], str)):
        raise TypeError(message)
    return {key: value for key, value in message.items() if value is not None or key == "content"}
