"""Prompts a model under its chat template, for `generate` and lm-evaluation-harness."""

import copy
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from maxtext.configs.schema import Config
from maxtext.data.chat.targets import Template
from maxtext.data.chat.templates import template_of
from maxtext.data.tokenization.tokenizers import Conversation, Tokenizer
from maxtext.errors import InputError

END = "\U0010fffd"  # A character for private use, which marks where a message ends in the template's text.


class ChatPrompts:
    """Renders conversations with the chat template, and holds the tokenizer and stop ids for the result."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.template = Template(
            config.updated({"sft_train_on_completion_only": False}), tokenizer, "apply_chat_template"
        )
        self.source = template_of(config)[1]
        self.stop_ids = {*self.template.stop_ids(), tokenizer.eos}
        # A template writes its own BOS, and spells its special tokens.
        self.tokenizer = copy.copy(tokenizer)
        self.tokenizer.template_opens = False
        self.tokenizer.vocabulary = replace(
            tokenizer.vocabulary, encode=lambda texts: tokenizer.documents([Conversation(x, None) for x in texts])
        )

    def wrote(self, text: str) -> bool:
        """Returns whether a text has what the template writes after a user's message, and so is no plain prompt."""
        return self._header in text

    @cached_property
    def _header(self) -> str:
        """The first token or word that the template writes after a user's message. The rest can vary by turn."""
        after = self.text([{"role": "user", "content": END}]).rpartition(END)[2]
        first = re.search(r"<[^<>\s]+>|\S+", after)
        return first[0] if first else ""

    def text(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        """Renders messages. Without a generation prompt, the last is left open for the model to continue."""
        if add_generation_prompt:
            return self.template.prompt_text(messages)
        *earlier, last = messages
        marked = self.template.prompt_text([*earlier, last | {"content": f"{last['content']}{END} "}])
        found, end, rest = marked.rpartition(END)
        if not end:
            raise InputError(f"{self.template.name} leaves out the last message, so it cannot be continued.")
        return found if rest.startswith(" ") else found.rstrip()  # As the template trims a message.
