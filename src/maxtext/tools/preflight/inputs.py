"""Lists the files that a job's settings name, and checks that they exist."""

import re
from typing import Literal, NamedTuple

from maxtext.configs.data_settings import named_files, perplexity_files, shares
from maxtext.configs.schema import Config, Data
from maxtext.errors import InputError
from maxtext.storage import access, globs, hub
from maxtext.storage.paths import user_path
from maxtext.tools.preflight.view import VisibleFiles, exists


class Input(NamedTuple):
    """A path or a glob, with the key that names it."""

    key: str
    pattern: str

    @property
    def on_hub(self) -> bool:
        """Whether the pattern is the name of a tokenizer or a data set on the Hugging Face Hub."""
        named = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", self.pattern) and not self.pattern.endswith(".json")
        return self.key in ("tokenizer_path", "hf_path") and bool(named) and not access.exists(user_path(self.pattern))


def of_data(config: Config, split: Literal["train", "eval"]) -> list[Input]:
    """Returns the files of the training data or the held-out data, without the tokenizer."""
    if config.dataset_type == "synthetic":
        return []
    if config.dataset_type == "tfds":
        return _single(config, "dataset_path")
    if config.dataset_type == "hf" and config.hf_path not in ("json", "parquet"):
        return _single(config, "hf_path")
    key = config.files_key(split)
    found = [each for share in shares(key, getattr(config, key)) for each in listed(key, share.patterns)]
    if split == "train" and config.dataset_type == "grain":
        found += _single(config, "grain_train_mixture_config_path")
    if split == "train" and config.dataset_type == "olmo_grain":
        found += _single(config, "olmo_index_path")
        found += listed("olmo_label_mask_files", config.olmo_label_mask_files.replace(";", ","))
    return found


def of_tokenizer(config: Config) -> list[Input]:
    """Returns the files of the tokenizer and the chat template."""
    found = _single(config, "tokenizer_path") if config.tokenizer_type != "bytes" else []
    return found + (_single(config, "chat_template_path") if config.use_sft else [])


def of_named_evals(config: Config) -> list[Input]:
    """Returns the files of eval_sets and eval_tasks."""
    named = ((key, named_files(key, getattr(config, key))) for key in ("eval_sets", "eval_tasks"))
    return [each for key, files in named for patterns in files.values() for each in listed(key, patterns)]


def of_perplexity_sets(config: Config) -> list[Input]:
    """Returns the files of OLMo-core's perplexity evaluation, if that is on."""
    unnamed = ",".join(pattern for _, pattern in perplexity_files(config.olmo_ppl_eval_files))
    return listed("olmo_ppl_eval_files", unnamed) if config.olmo_ppl_eval_interval > 0 else []


def reads_remotely(config: Config) -> bool:
    """Returns whether opening the training data may reach a bucket or the hub, also through a list of files."""
    keys = (key for key in Data.model_fields if key.endswith(("_files", "_path", "_remap_to")) and "eval" not in key)
    if any("://" in str(getattr(config, key)) for key in keys):
        return True
    from_hub = []
    if config.tokenizer_type == "huggingface":
        from_hub.append(config.tokenizer_path)
    if config.dataset_type == "hf" and config.hf_path not in ("json", "parquet"):
        from_hub.append(config.hf_path)
    if not all(access.exists(user_path(name)) for name in from_hub):
        return True
    lists = filter(None, (config.grain_train_mixture_config_path, config.olmo_index_path))
    return any(b"://" in (access.read(user_path(path)) or b"") for path in lists)


def check_present(inputs: list[Input], view: VisibleFiles) -> bool:
    """Refuses a file that the job would miss. Returns whether all are on this machine, so that they can be read."""
    here = True
    for each in inputs:
        if each.on_hub or not view.sees(each.key, each.pattern):
            here = False
        elif each.pattern.startswith(hub.PREFIX) or exists(each.pattern):
            here &= "://" not in each.pattern
        else:
            raise InputError(f"{each.key}: no file matches {each.pattern}. Check the path.")
    return here


def _single(config: Config, key: str) -> list[Input]:
    """Returns a key's value as one path, without splitting it, or nothing if it is empty."""
    return [Input(key, path)] if (path := getattr(config, key)) else []


def listed(key: str, patterns: str) -> list[Input]:
    """Returns an input for each pattern in a comma-separated list."""
    return [Input(key, pattern) for pattern in globs.patterns_in(patterns)]
