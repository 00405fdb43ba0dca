"""Translates a Hugging Face config.json, as transformers 4 or 5 writes it, into our keys."""

from typing import Any

from maxtext.configs import hub
from maxtext.configs.files import Setting, Settings
from maxtext.errors import InputError
from maxtext.families import catalogue
from maxtext.families.catalogue import NEUTRAL, UNSUPPORTED
from maxtext.families.mapping import choose

TOKENIZER_FILES = {"sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.tiktoken"}


def model_settings(source: str) -> Settings:
    """The architecture of the model at `source`, in Hugging Face's parametrisation, with its tokenizer."""
    path = hub.locate(source, "config.json")
    if path is None:
        raise InputError(f"{source} has no config.json. Give the folder that save_pretrained wrote.")
    name = f"{source.rstrip('/')}/config.json"
    fields = hub.read_json(path)
    try:
        values = translate(fields)
    except KeyError as error:
        raise InputError(f"{name} lacks the field {error}.") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{name} has a field of the wrong type ({error}).") from error
    values |= _tokenizer(source)
    return {key: Setting(value, f"from {name}") for key, value in values.items()}


def _tokenizer(source: str) -> dict[str, Any]:
    """A local folder without a tokenizer.json can have a file of another kind, as some of our exports do."""
    if not source.startswith(hub.PREFIX) and not hub.locate(source, "tokenizer.json"):
        for kind, name in TOKENIZER_FILES.items():
            if path := hub.locate(source, name):
                return {"tokenizer_type": kind, "tokenizer_path": str(path)}
    return {"tokenizer_type": "huggingface", "tokenizer_path": source, "add_bos": None}


def translate(fields: dict[str, Any]) -> dict[str, Any]:
    family = choose("model_type", fields["model_type"], catalogue.FAMILIES)
    for field in filter(fields.get, UNSUPPORTED):
        raise InputError(f"{field}={fields[field]} is not supported.")
    return NEUTRAL | family.read(fields)
