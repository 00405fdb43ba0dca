"""Brings a list of messages, in OpenAI's form or ShareGPT's, into the one form that chat templates get."""

import difflib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from maxtext.data.readers import tool_calls
from maxtext.data.readers.values import BadValue, as_list, as_structs, decoded, is_empty
from maxtext.errors import brief

Message = dict[str, Any]
ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant", "function": "tool"}
# ShareGPT's `from`. Some templates have a role of their own for a tool's result, so a `role` keeps such a name.
SPEAKERS = (
    ROLES
    | {role: role for role in ROLES.values()}
    | dict.fromkeys(("chatgpt", "bing", "bard", "bot", "function_call"), "assistant")
    | dict.fromkeys(("observation", "function_response", "ipython"), "tool")
)
REASONING = ("reasoning_content", "thinking", "reasoning")  # transformers takes the first that a message has.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # Type: its field.
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
CONSUMED = {"role", "content", "from", "value", "weight", "refusal", "tool_calls", "function_call"}
FORM = 'has no list of messages of the form {"role": "user", "content": "Hello"}'


def normalized(value: Any) -> list[Message]:
    """Returns messages whose `content` is text, and which have no null. A `weight` is there only if it is 0."""
    try:
        given = [decoded(message) for message in as_list(decoded(value))]
    except ValueError as error:
        raise BadValue(f"{FORM}, but {brief(value, 60)}") from error
    return [_message(message) for message in (as_structs(given) if any(map(_was_in_a_table, given)) else given)]


def _was_in_a_table(message: Any) -> bool:
    """Returns whether a user's message in JSON has a null for tool calls, which only a table would add."""
    return type(message) is dict and message.get("role") == "user" and message.get("tool_calls", ()) is None


def is_list(value: Any) -> bool:
    """Returns whether a value is a list of messages."""
    listed = value if isinstance(value, list) else []
    return bool(listed) and all(isinstance(x, Mapping) and ("role" in x or "from" in x) for x in listed)


def refuse_media(fields: Mapping[str, Any]) -> None:
    if found := [name for name in MEDIA if not is_empty(fields.get(name))]:
        raise BadValue(f"has the field {found[0]!r}, and only text can be trained on. Remove the record")


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(speaker := given.get("role") or given.get("from"), str):
        raise BadValue(f"{FORM}, as one is {brief(given, 60)}")
    refuse_media(given)
    speaker, fields = speaker.strip().lower(), {key: value for key, value in given.items() if value is not None}
    content, calls = fields.get("content", fields.get("value")), fields.get("tool_calls") or fields.get("function_call")
    if speaker == "function_call":  # ShareGPT has the calls in place of the text.
        role, content, calls = "assistant", None, content
    elif given.get("role"):
        role = ROLES.get(speaker, speaker)
        if role != "assistant" and _resembles_assistant(role):  # As a role of its own, it would never be a target.
            raise BadValue(f"has a message with the role {brief(speaker, 40)!r}. Write assistant")
    elif not (role := SPEAKERS.get(speaker, "")):
        raise BadValue(f"has a message from {brief(speaker, 40)!r}. Use system, human, gpt, function_call or tool")
    message = {key: value for key, value in fields.items() if key not in CONSUMED}
    message |= tool_calls.of_message(calls) if calls else {}
    content = content or fields.get("refusal", content)
    if isinstance(content, list) and (thoughts := [part for part in content if _type_of(part) == "thinking"]):
        thought = "".join(_text(part.get("thinking") or part.get("text"), role) for part in thoughts)
        message[REASONING[0]] = message.get(REASONING[0]) or thought
        content = [part for part in content if part not in thoughts]
    message |= {key: _text(message[key], role) for key in REASONING if key in message}
    if (reasoning := next((message[key] for key in REASONING if key in message), None)) is not None:
        message = {"thinking": reasoning} | message | {REASONING[0]: reasoning}
    elif content is None and "tool_calls" not in message and role != "tool":
        raise BadValue(f"{FORM}, as one has no content: {brief(fields, 60)}")
    if (weight := fields.get("weight", 1)) not in (0, 1, "0", "1"):
        raise BadValue(f"has a message with the weight {brief(weight, 40)}. Use 1, or 0 for one that is only context")
    only_context = {"weight": 0} if role == "assistant" and weight in (0, "0") else {}
    return {"role": role, "content": _text(content, role)} | message | only_context


@lru_cache(maxsize=64)
def _resembles_assistant(role: str) -> bool:
    return bool(difflib.get_close_matches(role, ["assistant"], cutoff=0.85))


def _text(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not (parts and all(map(_is_part, parts))):  # A result can be any JSON.
        return json.dumps(tool_calls.restored(content), ensure_ascii=False)
    return "".join(map(_text_of_part, parts))


def _type_of(part: Any) -> str:
    return str(part.get("type") or "") if isinstance(part, Mapping) else ""


def _is_part(value: Any) -> bool:
    """Returns whether a tool's result is a part of a message, as it can also be data that has a `type`."""
    kind = _type_of(value)
    holder = {"input_image": "image_url"}.get(kind, TEXT_PARTS.get(kind, kind))
    return kind in (*TEXT_PARTS, *MEDIA, "image_url", "input_image", "input_audio") and (
        holder in value or kind in MEDIA
    )


def _text_of_part(part: Any) -> str:
    if (kind := _type_of(part)) and kind not in TEXT_PARTS:
        raise BadValue(
            f"has a message with a part of the type {brief(kind, 40)!r}, and only text can be trained on. "
            "Remove the record"
        )
    text = part.get(TEXT_PARTS.get(kind, "text")) if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise BadValue(f"has a message whose content is not text, but {brief(part, 60)}")
    return text
