"""Finds the conversation in a record, in any of the usual forms, and brings it into one form."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from maxtext.data.readers import messages, tool_calls
from maxtext.data.readers.messages import Message
from maxtext.data.readers.values import BadValue, decoded, is_empty
from maxtext.errors import InputError, brief

SHAREGPT, ALPACA, TEXT = ("conversations",), ("instruction", "output"), ("text",)
USUAL = [("messages",), ("prompt", "completion"), SHAREGPT, ALPACA, TEXT]
OPTIONAL = ("tools", "functions", "system", "input", "history", *messages.MEDIA)  # These are read too, if present.
_BYTES_PREFIX = b"\0conversation\0"  # Stored fingerprints include it, to tell a conversation from a text of JSON.


@dataclass(frozen=True)
class StoredConversation:
    """A conversation as a reader gives it, before a chat template renders it."""

    as_json: str  # An object with the template's arguments, `messages` and `tools`.

    @classmethod
    def of(cls, turns: list[Message], tools: Any) -> "StoredConversation":
        return cls(json.dumps({"messages": turns, "tools": tools or None}, ensure_ascii=False))

    @classmethod
    def from_bytes(cls, data: bytes) -> "StoredConversation":
        return cls(data.removeprefix(_BYTES_PREFIX).decode())

    def to_bytes(self) -> bytes:
        return _BYTES_PREFIX + self.as_json.encode()

    def parse(self) -> tuple[list[Message], Any]:
        """Returns the messages and the tools."""
        content = json.loads(self.as_json)
        return content["messages"], content["tools"]

    def __len__(self) -> int:
        return len(self.as_json)


def choices(named: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Returns the groups of fields that can hold a document under use_sft, in the order in which they are tried."""
    own = [] if set(named) in ({"text"}, {"prompt", "completion"}) else [named]
    return [*own, *USUAL]


def stored(record: Mapping[str, Any], named: tuple[str, ...], where: str) -> Any:
    """Returns a record's `StoredConversation`, or its field of plain text as it is. A record of nulls gives None."""
    whole = [names for names in choices(named) if all(record.get(name) is not None for name in names)]
    # A table can have an empty text or list, and not a null, in the fields that only other rows use.
    if not (names := next((x for x in whole if not all(is_empty(record[name]) for name in x)), ())):
        if not whole and (given := [name for x in choices(named) for name in x if record.get(name) is not None]):
            raise InputError(f"{where} has the field {given[0]!r}, but a null for its other half.")
        return None
    try:
        if len(names) == 1 and names not in (("messages",), SHAREGPT) and _is_plain_text(record[names[0]], names):
            return record[names[0]]
        return _conversation(record, names)
    except BadValue as error:
        raise InputError(f"{where} {error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 text ({error.args[-1]}). Save the file as UTF-8.") from error
    except (TypeError, RecursionError) as error:
        raise InputError(f"{where} has a value that JSON cannot hold ({brief(error)}). Store it as text.") from error


def _is_plain_text(value: Any, names: tuple[str, ...]) -> bool:
    return isinstance(value, str | bytes) and (names == TEXT or not _holds_messages(value))


def _holds_messages(text: str | bytes) -> bool:
    with suppress(ValueError):
        return messages.is_list(decoded(text))
    return False


def _conversation(record: Mapping[str, Any], names: tuple[str, ...]) -> StoredConversation | None:
    messages.refuse_media(record)
    if len(names) == 1:
        turns = messages.normalized(record[names[0]])
    elif names == ALPACA and isinstance(record["instruction"], str | bytes):
        turns = _of_alpaca(record)
    else:
        turns = [*map(_as_context, _turns(record[names[0]], "user")), *_turns(record[names[1]], "assistant")]
    if not turns:
        return None
    declared = tool_calls.tools(record.get("tools"), wrap=names in (SHAREGPT, ALPACA))
    declared = declared or tool_calls.tools(record.get("functions"), wrap=True)
    tools = tool_calls.without_filling(turns, declared)
    return StoredConversation.of([_plain(turn) for turn in _with_system(turns, record.get("system"))], tools)


def _plain(message: Message) -> Message:
    """Returns a message without the fields that JSON cannot hold, such as the time at which it was sent."""
    found = {}
    for key, value in message.items():
        if key in ("role", "content", "tool_calls") or isinstance(value, str):
            found[key] = value
            continue
        with suppress(TypeError, BadValue):
            found[key] = json.loads(json.dumps(tool_calls.restored(value)))
    return found


def _turns(value: Any, role: str) -> list[Message]:
    """Returns the messages in a prompt or a completion. Bytes may be JSON, as a tf.Example has no other way."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if isinstance(value, bytes) and not _holds_messages(value):
        value = value.decode()
    return [{"role": role, "content": value}] if isinstance(value, str) else messages.normalized(value)


def _as_context(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def _of_alpaca(record: Mapping[str, Any]) -> list[Message]:
    question = "\n".join(filter(None, (_text(record.get(name), name) for name in ("instruction", "input"))))
    try:
        pairs = [*decoded(record.get("history") or []), (question, record["output"])]
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError("not pairs")
    except (ValueError, TypeError) as error:
        problem = f"has a history that is no list of [question, answer], but {brief(record['history'], 60)}"
        raise BadValue(problem) from error
    return [turn for asked, answer in pairs for turn in (*_turns(asked, "user"), *_turns(answer, "assistant"))]


def _with_system(turns: list[Message], system: Any) -> list[Message]:
    if is_empty(system):
        return turns
    content = system.decode() if isinstance(system, bytes) else system
    (first,) = messages.normalized([{"role": "system", "content": content}])
    if turns[0]["role"] != "system":
        return [first, *turns]
    if turns[0]["content"] != first["content"]:
        raise BadValue("has the field 'system', and a system message that says something else. Keep one")
    return turns


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str | bytes | None):
        raise BadValue(f"has no text in the field {name!r}, but {brief(value, 40)}")
    return value.decode() if isinstance(value, bytes) else value or ""
