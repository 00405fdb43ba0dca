"""Tokenizes each text source of a config into token files, and prints the settings that read them."""

import glob
import shlex
from collections.abc import Sequence
from functools import partial
from typing import Any

from rich import progress
from rich.console import Console

from maxtext.configs.pyconfig import initialize
from maxtext.configs.schema import Config
from maxtext.data.mixing.mixture_config import Entry, entries
from maxtext.data.readers.corpus import open_corpus
from maxtext.data.readers.documents import BadRecords
from maxtext.data.tokenization.prepare import Shards, write_mixture
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, warn
from maxtext.storage.paths import user_path

HELD_OUT = ("grain_eval_files", "hf_eval_files", "hf_eval_split", "eval_data_columns")  # With no eval_interval too.


def prepare_data(argv: Sequence[Any]) -> None:
    """Writes the shards that are still missing for the config in `argv`."""
    config = initialize(argv, in_use=HELD_OUT)
    if not config.tokenizes("train"):
        raise InputError("prepare_data needs text: set dataset_type to grain, hf or tfds, and name its files.")
    folder = (
        user_path(config.prepared_data_dir).absolute() if config.prepared_data_dir else config.run_directory / "tokens"
    )
    if {",", ";"} & set(str(folder)):
        raise InputError(f"prepared_data_dir={folder} has a comma or semicolon, which separate files. Use another.")
    if config.use_sft:
        raise InputError("prepare_data cannot keep conversations (use_sft=true). train reads them as they are.")
    tokenizer = Tokenizer(config)
    settings = {"dataset_type": "grain", "grain_file_type": "mmap"}
    sources = []
    bad_records = BadRecords(config.max_bad_records)
    mixture: dict[str, Any] = {}
    for split in _splits(config):
        listed, patterns = entries(config, split, with_unused=True), []  # A later stage may need any of them.
        for name, entry in zip(_shard_names(split, listed), listed, strict=True):
            own = config.updated(entry.own)
            described = {"path": entry.patterns, "weight": entry.weights[0] / 1e9}
            if own.tokenizes(split) and not own.use_sft:
                sources.append(Shards(folder, name, open_corpus(own, split, entry.patterns, bad_records), tokenizer))
                described |= {"path": f"{glob.escape(str(folder))}/{name}-*.idx"}
                described |= {key: value for key, value in entry.own.items() if key == "num_epoch"}
            else:  # It is read as it is.
                described |= {"grain_file_type": own.grain_file_type} | {
                    key: x for key, x in entry.own.items() if x != ""
                }
            patterns.append(f"{described['path']}" + (f",{described['weight']:.9g}" if len(listed) > 1 else ""))
            if split == "train":
                mixture[entry.name] = described
        settings[f"grain_{split}_files"] = ";".join(patterns)

    if not sources:
        raise InputError("prepare_data needs text, and every source has token ids or conversations. Run train on them.")
    for shards in sources:
        shards.claim()
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    with progress.Progress(*columns, "documents", console=Console(stderr=True)) as bar:
        for shards in sources:
            total, left = len(shards.corpus.documents), sum(len(shards.spans[name]) for name in shards.missing)
            task = bar.add_task(shards.name, total=total, completed=total - left)
            tokens = shards.write(config.grain_worker_count, partial(bar.advance, task))
            if config.eval_fraction:
                shards.write_hashes()
            done = f"{shards.name}: wrote {tokens:,} tokens in {len(shards.missing)} of {len(shards.spans)} shard(s)"
            bar.console.print(done, highlight=False)
    if config.grain_train_mixture_config_path or config.mixture_phases:  # The sources keep their names.
        settings |= {"grain_train_files": "", "grain_train_mixture_config_path": str(write_mixture(folder, mixture))}
    if config.eval_fraction:  # The shards have the held-out documents too.
        settings["eval_fraction"] = str(config.eval_fraction)
    print(shlex.join(f"{key}={value}" for key, value in settings.items()))


def _shard_names(split: str, listed: Sequence[Entry]) -> list[str]:
    """Returns the name of each source's shards.

    Unused sources are numbered last, so that they change no other's name.
    """
    used = [index for index, entry in enumerate(listed) if any(entry.weights)]
    order = [*used, *(index for index in range(len(listed)) if index not in used)]
    return [split if used == [index] else f"{split}{order.index(index)}" for index in range(len(listed))]


def _splits(config: Config) -> list[Any]:
    """Returns the splits to tokenize."""
    if config.eval_fraction:
        return ["train"]
    held_out = config.eval_interval > 0 if config.dataset_type == "tfds" else config.has_held_out
    if held_out and not config.tokenizes("eval"):
        warn(
            "the held-out data is not prepared, as tokenize_eval_data=false, and the printed settings cannot read it. "
            "Name its files in eval_sets instead."
        )
        return ["train"]
    return ["train", "eval"] if held_out else ["train"]
