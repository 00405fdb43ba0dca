"""Finds a run's chat template, and renders messages with it as transformers does.

A template is a program from outside, so it runs in Jinja's sandbox.
"""

import json
from datetime import date, datetime, time
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from maxtext.configs.schema import Data
from maxtext.data.readers.messages import Message
from maxtext.data.readers.tool_calls import SPELLINGS
from maxtext.errors import InputError, brief
from maxtext.storage import hub
from maxtext.storage.paths import user_path
from maxtext.storage.text import read_text

Messages = list[Message]
TOOL_USE = "additional_chat_templates/tool_use.jinja"  # Where transformers saves the template for tools.
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": "Probes.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
                "required": ["key"],
            },
        },
    }
]


class Unwritable(Exception):
    """Says why a template cannot write some messages, or mark their targets. Its text completes a sentence."""


class _Generation(Extension):
    """Implements transformers' {% generation %} block, which writes its body as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Renderer:
    """Renders messages with one compiled template."""

    def __init__(self, name: str, source: str, tokens: dict[str, str], today: date) -> None:
        self.source, self.tokens = source, tokens
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _as_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.combine(today, time()).strftime}
        try:
            self.template = sandbox.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"{name} is not a valid Jinja template: {brief(error)}.") from error

    def render(self, messages: Messages, tools: Any, prompting: bool = False) -> str:
        """Renders messages, with each tool call in the form that the template takes."""
        formed = [_in_form(each, *self._form_of_calls) if each.get("tool_calls") else each for each in messages]
        return self.verbatim(formed, tools, prompting)

    def verbatim(self, messages: Messages, tools: Any, prompting: bool = False) -> str:
        """Renders messages as they are."""
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
        try:
            return self.template.render(self.tokens | given)
        except Exception as error:  # A template can raise whatever Python does.
            raise Unwritable(brief(error).rstrip(".")) from error

    @cached_property
    def _form_of_calls(self) -> tuple[bool, bool]:
        """Whether the template needs arguments as JSON text, and null for no content, as DeepSeek's do."""
        for form in ((False, False), (True, False), (False, True), (True, True)):
            messages = [{"role": "user", "content": "?"}, _in_form(probe_call("probed value"), *form)]
            try:
                text = self.verbatim(messages, PROBE_TOOLS)
            except Unwritable:
                continue
            if "probed value" in text and "{'key': 'probed value'}" not in text:
                return form
        return False, False


def probe_call(*values: str) -> Message:
    """Returns an assistant's message with one call of PROBE_TOOLS for each value."""
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}
        for number, value in enumerate(values)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def function_of(call: Any) -> dict[str, Any]:
    """Returns the name and the arguments of a tool call, as far as it has them."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def template_of(
    config: Data, for_tools: bool = False, needed_by: str = "use_sft=true"
) -> tuple[str, str, dict[str, str]]:
    """Returns what to call the template, its text, and the special tokens that it can name.

    Of several templates, a conversation with tools takes the one called tool_use.
    """
    settings: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>"}
    own = None
    if config.tokenizer_type == "huggingface":
        _, folder = hub.tokenizer_file(config.tokenizer_path)
        path, own = (hub.locate(folder, name) for name in ("tokenizer_config.json", "chat_template.jinja"))
        settings = hub.read_json(path) if path else {}
        if own and for_tools and not (config.chat_template or config.chat_template_path):
            own = hub.locate(folder, TOOL_USE) or own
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
    if isinstance(source, list):
        source = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}
    if isinstance(source, dict):
        source = source.get("tool_use" if for_tools and "tool_use" in source else "default")
    if not isinstance(source, str) or not source.strip():
        lacks = f"{name} holds no" if config.chat_template_path else f"{needed_by}: this tokenizer has no"
        raise InputError(f"{lacks} chat template. Give a Jinja file, or JSON with one, as chat_template_path.")
    return name, source, tokens


def _in_form(message: Message, as_text: bool, null_content: bool) -> Message:
    """Returns a message with its calls' arguments as JSON text, and with null for no content, as requested."""
    message = dict(message)
    spellings = message.pop(SPELLINGS, {})

    def with_text(call: Any) -> Any:
        function = function_of(call)
        if isinstance(function.get("arguments", ""), str):
            return call
        text = _as_json(function["arguments"])
        function = function | {"arguments": spellings.get(text, text)}
        return call | {"function": function} if "function" in call else function

    if as_text:
        message = message | {"tool_calls": [with_text(call) for call in message["tool_calls"]]}
    return message | {"content": message.get("content") or (None if null_content else "")}


def _as_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    """Replaces Jinja's tojson filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **more)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
