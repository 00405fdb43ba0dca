"""Finds the targets of chat_version=1, with which older runs resume.

It renders the conversation again with a probe in place of each answer, and takes what changes. That assumes that a
turn is a header, then the content, and then one end token.
"""

import bisect
from typing import Any

from maxtext.data.chat.stop_tokens import special_pattern
from maxtext.data.chat.templates import Messages, Renderer, Unwritable

PROBE = "\U0010fffd"  # A character for private use.


class ProbedTurns:
    """Locates the assistant's turns under one template."""

    def __init__(self, renderer: Renderer, specials: list[str]) -> None:
        self.write = renderer.verbatim
        messages = [{"role": role, "content": PROBE} for role in ("user", "assistant") * 2]
        parts, special = self.write(messages, None).split(PROBE), special_pattern(specials)
        if len(parts) < 5:
            raise Unwritable("it leaves messages out, and must write each of {{ messages }}")
        # The tokens that end a turn in the middle and at the end of a conversation.
        self.ends = [found[0] if (found := special.search(part)) else "" for part in (parts[-3], parts[-1])]
        self.prompts = self.write(messages[:1], None, prompting=True) != self.write(messages[:1], None)

    def span(self, text: str, messages: Messages, number: int, tools: Any) -> tuple[int, int]:
        """Returns the characters from after a turn's header to after its end token."""
        start, end = self._content(text, messages, number, tools)
        prompt = self.write(messages[:number], tools, prompting=True) if number and self.prompts else text
        if len(prompt) < start and text.startswith(prompt):
            start = len(prompt)
        last = number == len(messages) - 1
        if (token := self.ends[last]) and (at := text.find(token, end)) >= 0:
            follows = last or not text[end:at].strip()
            if follows or at < self._content(text, messages, number + 1, tools)[0]:  # Tool calls lie between.
                return start, at + len(token)
        so_far = self.write(messages[: number + 1], tools)
        return start, max(len(so_far), end) if text.startswith(so_far) else end

    def _content(self, text: str, messages: Messages, number: int, tools: Any) -> tuple[int, int]:
        """Returns the characters that depend on one message's content."""
        other = self.write([*messages[:number], messages[number] | {"content": PROBE}, *messages[number + 1 :]], tools)
        if other == text:  # The template leaves the content out, as some do beside a tool call.
            start = _shared(text, self.write(messages[:number], tools, prompting=True))
            return start, start
        start = _shared(text, other)
        return start, len(text) - _shared(text[start:][::-1], other[start:][::-1])


def _shared(text: str, other: str) -> int:
    """Returns the length of the prefix that both texts share."""
    return bisect.bisect(range(1, len(text) + 1), False, key=lambda size: text[:size] != other[:size])
