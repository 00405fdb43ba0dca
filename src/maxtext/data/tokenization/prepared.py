"""Finds which tokenizer made the shards that `prepare_data` wrote."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from maxtext.configs.data_settings import named_files, perplexity_files
from maxtext.configs.schema import Data
from maxtext.data.mixing.mixture_config import entries
from maxtext.errors import quietly
from maxtext.storage import access, globs


@quietly()
def in_training(config: Data) -> dict[Path, str]:
    """Returns the fingerprints of the tokenizers that prepared a job's training data, by the file that states each."""
    listed = entries(config, "train") if config.dataset_type in ("grain", "olmo_grain") else []
    return _of_patterns(x.patterns for x in listed if not config.updated(x.own).tokenizes("train"))


@quietly()
def in_evaluation(config: Data) -> dict[Path, str]:
    """Returns the fingerprints of the tokenizers that prepared what a job scores, by the file that states each."""
    patterns = [*named_files("eval_sets", config.eval_sets).values()]
    if config.eval_interval > 0 and config.has_held_out and not config.tokenizes("eval"):
        patterns += [entry.patterns for entry in entries(config, "eval") if config.dataset_type != "hf"]
    if config.olmo_ppl_eval_interval > 0:
        patterns += [pattern for _, pattern in perplexity_files(config.olmo_ppl_eval_files)]
    return _of_patterns(patterns) | (in_training(config) if config.holds_out_documents else {})


def tokenizers(files: Iterable[Path]) -> dict[Path, str]:
    """Returns the fingerprint of each tokenizer that made some of these files, by the JSON file that states it."""
    return {path: str(described["tokenizer"]) for path, described in _descriptions(files).items()}


def documents(files: Iterable[Path]) -> set[str]:
    """Returns the fingerprints of the documents from which any of these files were made."""
    return {str(described.get("documents")) for described in _descriptions(files).values()}


def _descriptions(files: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    named = ((path, re.fullmatch(r"(.+)-\d{5,}\.(idx|bin)", path.name)) for path in files)
    found = {}
    for path in dict.fromkeys(path.with_name(f"{shard[1]}.json") for path, shard in named if shard):
        with suppress(ValueError, TypeError, KeyError):  # Then another program made the shards.
            described = json.loads(access.read(path) or b"")
            if {"documents_per_shard", "tokenizer"} <= set(described):
                found[path] = dict(described)
    return found


def _of_patterns(settings: Iterable[str]) -> dict[Path, str]:
    """Returns `tokenizers` of the files that these settings name.

    Megatron's shards can be named without their suffix or by their folder, and a link stands for its target.
    """
    patterns = (pattern for setting in settings for pattern in globs.patterns_in(setting))
    files = [path for pattern in patterns for path in globs.first_matches(pattern, ("", ".idx", "/*.idx"))]
    return tokenizers(files + [path.resolve() for path in files if not access.is_remote(path) and path.is_symlink()])
