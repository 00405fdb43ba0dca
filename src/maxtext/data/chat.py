"""Writes a conversation as the tokenizer's chat template does in transformers, and finds the assistant's turns in it.

A template is a program from outside, so it runs in Jinja's sandbox. Few say where a turn begins and ends. That is found
by writing the conversation again with a probe in place of one message, and seeing what changes.
"""

import bisect
import hashlib
import json
import re
from datetime import datetime, time
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from maxtext.configs import hub
from maxtext.configs.files import read_text, user_path
from maxtext.configs.schema import Data
from maxtext.data.sources.conversations import MARK
from maxtext.data.tokenizers import Conversation, Tokenizer
from maxtext.errors import InputError, brief

PROBE = "\U0010fffd"  # A character for private use.
Messages = list[dict[str, Any]]


class _Generation(Extension):
    """transformers' {% generation %} block, which writes its body as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Template:
    def __init__(self, config: Data, tokenizer: Tokenizer) -> None:
        if not tokenizer.vocabulary.locate:
            raise InputError(
                f"use_sft=true needs the special tokens of a tokenizer.json, which tokenizer_type="
                f"{config.tokenizer_type} lacks. Give the model's folder, with tokenizer_type=huggingface."
            )
        self.only_completions = config.sft_train_on_completion_only
        self.name, source, self.tokens = template_of(config)
        today = datetime.combine(config.chat_template_date, time())
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _as_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": today.strftime}
        try:
            self.template = sandbox.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"{self.name} is not a valid Jinja template: {brief(error)}.") from error
        self.ends = self._ends([token for token in tokenizer.vocabulary.specials if token.strip()])
        question = [{"role": "user", "content": PROBE}], None, "A user's message"
        self.prompts = self._write(*question, prompting=True) != self._write(*question)  # With the assistant's header.
        described = source.replace("\r\n", "\n"), self.tokens, self.only_completions, "strftime_now" in source and today
        self.fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()

    def written(self, stored: str, where: str) -> Conversation:
        """`stored` is a conversation as its source holds it."""
        content = json.loads(stored.removeprefix(MARK))
        messages, tools = content["messages"], content["tools"]
        text = self._write(messages, tools, where)
        if not self.only_completions:
            return Conversation(text, None)
        if not (turns := [number for number, message in enumerate(messages) if message["role"] == "assistant"]):
            roles = brief(", ".join(dict.fromkeys(message["role"] for message in messages)))
            raise InputError(f"{where} has no target, as no message has the role assistant. Its roles are {roles}.")
        return Conversation(text, [self._turn(text, messages, number, tools, where) for number in turns])

    def _turn(self, text: str, messages: Messages, number: int, tools: Any, where: str) -> tuple[int, int]:
        """From after the header, which is what a model is prompted with, to after the end token."""
        start, end = self._content(text, messages, number, tools, where)
        prompt = self._write(messages[:number], tools, where, prompting=True) if number and self.prompts else text
        if len(prompt) < start and text.startswith(prompt):
            start = len(prompt)
        last = number == len(messages) - 1
        if (token := self.ends[last]) and (at := text.find(token, end)) >= 0:
            follows = last or not text[end:at].strip()
            if follows or at < self._content(text, messages, number + 1, tools, where)[0]:  # Tool calls lie between.
                return start, at + len(token)
        so_far = self._write(messages[: number + 1], tools, where)
        return start, max(len(so_far), end) if text.startswith(so_far) else end

    def _content(self, text: str, messages: Messages, number: int, tools: Any, where: str) -> tuple[int, int]:
        """The characters that depend on one message's content."""
        probed = [*messages[:number], messages[number] | {"content": PROBE}, *messages[number + 1 :]]
        other = self._write(probed, tools, where)
        if other == text:  # The template leaves the content out, as some do beside a tool call.
            start = _shared(text, self._write(messages[:number], tools, where, prompting=True))
            return start, start
        start = _shared(text, other)
        return start, len(text) - _shared(text[start:][::-1], other[start:][::-1])

    def _ends(self, specials: list[str]) -> list[str]:
        """The special token that ends a turn of the assistant, in the middle and at the end of a conversation."""
        messages = [{"role": role, "content": PROBE} for role in ("user", "assistant") * 2]
        parts = self._write(messages, None, "A user and an assistant in turn").split(PROBE)
        if len(parts) < 5:
            raise InputError(f"{self.name} leaves messages out. It must write each of {{{{ messages }}}}.")
        pattern = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        return [found[0] if (found := pattern.search(part)) else "" for part in (parts[-3], parts[-1])]

    def _write(self, messages: Messages, tools: Any, where: str, prompting: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        try:
            return self.template.render(self.tokens | given)
        except Exception as error:  # A template can raise whatever Python does.
            raise InputError(f"{where} cannot be written by {self.name}: {brief(error).rstrip('.')}.") from error


def template_of(config: Data) -> tuple[str, str, dict[str, str]]:
    """What to call the template, its text, and the special tokens that it can name."""
    settings: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>"}
    own = None
    if config.tokenizer_type == "huggingface":
        _, folder = hub.tokenizer_file(config.tokenizer_path)
        path, own = (hub.locate(folder, name) for name in ("tokenizer_config.json", "chat_template.jinja"))
        settings = hub.read_json(path) if path else {}
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    tokens = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
    if config.chat_template:
        return "chat_template", config.chat_template, tokens
    name = "the tokenizer's chat template"
    if config.chat_template_path:
        name, own = f"chat_template_path={config.chat_template_path}", user_path(config.chat_template_path)
        if own.suffix.lower() == ".json":
            settings, own = hub.read_json(own), None
    source = read_text(own, kind="a template") if own else settings.get("chat_template")
    if isinstance(source, list):  # Several, by name.
        source = next((x.get("template") for x in source if isinstance(x, dict) and x.get("name") == "default"), None)
    if not isinstance(source, str) or not source.strip():
        lacks = f"{name} holds no" if config.chat_template_path else "use_sft=true: this tokenizer has no"
        raise InputError(f"{lacks} chat template. Give a Jinja file, or JSON with one, as chat_template_path.")
    return name, source, tokens


def _shared(text: str, other: str) -> int:
    """The length of what both start with."""
    return bisect.bisect(range(1, len(text) + 1), False, key=lambda size: text[:size] != other[:size])


def _as_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **more)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
