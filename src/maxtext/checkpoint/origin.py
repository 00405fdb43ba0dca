"""Selects the files that a checkpoint keeps of its tokenizer, and of the Hugging Face model that it began as."""

import json
from contextlib import suppress

from maxtext.configs import huggingface, presets
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.tokenizer import files as tokenizer_files
from maxtext.errors import InputError
from maxtext.storage import buckets, hub

FOLDER = "origin"
CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer.json"
TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", tokenizer_files.TOOL_TEMPLATE
OWN_TEMPLATES = "chat_templates.json"  # By name, if the settings give a second one for tools.
TOKENIZERS = {"huggingface": TOKENIZER} | huggingface.TOKENIZER_FILES  # By tokenizer_type.
IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
Files = dict[str, bytes]


def of_source(config: Config) -> Files:
    """Returns the files of the Hugging Face model that gives a job its weights, or else its architecture."""
    source = config.load_parameters_path
    if not source or not _read(source, CONFIG):
        source = config.model_name if presets.is_hugging_face(config.model_name) else ""
    if not source or not _read(source, CONFIG):
        return {}
    names = (CONFIG, GENERATION, TOKENIZER, *tokenizer_files.companions(source))
    return {name: content for name in names if (content := _read(source, name))}


def without_tokenizer(files: Files) -> Files:
    return {name: files[name] for name in (CONFIG, GENERATION) if name in files}


def without_templates(files: Files) -> Files:
    """Leaves out the files that hold nothing but chat templates."""
    return {name: content for name, content in files.items() if "chat_template" not in name}


def is_name(name: str) -> bool:
    """Returns whether a manifest's name for an origin file stays inside the origin folder."""
    return "/" not in name.removeprefix(f"{tokenizer_files.NAMED_TEMPLATES}/")


def without_ids(files: Files) -> Files:
    """Returns what still holds under another tokenizer, in which the source's special token ids mean nothing."""
    if CONFIG not in files:
        return {}
    fields = huggingface.text_model(json.loads(files[CONFIG]))
    return {CONFIG: json.dumps({name: fields[name] for name in fields if name not in IDS}).encode()}


def _read(source: str, name: str) -> bytes | None:
    with suppress(InputError):  # Offline or through a mirror, a file that does not exist is a failure to fetch.
        if path := hub.locate(source, name):
            return buckets.contents(path)
    return None
