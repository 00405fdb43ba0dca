"""Turns the text of a setting into the type that the schema asks for."""

import re
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from maxtext.configs.files import Setting, Settings, parse_yaml
from maxtext.configs.schema import Config
from maxtext.errors import InputError, brief, suggestion

NULLS = ("", "none", "null", "~")
VERBATIM = ("prompt",)  # Users' own text: never a null, a quoted string or a reference.


def interpolate(settings: Settings, only: str | None = None) -> Settings:
    """Replaces each ${other_key} by that key's value, in all settings or `only` in one."""

    def expand(key: str, parents: tuple[str, ...] = ()) -> Any:
        value, origin = settings[key]
        if key in VERBATIM or not isinstance(value, str):
            return value

        def lookup(match: re.Match[str]) -> str:
            other = match[1]
            if other not in settings:
                raise InputError(f"{key} ({origin}) refers to ${{{other}}}, not a key.{suggestion(other, settings)}")
            if other in (key, *parents):
                raise InputError(f"{key} ({origin}) refers back to itself through ${{{other}}}. Give it a value.")
            return str(expand(other, (key, *parents)))

        return re.sub(r"\$\{([^{}]*)\}", lookup, value)

    return {key: setting._replace(value=expand(key)) for key, setting in settings.items() if only in (None, key)}


def unquote(key: str, text: str) -> str:
    """An argument without the quotes that scripts put around a whole value, as in key='""'."""
    quoted = key not in VERBATIM and len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def typed(key: str, setting: Setting) -> Any:
    annotation = Config.model_fields[key].annotation
    value = _spelling(key, annotation, setting.value) if isinstance(setting.value, str) else setting.value
    try:
        return _adapter(key).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input", "it", 1).split(", unable to")[0]
        hint = suggestion(str(value), get_args(annotation)) if get_origin(annotation) is Literal else ""
        shown = f"{key}={brief(setting.value, 80)} ({setting.origin})"
        raise InputError(f"{shown}: {problem[0].lower()}{problem[1:]}.{hint}") from error


def _spelling(key: str, annotation: Any, text: str) -> Any:
    """Reads the spellings that pydantic does not: nulls, lists, and choices in any letter case."""
    word = text.strip().lower()
    if key in VERBATIM:
        return text
    if get_origin(annotation) is Literal:
        return "" if word in NULLS and "" in get_args(annotation) else word
    if get_origin(annotation) is tuple:
        return () if word in NULLS else parse_yaml(text, f"The value of {key}") if word.startswith("[") else (text,)
    if key.endswith(("_files", "_options")) and word[:1] + word[-1:] in ("[]", "{}"):
        return parse_yaml(text, f"The value of {key}")
    if annotation is str:
        return "" if word in NULLS[:-1] else text
    return None if type(None) in get_args(annotation) and word in (*NULLS, "auto") else word


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(Config.model_fields[key].rebuild_annotation(), config={"allow_inf_nan": False})
