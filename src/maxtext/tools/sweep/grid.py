"""Expands `--over KEY=A,B` into the runs of a sweep, each with a checked config and a name of its own."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maxtext.configs import files, pyconfig, values
from maxtext.configs.files import Setting, Settings
from maxtext.configs.schema import Config
from maxtext.errors import InputError, brief, note
from maxtext.trainers.pre_train.train import trainable

MOST_RUNS = 1000
LONGEST_NAME = 100
# One value of these has commas in it.
WITH_COMMAS = ("_files", "_sets", "_tasks", "_batches", "_flags", "_method", "_template", "prompt")
SET_BY_THE_SWEEP = ("run_name", "base_output_directory", "metrics_file", "report_file")
Axis = list[dict[str, str]]  # The settings of each of its points, as typed.


class Point(NamedTuple):
    """One run of the grid."""

    typed: dict[str, str]  # The settings that the sweep varies.
    given: Settings  # All of the run's settings.
    config: Config
    settings: dict[str, Any]  # The varied settings, as the config parsed them.


def is_axis(word: str) -> bool:
    """Returns whether a word that follows an axis is another axis, and not a plain setting."""
    key, _, text = word.partition("=")
    return not key.endswith(WITH_COMMAS) and not key.startswith("-") and len(_split(text, ",")) > 1


def axis(word: str) -> Axis:
    """Parses KEY=A,B, or KEY:OTHER=A:X,B:Y for keys that change together."""
    keys, _, text = word.partition("=")
    names, items = keys.split(":"), _split(text, ",")
    combinations = [_split(item, ":") if len(names) > 1 else [item] for item in items]
    if not all(names) or not all(items) or any(len(texts) != len(names) for texts in combinations):
        raise InputError(
            f"--over {brief(word)} needs a value for each key, as in learning_rate=1e-3,3e-3 or "
            "base_emb_dim:base_mlp_dim=64:256,128:512."
        )
    if fixed := [name for name in names if name in SET_BY_THE_SWEEP]:
        raise InputError(f"--over {fixed[0]}: a sweep names its runs and their files itself. Vary another key.")
    return [
        {name: values.unquote(name, value) for name, value in zip(names, texts, strict=True)} for texts in combinations
    ]


def points(given: Settings, beside: Path, axes: Sequence[Axis]) -> list[Point]:
    """Returns every combination of the axes, each with a checked config. The last axis changes fastest."""
    keys = [key for each in axes for key in each[0]]
    for key in keys:
        if keys.count(key) > 1 or (key in given and not given[key].in_file):
            raise InputError(f"{key} is given twice: by --over, and by another argument or variable. Keep one.")
    if (count := math.prod(map(len, axes))) > MOST_RUNS:
        raise InputError(f"The grid has {count:,} runs, and the limit is {MOST_RUNS:,}. Give fewer values.")
    if files.is_set(given, "metrics_file"):
        note("without effect here: metrics_file (each run's folder has its metrics.jsonl)")
    sweep = pyconfig.peek("run_name", given) or _name_of_sweep(given, keys)
    from_files = {key: each for key, each in given.items() if each.in_file}
    # A file's keys that exclude what --over sets give way, as they do to any argument.
    common = files.layered(from_files, {key: Setting(text, "") for each in axes for key, text in each[0].items()})
    common |= {key: each for key, each in given.items() if key not in from_files}
    common = {key: each for key, each in common.items() if key not in ("metrics_file", "report_file")}
    found, unused_keys = [], []
    for combination in itertools.product(*axes):
        typed = {key: text for each in combination for key, text in each.items()}
        own = common | {key: Setting(text, "from --over") for key, text in typed.items()}
        own["run_name"] = Setting(f"{sweep}/{_name_of_run(typed)}", "from sweep")
        config, unused = pyconfig.resolve(own, beside)
        found.append(Point(typed, own, trainable(config), _parsed_settings(typed, config)))
        unused_keys.append(unused)
    _check(found, unused_keys)
    return found


def _parsed_settings(typed: dict[str, str], config: Config) -> dict[str, Any]:
    """Returns the varied settings as the config parsed them.

    compile_topology stays as typed, since the config has h100-8 for h100-64 too.
    """
    known = config.model_dump(mode="json", exclude={"compile_topology"}) | config.opt_options | config.plugin_options
    return {key: known.get(key, text) for key, text in typed.items()}


def _check(found: Sequence[Point], unused_keys: Sequence[list[str]]) -> None:
    """Refuses a grid with no records or with a repeated point, and notes the keys that its runs do not use."""
    if not found[0].config.keep_run_records:
        raise InputError("keep_run_records=false leaves a sweep nothing to rank. Remove it.")
    seen = set()
    for point in found:
        if (settings := json.dumps(point.settings)) in seen:
            raise InputError(f"--over gives {brief(settings)} twice. Remove one.")
        seen.add(settings)
    for phrase in dict.fromkeys(phrase for each in unused_keys for phrase in each):
        count = sum(phrase in each for each in unused_keys)
        note(f"without effect {'here' if count == len(unused_keys) else f'in {count} of the runs'}: {phrase}")


def _name_of_sweep(given: Settings, keys: Sequence[str]) -> str:
    """Returns a name from the fixed settings, so that the same command finds its runs, also with further values."""
    fixed = {key: value for key, (value, _) in given.items() if key not in (*SET_BY_THE_SWEEP, *keys)}
    return f"sweep-{_digest([fixed, sorted(keys)])}"


def _name_of_run(typed: dict[str, str]) -> str:
    name = "_".join(f"{key}-{text}" for key, text in typed.items())
    plain = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:LONGEST_NAME]
    return name if plain == name else f"{plain}-{_digest(typed)}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _split(text: str, separator: str) -> list[str]:
    """Splits the text at the separators that are outside all brackets and quotes."""
    parts, depth, quote = [""], 0, ""
    for character in text:
        if character == separator and not depth and not quote:
            parts.append("")
            continue
        parts[-1] += character
        if character in "'\"" and quote in ("", character):
            quote = "" if quote else character
        elif not quote:
            depth += (character in "[{") - (character in "]}")
    return [part.strip() for part in parts]
