"""Turns a conversation into the text and the targets that a run trains on, under the run's chat template."""

import bisect
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, time
from typing import Any

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.batch import Tokens
from maxtext.data.chat import turns
from maxtext.data.chat.stop_tokens import StopTokens
from maxtext.data.chat.templates import PROBE_TOOLS, Messages, Renderer, Unwritable, template_of
from maxtext.data.chat.turns_v1 import ProbedTurns
from maxtext.data.readers.conversations import StoredConversation
from maxtext.data.readers.messages import Message
from maxtext.data.tokenization.tokenizers import Conversation, Tokenizer
from maxtext.errors import InputError, brief

PROBE = [{"role": role, "content": f"{role} {number}"} for number in (1, 2) for role in ("user", "assistant")]


class Template:
    """A run's chat template, with the tokenizer that it writes for."""

    def __init__(self, config: Data, tokenizer: Tokenizer, needed_by: str = "use_sft=true") -> None:
        """Finds and checks the template. `needed_by` is the setting that errors name."""
        if not tokenizer.vocabulary.locate:
            raise InputError(
                f"{needed_by} needs the special tokens of a tokenizer.json, which tokenizer_type="
                f"{config.tokenizer_type} lacks. Give the model's folder, with tokenizer_type=huggingface."
            )
        self.tokenizer, self.only_completions = tokenizer, config.sft_train_on_completion_only
        self.name, source, tokens = template_of(config, needed_by=needed_by)
        self.renderers = [Renderer(self.name, source, tokens, config.chat_template_date)]  # The last is for tools.
        self.eos = {name for name, id in tokenizer.vocabulary.specials.items() if id == tokenizer.eos}
        self.version_1: ProbedTurns | None = None
        self._stops: dict[Renderer, StopTokens] = {}
        with self._error_context("A user and an assistant in turn"):
            if config.chat_version == 1:
                self.version_1 = ProbedTurns(self.renderers[0], [*tokenizer.vocabulary.specials])
            else:
                self._conversation(PROBE, None)
        if not self.version_1 and (for_tools := template_of(config, for_tools=True)[1]) != source:
            self.renderers.append(Renderer(self.name, for_tools, tokens, config.chat_template_date))
            source += for_tools
        today = "strftime_now" in source and datetime.combine(config.chat_template_date, time())
        described: tuple[Any, ...] = source.replace("\r\n", "\n"), tokens, self.only_completions, today
        described += () if self.version_1 else (config.chat_version,)
        self.fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()

    def stop_ids(self) -> list[int]:
        """Returns the ids with which the model ends a turn: that of an answer first, then those of tool calls."""
        with self._error_context("A user and an assistant in turn"):
            tokens = [token for tools in (None, PROBE_TOOLS) for token in self._stop_tokens(tools).for_generation()]
        specials = self.tokenizer.vocabulary.specials
        return [specials[token] for token in dict.fromkeys(tokens) if token in specials]

    def prompt_text(self, messages: Messages) -> str:
        """Returns the messages and the generation prompt, as the template writes them."""
        with self._error_context("The prompt"):
            return self._renderer(None).render(messages, None, prompting=True)

    def prompt_ids(self, messages: Messages) -> list[int]:
        """Returns the ids of the messages and the generation prompt."""
        return np.asarray(self._ids(Conversation(self.prompt_text(messages), None))).tolist()

    def render(self, stored: StoredConversation, where: str) -> Conversation:
        """Returns a conversation's text and target spans. `where` names the conversation in errors."""
        messages, tools = stored.parse()
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if self.only_completions and not answers:
            roles = brief(", ".join(dict.fromkeys(message["role"] for message in messages)))
            raise InputError(f"{where} has no target, as no message has the role assistant. Its roles are {roles}.")
        with self._error_context(where):
            if self.version_1:
                text = self.renderers[0].verbatim(messages, tools)
                spans = (self.version_1.span(text, messages, number, tools) for number in answers)
                return Conversation(text, list(spans) if self.only_completions else None)
            if self.only_completions and not any(map(_is_target, messages)):
                raise InputError(f"{where} has no target, as every message of the assistant has the weight 0.")
            turns.check_tool_use(self._stop_tokens(tools), messages, tools)
            return replace(self._conversation(messages, tools), stored=stored)

    def shortened(self, conversation: Conversation, most: int) -> tuple[Tokens, float]:
        """Returns the ids of the first whole turns that fit in `most` tokens, and their share of the answers.

        They are rendered as a conversation of their own, as templates write a last turn differently.
        """
        assert conversation.stored
        messages, tools = conversation.stored.parse()
        ends = [number + 1 for number, message in enumerate(messages) if _is_target(message)]

        def question_overflows(end: int) -> bool:
            with suppress(Unwritable):
                text = self._renderer(tools).render(messages[: end - 1], tools)
                return len(self._ids(Conversation(text, None))) > most
            return False

        # An answer can fit though the one before does not, where a template drops the reasoning of earlier turns.
        for kept in range(bisect.bisect(ends, False, key=question_overflows), 0, -1):
            with suppress(Unwritable):
                if len(ids := self._ids(self._conversation(messages[: ends[kept - 1]], tools))) <= most:
                    return ids, kept / len(ends)
        return np.zeros(0, np.int32), 0.0

    def _conversation(self, messages: Messages, tools: Any) -> Conversation:
        stops = self._stop_tokens(tools)
        text = turns.rendered(stops, messages, tools)
        if not self.only_completions and all(_is_target(each) for each in messages if each["role"] == "assistant"):
            return Conversation(text, None)
        spans = turns.find(stops, messages, tools, text)
        if self.only_completions:
            return Conversation(text, [(start, end) for start, end, number in spans if _is_target(messages[number])])
        context = [edge for start, end, number in spans if not _is_target(messages[number]) for edge in (start, end)]
        edges = [0, *context, len(text)]
        return Conversation(text, [*zip(edges[::2], edges[1::2], strict=True)])

    def _renderer(self, tools: Any) -> Renderer:
        return self.renderers[0 if tools is None else -1]

    def _stop_tokens(self, tools: Any) -> StopTokens:
        if (renderer := self._renderer(tools)) not in self._stops:
            needed = None if renderer is self.renderers[0] else PROBE_TOOLS
            self._stops[renderer] = StopTokens.of(renderer, self.tokenizer.vocabulary.specials, self.eos, needed)
        return self._stops[renderer]

    def _ids(self, conversation: Conversation) -> Tokens:
        return self.tokenizer.documents([conversation])[0]

    @contextmanager
    def _error_context(self, where: str) -> Iterator[None]:
        try:
            yield
        except Unwritable as error:
            raise InputError(f"{where} cannot be written by {self.name}: {error}.") from error


def _is_target(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0
