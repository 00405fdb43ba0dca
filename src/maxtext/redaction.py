"""Keeps tokens, passwords and the address of the webhook out of messages, which end up in logs."""

import os
import re
from collections.abc import Sequence

HIDDEN = "..."
WEBHOOK, WEBHOOK_FILE = "MAXTEXT_WEBHOOK_URL", "MAXTEXT_WEBHOOK_URL_FILE"  # Environment variables.
# Names that stand for nothing but a secret, unlike eos_token or HF_TOKEN_PATH.
NAME = (
    r"(?:[a-z0-9]+[_-])*"
    r"(?:(?:hf|hub|huggingface|acc?ess?|auth|api|secret)[_-]?(?:token|key)|password|webhook(?:[_-]?url)?)"
)
OPTION = r"--?(?:[a-z0-9]+[_-])*(?:token|key)"  # No command has such an option.
KNOWN_WEBHOOKS = r"https://(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks)/[^\s'\"]+"
IN_TEXT = re.compile(
    rf"(?P<name>(?<![\w-])-*{NAME}['\"]?\s*[=:]\s*['\"]?)(?!VALUE\b)[^\s'\"]+"
    r"|(?P<scheme>://)[^/\s:]*:[^/\s]*(?=@)"
    rf"|{KNOWN_WEBHOOKS}"
    r"|\bhf_[a-z0-9]{30,}",
    re.IGNORECASE,
)
UNSET = ("", "none", "null", "~")
_addresses: set[str] = set()


def hide(address: str) -> None:
    """Keeps an address that was read from a file out of all later messages."""
    _addresses.add(address)


def redacted(text: str) -> str:
    """Returns the text without the values of secret names, passwords in URLs, Hugging Face tokens and webhooks."""
    for address in (os.environ.get(WEBHOOK, "").strip(), *_addresses):
        if "://" in address:
            text = text.replace(address, HIDDEN)
    return IN_TEXT.sub(lambda found: (found["name"] or found["scheme"] or "") + HIDDEN, text)


def without_secrets(words: Sequence[str], takes_config: bool = True) -> list[str]:
    """Hides the values of secrets in a command line, so that no message can show them.

    Every word that this changes would be refused anyway.
    """
    cleaned, value_follows = list[str](), False
    for position, word in enumerate(words):
        if word == "--":  # The rest is another program's.
            return [*cleaned, *words[position:]]
        found = re.fullmatch(rf"(-*{NAME}|{OPTION})(\s*[=:]\s*|\s+|$)(.*)", word, re.IGNORECASE | re.DOTALL)
        if value_follows and not re.match(r"[\w.]+=|--", word):
            cleaned.append(word if word == "=" else HIDDEN)
            value_follows = word == "="
        elif found:
            name, separator, value = found.groups()
            # It may be a plug-in's own key. The error for an unknown key shows no value.
            setting = takes_config and separator == "=" and not name.startswith("-") and name != "hf_access_token"
            cleaned.append(word if setting or value.strip("'\" ").lower() in UNSET else name + separator + HIDDEN)
            value_follows = not value
        else:
            cleaned.append(word)
            value_follows = False
    return cleaned
