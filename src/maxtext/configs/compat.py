"""Handles MaxText's keys that are not implemented here. maxtext_keys.yml lists each as harmless or refused."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from maxtext.configs.files import NULLS, Settings, read_table
from maxtext.errors import InputError, brief


class MaxTextKey(NamedTuple):
    reason: str
    accepted: str | None  # The one value that asks for nothing new. None: the key has no effect at any value.
    feature: str = ""  # The setting, as key or key=value, without which the key has no effect.


@cache
def table() -> dict[str, MaxTextKey]:
    sections = read_table(Path(__file__).with_name("maxtext_keys.yml"))
    entries = {key: MaxTextKey(reason, None) for reason, keys in sections["no_effect"].items() for key in keys.split()}
    groups = [(reason, "", pairs) for reason, pairs in sections["refused"].items()]
    groups += [(f"it is not supported with {on}", on, pairs) for on, pairs in sections["refused_with"].items()]
    for reason, feature, pairs in groups:
        for pair in pairs.split():
            key, _, accepted = pair.partition("=")
            entries[key] = MaxTextKey(reason, accepted, feature)
    return entries


def review(settings: Settings, others: Settings | None = None) -> list[str]:
    """Refuses the settings that ask for something we don't do, and returns phrases that name those without effect.

    `others` are the job's implemented settings.
    """
    harmless: dict[str, list[str]] = {}
    refused = []
    for key, (value, origin) in settings.items():
        reason, accepted, feature = table()[key.partition(".")[0]]
        if feature and not _is_on(feature, others or {}):
            harmless.setdefault("for a feature that is off", []).append(key)
        elif accepted is None:
            harmless.setdefault(reason, []).append(key)
        elif _canonical(value) != _canonical(accepted):
            shown = key if key.endswith("access_token") else f"{key}={brief(value, 80)}"
            fix = f"Remove it, or set {accepted}" if accepted else "Remove it"
            refused.append(f"{shown} ({origin}): {reason}. {fix}.")
    if refused:
        raise InputError("\n".join(refused))
    return [f"{', '.join(keys)} ({reason})" for reason, keys in harmless.items()]


def _is_on(feature: str, settings: Settings) -> bool:
    key, _, wanted = feature.partition("=")
    value = _canonical(settings[key].value) if key in settings else None
    return value == _canonical(wanted) if wanted else bool(value)


def _canonical(value: Any) -> Any:
    """Returns one spelling for each value, so that True, yes and 1.0 compare equal."""
    text = "".join(character for character in str(value).lower() if character not in " '\"")
    if text in (*NULLS, "[]", "{}"):
        return None
    try:
        return float({"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}.get(text, text))
    except ValueError:
        return text
