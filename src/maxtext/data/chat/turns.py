"""Finds what the model writes in a rendered conversation: from after each generation prompt through a stop token.

The conversation is rendered once more with a numbered marker in each message. Without the markers that must be the
same text, so they show where each message lies, however the template orders or rewrites it. What the template puts
before an answer is found by rendering the messages just before it, so the work is linear in the turns.
"""

import bisect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from maxtext.data.chat.stop_tokens import ANSWER, NEXT, StopTokens
from maxtext.data.chat.templates import Messages, Unwritable, function_of
from maxtext.data.readers.messages import Message

# Digits pass through escaping and changes of letter case.
MARKER_START, MARKER_DIGITS = "9071825364418206", 8
MARKER, MARKER_LENGTH = re.compile(rf"{MARKER_START}(\d{{{MARKER_DIGITS}}})"), len(MARKER_START) + MARKER_DIGITS
BLANKS = re.compile(r"(?:\s|\\[nrt])+")  # Also as JSON spells it.
CLOSING_TAG = re.compile(r"(?:<[^<>\s]{1,40}>|/\w{1,40})\Z")  # Templates look for </tool_response> or /nothink there.
INSTRUCTIONS = ("system", "developer")  # The roles whose messages a template may move.


class Span(NamedTuple):
    """A range of characters that the model writes, with the number of its message."""

    start: int
    end: int
    message: int


def find(stops: StopTokens, messages: Messages, tools: Any, text: str) -> list[Span]:
    """Returns the spans of the assistant's messages in `text`, which is their rendering with its last stop token."""
    if MARKER_START in text:  # Other digits take up the same places.
        lookalike = "1" * len(MARKER_START)
        messages, tools, text = json.loads(json.dumps([messages, tools, text]).replace(MARKER_START, lookalike))
    for cautious in (False, True):
        marked = [_marked(message, number, stops, cautious) for number, message in enumerate(messages)]
        with suppress(Unwritable):
            marked_text = rendered(stops, marked, tools)
            if MARKER.sub("", marked_text) == text:
                break
    else:
        raise Unwritable("it changes what the messages say, so their places are not certain")
    return _Search(stops, marked, tools, marked_text).spans()


def rendered(stops: StopTokens, messages: Messages, tools: Any) -> str:
    """Returns the template's text, with a stop token after a last answer that the template leaves open."""
    text, last = stops.renderer.render(messages, tools), messages[-1]
    return text + stops.after(len(last.get("tool_calls") or ())).missing if last["role"] == "assistant" else text


def check_tool_use(stops: StopTokens, messages: Messages, tools: Any) -> None:
    """Refuses a conversation if the template leaves out one of its calls or results.

    Each is rendered with a marker in it, as a function's name can also be a word of some message.
    """
    for number, message in enumerate(messages):
        if len(message.get("tool_calls", ())) > 1 and stops.drops_parallel_calls:
            raise Unwritable(f"it writes only one of the calls in message {number + 1}. Give each a message of its own")
    written: set[int] = set()
    for in_names in (False, True):  # A template can choose by a call's name, or write no more than the name.
        marked, parts = _with_marked_tool_use(messages, in_names)
        try:
            written.update(map(int, MARKER.findall(stops.renderer.render(marked, tools) if parts else "")))
        except Unwritable:  # The template checks what the markers replace, so it reads that.
            return
        if not (missing := [part for number, part in enumerate(parts) if number not in written]):
            return
    raise Unwritable(f"it leaves out {missing[0]}")


def _with_marked_tool_use(messages: Messages, in_names: bool) -> tuple[Messages, list[str]]:
    """Returns the messages with a marker for each result and each call's arguments or name, and what each marks."""
    parts: list[str] = []

    def marker(part: str) -> str:
        parts.append(part)
        return _marker(len(parts) - 1)

    def marked_call(call: Any, number: int) -> Any:
        if not (function := function_of(call)):
            return call
        mark = marker(f"a call of {function['name']} in message {number + 1}")
        arguments = dict.fromkeys(function["arguments"] or ["key"], mark)
        return call | {"function": function | ({"name": mark} if in_names else {"arguments": arguments})}

    def marked(message: Message, number: int) -> Message:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [marked_call(call, number) for call in calls]}
        if message["role"] not in ("user", "assistant", *INSTRUCTIONS) and message.get("content"):
            return message | {"content": marker(f"message {number + 1}, whose role is {message['role']}")}
        return message

    return [marked(message, number) for number, message in enumerate(messages)], parts


def _marker(number: int) -> str:
    return f"{MARKER_START}{number:0{MARKER_DIGITS}}"


def _marked(message: Message, number: int, stops: StopTokens, cautious: bool) -> Message:
    """Puts a marker at the end of the content. If `cautious`, it leaves empty contents and closing tags as they are."""
    marker, answers = _marker(number), message["role"] == "assistant"
    if answers and message.get("tool_responses"):
        raise Unwritable(f"message {number + 1} holds tool_responses. Give each result a message with the role tool")
    if answers:  # A stop token that the message itself spells does not end its turn.
        spelled = json.dumps(message, ensure_ascii=False)
        tokens = {token for stop in stops.every for token in (stop.last, stop.earlier) if token and token in spelled}
        for token in tokens:
            spelled = spelled.replace(token, token + marker)
        message = json.loads(spelled) if tokens else message
    if not isinstance(content := message.get("content"), str):
        return message
    if not answers and not cautious:  # Nor does one that the next message spells.
        for token in {token for stop in stops.every for token in (stop.last, stop.earlier) if token}:
            content = content.replace(token, marker + token)
    end = len(content.rstrip())
    if not end and (answers or cautious):
        return message
    if cautious and (tag := CLOSING_TAG.search(content, max(end - 42, 0), end)):
        if answers or not tag.start():
            return message
        end = tag.start()
    return message | {"content": content[:end] + marker + content[end:]}


class _Search:
    """Locates the assistant's turns in the text of the marked messages."""

    def __init__(self, stops: StopTokens, messages: Messages, tools: Any, text: str) -> None:
        self.stops, self.messages, self.tools, self.text = stops, messages, tools, text
        self.markers = [(found.end(), int(found[1])) for found in MARKER.finditer(text)]  # Its end, and its message.
        self.places: list[list[int]] = [[] for _ in messages]
        for place, number in self.markers:
            self.places[number].append(place)
        self.answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        self.headers: dict[str, list[str]] = {}  # The last that were found, by the role that they follow.

    def spans(self) -> list[Span]:
        for number, message in enumerate(self.messages):
            supplied = message["role"] not in ("assistant", *INSTRUCTIONS)
            if supplied and not self.places[number] and MARKER_START in str(message.get("content")):
                raise Unwritable(f"it leaves out message {number + 1}, whose role is {message['role']}")
        found: list[Span] = []
        for previous, number in zip([0, *self.answers], self.answers, strict=False):
            for span in self._of_answer(previous, number):
                if span.start < (found[-1].end if found else 0) or span.end < span.start:
                    raise _uncertain("start", number)
                found.append(span)
        return [Span(self._unmarked(start), self._unmarked(end), number) for start, end, number in found]

    def _of_answer(self, previous: int, number: int) -> Iterator[Span]:
        message, places = self.messages[number], self.places[number]
        start = self._start(previous, number, self.messages[previous:number])
        end = self._end(start, previous, number, message.get("tool_calls") or [])
        if places and places[0] <= start:
            raise _uncertain("start", number)
        yield Span(start, end, number)
        if places and places[-1] > end:  # The content follows the results of the message's own calls.
            after = number + 1
            while after < len(self.messages) and self.messages[after]["role"] == "tool":
                after += 1
            if after == number + 1:
                raise _uncertain("end", number)
            start = self._start(number, after, [message | {"content": ""}, *self.messages[number + 1 : after]])
            end = self._end(start, previous, number, [], after)
            if not start < places[-1] <= end:
                raise _uncertain("end", number)
            yield Span(start, end, number)

    def _start(self, first: int, number: int, recent: Messages) -> int:
        """Returns where the model takes over after the `recent` messages, which are from `first` up to `number`."""
        place, owner = self._last_marker(first, recent)
        after = _past_blanks(self.text, place)
        role = recent[-1]["role"] if recent and owner == number - 1 else "assistant"
        for header in self.headers.get(role, ()) if role != "assistant" else ():
            if self.text.startswith(header, after):
                return after + len(header)
        for context in self._contexts(first, recent, owner):
            self.headers[role] = []
            for header in self._headers(context, owner):
                self.headers[role].append(header)
                if self.text.startswith(header, after):
                    return after + len(header)
        raise _uncertain("start", number)

    def _headers(self, context: Messages, owner: int | None) -> Iterator[str]:
        """Yields what can lie between a message's marker and the model's first token, the longest first."""
        prompt = self._tail(context, owner, prompting=True)
        if prompt is not None and self.stops.generation_prompt:
            yield prompt
        sequel = [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": NEXT}]
        header, found, _ = (self._tail([*context, *sequel], owner) or "").rpartition(ANSWER)
        if not found:
            return
        if prompt is None or not self.stops.generation_prompt:
            yield prompt if prompt is not None and prompt.rstrip() == header.rstrip() else header
            yield header.rstrip()
            return
        # A generation prompt can go on into a thought that this turn lacks. What is left must still tell the role.
        shared = self.stops.shared(prompt, header)
        if header[len(shared) :].strip():
            closing = self.stops.shared(shared, self._tail(context, owner) or "")
            if shared[len(closing) :].strip() in self.stops.before_user:
                return
        yield shared

    def _end(self, start: int, previous: int, number: int, calls: list[Any], after: int | None = None) -> int:
        """Returns the end of the first stop token after all that the message has before another's marker."""
        place, limit, after = start, len(self.text), after or number + 1
        for index in range(bisect.bisect(self.markers, (start, len(self.messages))), len(self.markers)):
            if self.markers[index][1] != number:
                limit = self.markers[index][0] - MARKER_LENGTH
                break
            place = self.markers[index][0]
        named = start
        for call in calls:
            name = str(function_of(call).get("name", ""))
            labels = [name, str(call["id"])] if name and call.get("id") else [name]  # Kimi's writes only the id.
            ends = [at + len(label) for label in labels if (at := self.text.find(label, named, limit)) >= 0]
            if not ends:
                raise Unwritable(f"it leaves out a call of {name} in message {number + 1}")
            named = min(ends)
        stop = self.stops.after(len(calls))
        own = stop.last if after == len(self.messages) else stop.earlier
        for token in (own, stop.last, self.stops.answer.earlier) if own else ():
            if token and (found := self.text.find(token, max(place, named), limit)) >= 0:
                return found + len(token)
        if place > start and not calls and after < len(self.messages) and self.messages[after]["role"] == "assistant":
            return place  # The next message goes on in the same turn.
        # With no stop token, the turn ends where the conversation would end if it were the last.
        recent = self.messages[previous:after]
        place, owner = self._last_marker(previous, recent)
        place = _past_blanks(self.text, place)
        for context in self._contexts(previous, recent, owner):
            tail = self._tail(context, owner)
            if tail is not None and self.text.startswith(tail, place) and named <= place + len(tail) <= limit:
                return place + len(tail)
        raise _uncertain("end", number)

    def _last_marker(self, first: int, recent: Messages) -> tuple[int, int | None]:
        """Returns the end of the last marker that these messages have, and its message. Else, the text's start."""
        found = [
            (self.places[number][-1], number)
            for number, message in enumerate(recent, first)
            if self.places[number] and message["role"] not in INSTRUCTIONS and message.get("content")
        ]
        return max(found) if found else (0, None)

    def _contexts(self, first: int, recent: Messages, owner: int | None) -> Iterator[Messages]:
        """Yields a short conversation that ends in the `recent` messages, and then the whole one up to there."""
        if first > self.answers[0] and owner is not None:
            yield [*self.messages[: self.answers[0]], *recent]
        yield [*self.messages[:first], *recent]

    def _tail(self, messages: Messages, owner: int | None, prompting: bool = False) -> str | None:
        """Returns what the template writes after the marker of the message `owner`, less leading white space."""
        try:
            text = self.stops.renderer.render(messages, self.tools, prompting)
        except Unwritable:
            return None
        _, found, tail = ("", "start", text) if owner is None else text.rpartition(_marker(owner))
        return tail[_past_blanks(tail, 0) :] if found else None

    def _unmarked(self, place: int) -> int:
        return place - MARKER_LENGTH * bisect.bisect(self.markers, (place, len(self.messages)))


def _past_blanks(text: str, place: int) -> int:
    return found.end() if (found := BLANKS.match(text, place)) else place


def _uncertain(part: str, number: int) -> Unwritable:
    return Unwritable(f"the {part} of the assistant's turn in message {number + 1} cannot be found with certainty")
