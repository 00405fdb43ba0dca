"""Learns from short conversations which tokens end the assistant's turns under a chat template."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from maxtext.data.chat.templates import PROBE_TOOLS, Messages, Renderer, Unwritable, probe_call

# Digits pass through escaping and changes of letter case.
QUESTION, ANSWER, NEXT, THOUGHT, FIRST_CALL = (f"5830271 {number}946" for number in range(5))
TAG = re.compile(r"<[^<>\s{}']+>")


class Stop(NamedTuple):
    """Describes how one kind of turn ends. A token is empty if the template has none."""

    last: str = ""  # The token at the end of a conversation, which is the one that the model writes.
    earlier: str = ""  # The token before a further message.
    missing: str = ""  # What a conversation's text lacks at its end, if the token is the next message's header.


def special_pattern(specials: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any special token but white space."""
    spellings = sorted((token for token in specials if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


class StopTokens:
    """The tokens with which one template ends answers and tool calls."""

    def __init__(self, renderer: Renderer, specials: Collection[str], eos: Collection[str], tools: Any) -> None:
        """Probes the template. `tools` go with every probe, for a template that needs some."""
        self.renderer, self.eos = renderer, eos
        self.special = special_pattern(specials)
        self.unit = re.compile(rf"{self.special.pattern}|{TAG.pattern}|\w+|.", re.DOTALL)
        self.question = [{"role": "user", "content": QUESTION}]
        plain, prompt = (renderer.render(self.question, tools, prompting) for prompting in (False, True))
        self.generation_prompt = prompt[len(self.shared(plain, prompt)) :]
        self.tools = tools
        answered = [*self.question, {"role": "assistant", "content": ANSWER}]
        last, self.before_user = self._after(answered, [{"role": "user", "content": NEXT}], tools)
        self.answer = self._stop(last, self.before_user, eos, ())

    @classmethod
    def of(cls, renderer: Renderer, specials: Collection[str], eos: Collection[str], tools: Any) -> "StopTokens":
        """Probes a template. If no special token ends an answer, its tags count as such, though they span tokens."""
        found = cls(renderer, specials, eos, tools)
        if found.answer.last and found.answer.earlier:
            return found
        return cls(renderer, {*specials, *TAG.findall(renderer.source)}, eos, tools)

    def after(self, calls: int) -> Stop:
        """Returns the end of a turn with so many tool calls."""
        return self._after_calls[calls > 1] if calls else self.answer

    @cached_property
    def every(self) -> list[Stop]:
        return [self.answer, *self._after_calls]

    def for_generation(self) -> list[str]:
        """Returns the tokens at which to stop generating. One that also ends a turn's reasoning is not among them."""
        thinking = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT, "thinking": THOUGHT}
        inside = ""
        with suppress(Unwritable):
            inside = self.renderer.render([*self.question, thinking], self.tools).partition(THOUGHT)[2]
        earlier = [stop.earlier for stop in self.every if stop.earlier not in inside.rpartition(ANSWER)[0]]
        return [token for token in (*(stop.last for stop in self.every), *earlier) if token]

    @cached_property
    def drops_parallel_calls(self) -> bool:
        """Whether the template writes only one of a message's calls."""
        return (FIRST_CALL in self._parallel) != (ANSWER in self._parallel)

    def shared(self, text: str, other: str) -> str:
        """Returns what both texts start with, in whole special tokens, tags and words."""
        for ours, theirs in zip(self.unit.finditer(text), self.unit.finditer(other), strict=False):
            if ours[0] != theirs[0]:
                return text[: ours.start()]
        return min(text, other, key=len)

    @cached_property
    def _parallel(self) -> str:
        """The text of a conversation that ends in two calls. It is empty if the template refuses that."""
        with suppress(Unwritable):
            return self.renderer.render([*self.question, probe_call(FIRST_CALL, ANSWER)], PROBE_TOOLS)
        return ""

    @cached_property
    def _after_calls(self) -> tuple[Stop, Stop]:
        """The ends of one call and of parallel calls. A token that lies between two calls ends neither."""
        between = self._parallel.partition(FIRST_CALL)[2].rpartition(ANSWER)[0]
        separate_turns = self.generation_prompt.strip() and self.generation_prompt in between
        inner = [] if separate_turns else self.special.findall(between)
        return self._after_call([ANSWER], inner), self._after_call([FIRST_CALL, ANSWER], inner)

    def _after_call(self, values: list[str], inner: Collection[str]) -> Stop:
        message = probe_call(*values)
        results = [
            {"role": "tool", "name": "probe", "tool_call_id": call["id"], "content": NEXT}
            for call in message["tool_calls"]
        ]
        for following in (results, [{"role": "user", "content": NEXT}]):
            with suppress(Unwritable):
                last, earlier = self._after([*self.question, message], following, PROBE_TOOLS)
                if self.answer.last and self.answer.last in last and self.answer.earlier in earlier:
                    return self.answer
                unclosed = self.special.findall(last) if self.answer.missing else []
                return self._stop(last, earlier, {*self.eos, self.answer.last}, {*inner, *unclosed})
        return self.answer

    def _after(self, messages: Messages, following: Messages, tools: Any) -> tuple[str, str]:
        """Returns what follows ANSWER at the end of a conversation, and what lies between it and a further message."""
        last, earlier = (self.renderer.render(each, tools) for each in (messages, [*messages, *following]))
        if ANSWER not in last or ANSWER not in earlier or NEXT not in earlier:
            raise Unwritable("it leaves messages out, and must write each of {{ messages }}")
        return last.rpartition(ANSWER)[2], earlier.rpartition(ANSWER)[2].partition(NEXT)[0]

    def _stop(self, last: str, earlier: str, known: Collection[str], inner: Collection[str]) -> Stop:
        """Picks a turn's stop token from the texts that follow it. A `known` token always is one, an `inner` never."""
        closing = self.shared(last, earlier)
        tokens = self.special.findall(closing)
        if ends := [token for token in tokens if token in known]:
            return Stop(ends[0], ends[0])
        if ends := [token for token in tokens if token not in inner]:
            # If the texts part, what they share can reach into the header that follows.
            token = ends[-1 if closing == last else 0]
            return Stop(token, token)
        own, following = (self.special.search(text, len(closing)) for text in (last, earlier))
        if own:
            return Stop(own[0], following[0] if following else "")
        if following and not earlier[len(closing) : following.start()].strip():
            return Stop(following[0], following[0], earlier[len(closing) : following.end()])
        return Stop()
