"""Defines the base class of key groups, the types of their values, and how text is parsed into those types."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from maxtext.configs.files import CONFIGS, NULLS, Setting, Settings, parse_yaml, read_yaml
from maxtext.errors import InputError, brief, suggestion

VERBATIM = ("prompt", "chat_template")  # Users' own text: never a null, a quoted string or a reference.
UNPARSED_TYPES = {"int_parsing": "integer", "float_parsing": "number", "bool_parsing": "boolean"}  # By pydantic's code.
# Each item is a condition in words, whether it holds, and the keys (separated by spaces) that are unused without it.
Needs = Iterator[tuple[str, bool, str]]


def _scientific(value: Any) -> Any:
    """Lets a count be typed as 1e6."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def _with_suffix(value: Any) -> Any:
    """Lets a number of tokens be typed as 1e9, 20B or 2.5T."""
    if isinstance(value, str) and (found := re.fullmatch(r"(\d{1,18}\.?\d*) ?([kmbgt])", value.strip().lower())):
        return Decimal(found[1]) * 1000 ** {"k": 1, "m": 2, "b": 3, "g": 3, "t": 4}[found[2]]
    return _scientific(value)


def _joined(value: Any) -> Any:
    """Lets files be a YAML list, or a map from names."""
    if isinstance(value, dict):
        value = [f"{name}={x}" for name, own in value.items() for x in (own if isinstance(own, list) else [own])]
    return ",".join(str(_joined(item)) for item in value) if isinstance(value, list) else value


Integer = Annotated[int, BeforeValidator(_scientific), Field(gt=-(2**31), lt=2**31)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Auto = Annotated[Count | None, BeforeValidator(lambda value: None if _scientific(value) == -1 else value)]
Seed = Annotated[int, BeforeValidator(_scientific), Field(ge=0, lt=2**32)]
TokensOrZero = Annotated[int, BeforeValidator(_with_suffix), Field(ge=0, lt=2**60)]
Tokens = Annotated[int, BeforeValidator(_with_suffix), Field(ge=1, lt=2**60)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Paths = Annotated[str, BeforeValidator(_joined)]
Name = Annotated[str, BeforeValidator(lambda name: str(name).lower())]


class Group(BaseModel):
    """Holds a frozen group of config keys. `updated` is the only way to change one."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # Pydantic's own cannot take a map.

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with these keys changed, each validated against its type. An unknown key is refused.

        The changed keys join `model_fields_set`. Rules that span several keys (checks.py) are not run again, as the
        planner makes thousands of copies.
        """
        group = type(self)
        return self.model_copy(update={key: _validated(group, key, value) for key, value in changes.items()})

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        """Gives each missing key its default, for programs and checkpoints that predate the key."""
        return {key: parsed(cls, key, defaults()[key]) for key in cls.model_fields if key not in given} | given


@cache
def defaults() -> Settings:
    """Returns the settings in base.yml."""
    return {key: Setting(value, "the default") for key, value in read_yaml(CONFIGS / "base.yml").items()}


def parsed(group: type[Group], key: str, setting: Setting) -> Any:
    """Returns the value of a setting, in the type that the group gives its key."""
    annotation = group.model_fields[key].annotation
    value = _from_text(key, annotation, setting.value) if isinstance(setting.value, str) else setting.value
    try:
        return _adapter(group, key).validate_python(value)
    except ValidationError as error:
        problem = _problem(error)
        if inside := [part for part in error.errors()[0]["loc"] if isinstance(part, str) and key.endswith("_phases")]:
            problem += f" (at {': '.join(inside)})"
        hint = suggestion(str(value), get_args(annotation)) if get_origin(annotation) is Literal else ""
        if key.endswith("_multipliers"):
            hint += " Write it as in '{embedding: 4, norm: 0.5}'."
        shown = f"{key}={brief(setting.value, 80)} ({setting.origin})"
        raise InputError(f"{shown}: {problem}.{hint}") from error


def _validated(group: type[Group], key: str, value: Any) -> Any:
    """Returns a Python value in the type that the group gives its key."""
    try:
        return _adapter(group, key).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key}={brief(value, 80)}: {_problem(error)}.") from error


def _problem(error: ValidationError) -> str:
    """Returns pydantic's first complaint as a phrase that can follow the key and its value."""
    first = error.errors()[0]
    if first["type"] in UNPARSED_TYPES:
        return f"it should be a valid {UNPARSED_TYPES[first['type']]}"
    message = first["msg"].replace("Input", "it", 1)
    return message[0].lower() + message[1:]


def _from_text(key: str, annotation: Any, text: str) -> Any:
    """Reads the spellings that pydantic does not: nulls, lists, and choices in any letter case."""
    word = text.strip().lower()
    if key in VERBATIM:
        return text
    if get_origin(annotation) is Literal:
        return "" if word in NULLS and "" in get_args(annotation) else word
    if get_origin(annotation) is tuple:
        return () if word in NULLS else parse_yaml(text, f"The value of {key}") if word.startswith("[") else (text,)
    if get_origin(annotation) is dict and word in NULLS:
        return {}
    if key.endswith(("_files", "_options", "_multipliers", "_overrides")) and word[:1] + word[-1:] in ("[]", "{}"):
        return parse_yaml(text, f"The value of {key}")
    if annotation is str:
        return "" if word in NULLS and word != "~" else text  # As a path, ~ is the home folder.
    return None if type(None) in get_args(annotation) and word in (*NULLS, "auto") else word


@cache
def _adapter(group: type[Group], key: str) -> TypeAdapter[Any]:
    if key not in group.model_fields:
        raise InputError(f"Unknown key {brief(key, 80)}.{suggestion(key, group.model_fields)}")
    return TypeAdapter(group.model_fields[key].rebuild_annotation(), config={"allow_inf_nan": False})


def divisors(number: int) -> list[int]:
    """Returns the divisors of a number in rising order, for messages that offer sizes which would work."""
    low = [factor for factor in range(1, int(number**0.5) + 1) if number % factor == 0]
    return sorted({*low, *(number // factor for factor in low)})
