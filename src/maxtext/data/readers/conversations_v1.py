"""Conversations in records under chat_version=1. A run that began so knows its data by exactly these texts."""

import json
from collections.abc import Mapping
from typing import Any

from maxtext.data.readers.conversations import MARK
from maxtext.errors import InputError, brief

OPTIONAL = ("tools",)


def choices(named: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The fields that can hold a record's document under use_sft, in the order in which they are tried."""
    own = [] if set(named) in ({"text"}, {"prompt", "completion"}) else [named]
    return [*own, ("messages",), ("prompt", "completion"), ("text",)]


def stored(record: Mapping[str, Any], named: tuple[str, ...], where: str) -> Any:
    """The marked text of a conversation, or a field of plain text as it is. A record of nulls gives None."""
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
        content = {"messages": list(map(_message, messages)), "tools": tools or None}
        return MARK + json.dumps(content, ensure_ascii=False) if messages else None
    except NotImplementedError as error:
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
    """A table gives every message the fields that any has, so nulls are left out."""
    if isinstance(message, Mapping) and isinstance(message.get("content"), list):
        raise NotImplementedError
    if not isinstance(message["role"], str) or not (message.get("tool_calls") or isinstance(message["content"], str)):
        raise TypeError(message)
    return {key: value for key, value in message.items() if value is not None or key == "content"}
