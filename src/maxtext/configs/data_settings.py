"""Interprets the keys that say which data is read: skipped batches, mixtures and named files."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from maxtext.configs.schema import Data
from maxtext.errors import InputError, brief


def skipped_batches(text: str) -> list[range]:
    """Parses skip_batches into ranges of steps. For example, 120-139,500 stands for the batches of 21 steps."""
    found = []
    for entry in filter(None, map(str.strip, text.strip("[]").split(","))):
        ends = re.fullmatch(r"(\d{1,9})(?: *- *(\d{1,9}))?", entry)
        if not ends or int(ends[2] or ends[1]) < int(ends[1]):
            raise InputError(f"skip_batches: {brief(entry)} is not a step or a range of steps. Write 120-139,500.")
        found.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    return found


def skipped_before(skipped: Iterable[range], step: int) -> int:
    """Returns the number of batches that are skipped just before this step."""
    return sum(len(steps) for steps in skipped if steps.start == step)


class Share(NamedTuple):
    """Holds the file patterns and the weight of one data source in a mixture."""

    patterns: str
    weight: int


def shares(key: str, text: str, with_unused: bool = False) -> list[Share]:
    """Parses a mixture in MaxText's form, PATTERN,WEIGHT;PATTERN,WEIGHT."""
    if ";" not in text and not re.fullmatch(r"[^,]*[^\d,], *[\d.]+|[^,]+, *(\d*\.\d+|1)", text):
        return [Share(text, 1)]
    return normalized_shares(
        key, [entry.rpartition(",")[::2] for entry in text.split(";") if entry.strip()], with_unused
    )


def normalized_shares(key: str, pairs: list[tuple[str, str]], with_unused: bool = False) -> list[Share]:
    """Normalizes weights to billionths, so that 3 to 7 is the same mixture as 0.3 to 0.7.

    A source of weight 0 is left out unless `with_unused` is set.
    """
    for patterns, weight in pairs:
        if not patterns.strip() or not re.fullmatch(r"(\d{1,30}\.?\d*|\.\d+)(e[-+]?\d\d?)?", weight.strip().lower()):
            entry = f"{patterns},{weight}".lstrip(",")
            raise InputError(f"{key}: {brief(entry)} needs a weight of 0 or more, as in web/*,0.7;code/*,0.3.")
    used = [(patterns.strip(), float(weight)) for patterns, weight in pairs if with_unused or float(weight)]
    if not (total := sum(weight for _, weight in used)):
        raise InputError(f"{key} has no source with a weight above 0.")
    return [Share(patterns, max(round(1e9 * weight / total), int(weight > 0))) for patterns, weight in used]


def named_files(key: str, text: str) -> dict[str, str]:
    """Parses NAME=PATH,... into paths by name. A name that is given twice gets both paths."""
    found: dict[str, list[str]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, pattern = map(str.strip, entry.partition("="))
        if not pattern or not re.fullmatch(r"[\w.+-]+", name):
            raise InputError(
                f"{key}: {brief(entry)} needs a plain name and a path, as in {key}=web=web.jsonl,code=code/*."
            )
        found.setdefault(name, []).append(pattern)
    return {name: ",".join(patterns) for name, patterns in found.items()}


def perplexity_files(text: str) -> list[tuple[str, str]]:
    """Parses olmo_ppl_eval_files into pairs of a set's name and a pattern. A bare pattern has an empty name."""
    found = []
    for entry in filter(None, map(str.strip, text.split(","))):
        name, equals, pattern = map(str.strip, entry.partition("="))
        found.append((name, pattern) if equals and name and "/" not in name else ("", entry))
    return found


def mixture_phase(config: Data, step: int, tokens: int) -> int:
    """Returns how many mixture_phases have begun by a step that has `tokens` before it."""
    begun = 0
    for phase in config.mixture_phases:
        if phase.step:
            begun += step >= phase.step
        else:
            begun += tokens >= (phase.tokens or 0)
    return begun
