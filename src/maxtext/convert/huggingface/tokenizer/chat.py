"""Gives an export the chat template of training, and the ids that end the model's turns."""

import json
from typing import Any, NamedTuple

from maxtext.checkpoint import origin
from maxtext.checkpoint.record import Record
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.tokenizer.files import SETTINGS
from maxtext.data import cursors
from maxtext.data.chat.targets import Template
from maxtext.data.chat.templates import template_of
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, warn


class Chat(NamedTuple):
    """The chat templates with which a run wrote its conversations, and the ids that end its turns."""

    default: str
    for_tools: str
    tokens: dict[str, str]  # The special tokens that the templates could name.
    stop_ids: list[int]


def of_training(run: Record, config: Config) -> Chat:
    """Returns the run's chat templates and stop ids.

    `config` names the export's tokenizer. The checkpoint's own copy takes precedence, as it has the run's template.
    """
    config = run.config if origin.TOKENIZER in run.files else config
    _, default, tokens = template_of(config)
    for_tools = template_of(config, for_tools=True)[1] if config.chat_version > 1 else default
    template = Template(config, Tokenizer(config, quiet=True))
    is_copy = not config.chat_template_path or config.chat_template_path != run.saved.config.chat_template_path
    if not is_copy and template.fingerprint != run.saved.data.get(cursors.TEMPLATE):
        raise InputError(f"chat_template_path={config.chat_template_path} has changed since the run used it.")
    try:
        stop_ids = template.stop_ids()
    except InputError:  # Training under chat_version=1 did not ask this of a template.
        stop_ids = []
    if not stop_ids:
        warn("the chat template ends a turn with no special token, so a server needs a stop string for this model.")
    return Chat(default, for_tools, tokens, stop_ids)


def with_template(files: origin.Files, chat: Chat, replaced: bool) -> origin.Files:
    """Returns a tokenizer's files with the run's template. If that `replaced` the tokenizer's, no other stays.

    Readers differ in where they look first: transformers takes the Jinja file, and llama.cpp the settings.
    """
    settings: dict[str, Any] = json.loads(files[SETTINGS].decode("utf-8-sig"))
    wanted = dict(settings)
    for name in ("bos_token", "eos_token"):  # The template must write what it wrote in training.
        token = settings.get(name)
        spelling = token.get("content") if isinstance(token, dict) else token
        if name in chat.default + chat.for_tools and spelling != chat.tokens.get(name):
            wanted[name] = chat.tokens.get(name)
    if replaced:
        files = origin.without_templates(files) | {origin.TEMPLATE: chat.default.encode()}
        files |= {origin.TOOL_TEMPLATE: chat.for_tools.encode()} if chat.for_tools != chat.default else {}
    if origin.TEMPLATE in files and wanted.get("chat_template") != chat.default:
        wanted.pop("chat_template", None)
    return files if wanted == settings else files | {SETTINGS: json.dumps(wanted, indent=2).encode()}
