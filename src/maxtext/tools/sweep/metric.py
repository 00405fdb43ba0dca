"""Chooses the metric that ranks a sweep, which must mean the same in all of its runs."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from maxtext.checkpoint.record import first_starting_point
from maxtext.configs.data_settings import named_files
from maxtext.configs.schema import Chat, Config, ObjectiveKeys, Tokenization
from maxtext.data.cursors import TOKENS
from maxtext.data.mixing.mixture_config import entries
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, quietly

HELD_OUT, TRAINING = "eval/ce_loss", "learning/ce_loss"
WITH_Z_LOSS = ("eval/avg_loss", "eval/avg_perplexity", "eval/total_loss", "learning/lm_loss", "learning/perplexity")
TOKENIZER_KEYS = [key for key in Tokenization.model_fields if key != "vocab_size"]
# The keys that decide which targets a loss is the mean of.
DATA_KEYS = ["dataset_type", "grain_file_type", "hf_path", "hf_name", "hf_data_dir", "dataset_path"]
DATA_KEYS += ["use_truncation", *Chat.model_fields]
HELD_OUT_KEYS = ["eval_fraction", "hf_eval_split", "eval_split", "eval_data_columns", "eval_steps"]
TRAINING_KEYS = [
    "train_split",
    "train_data_columns",
    "grain_train_mixture_config_path",
    "mixture_unit",
    "mixture_phases",
]
TRAINING_KEYS += ["olmo_index_path", "olmo_label_mask_files", "olmo_apply_ngram_filter", "loss_divisor"]
PERPLEXITY_KEYS = ["olmo_ppl_eval_files", "olmo_ppl_eval_boundaries", "olmo_ppl_eval_drop_last_batch", "eos_token_id"]


def check_grid(configs: Sequence[Config], asked: str | None) -> None:
    """Refuses, before any training, runs that the metric could not rank."""
    shared = [name for name in _losses(configs[0]) if all(name in _losses(config) for config in configs)]
    metric = choose_metric(configs, shared, asked)
    if metric and not metric.startswith("perf/"):
        _check_anneals(configs)


def choose_metric(configs: Sequence[Config], shared: Collection[str], asked: str | None) -> str | None:
    """Returns the metric that was `asked` for, or else the first cross-entropy that compares these runs fairly."""
    named = [name for name in shared if name.startswith("eval/") and name.count("/") > 1]
    held_out = [name for name in (HELD_OUT, "eval/avg_loss") if name in shared][:1]
    held_out += [name for end in (("/loss", "/CE loss"), "/bits_per_byte") for name in named if name.endswith(end)]
    candidates = [asked] if asked else held_out or [name for name in (TRAINING, "learning/loss") if name in shared][:1]
    for name in candidates:
        if not _differing(configs, name):
            return name
    if not candidates:
        return None
    keys = _differing(configs, candidates[0])
    if keys[0] in TOKENIZER_KEYS:
        fix = "Rank them by bits per byte, with eval_sets=NAME=PATH and no --metric"
    elif keys[0] in (*ObjectiveKeys.model_fields, "num_experts"):
        fix = "Leave out --metric, to rank them by the cross-entropy"
    else:
        fix = "Give them the same held-out data, as with eval_sets=NAME=PATH, and leave out --metric"
    raise InputError(f"{candidates[0]} cannot rank runs that differ in {keys[0]}, which changes what it means. {fix}.")


def _losses(config: Config) -> list[str]:
    """Returns the losses that a run will log. One name stands for all of its perplexity sets."""
    losses = [HELD_OUT] if config.scores_held_out else []
    for name in named_files("eval_sets", config.eval_sets):
        losses += [f"eval/{name}/loss", f"eval/{name}/bits_per_byte"]
    if config.olmo_ppl_eval_interval > 0:
        losses.append("eval/lm/NAME/CE loss")
    return [*losses, TRAINING]


def _differing(configs: Sequence[Config], metric: str) -> list[str]:
    """Returns the keys that change what a metric measures, and in which the runs differ."""
    keys = dict.fromkeys(key for config in configs for key in _defining_keys(config, metric))
    keys = {key: None for key in keys if any(getattr(x, key) != getattr(configs[0], key) for x in configs)}
    if metric.startswith("eval/") and metric.count("/") == 1 and len({*map(_sources_held_out_of, configs)}) > 1:
        keys[_sources_key(configs[0])] = None
    if keys.keys() & TOKENIZER_KEYS:
        with suppress(InputError):  # Two paths can hold one tokenizer.
            distinct = {config.model_dump_json(include={*TOKENIZER_KEYS}): config for config in configs}
            if len({Tokenizer(config, quiet=True).fingerprint for config in distinct.values()}) == 1:
                return [key for key in keys if key not in TOKENIZER_KEYS]
    return [*keys]


@quietly()
def _sources_held_out_of(config: Config) -> frozenset[str]:
    """Returns the sources of which eval_fraction takes a share. Their weights do not change what it takes."""
    return frozenset(entry.patterns for entry in (entries(config, "train") if config.holds_out_documents else ()))


def _sources_key(config: Config) -> str:
    return "grain_train_mixture_config_path" if config.grain_train_mixture_config_path else config.files_key("train")


def _defining_keys(config: Config, metric: str) -> list[str]:
    """Returns the keys that change what a metric measures under this config."""
    if metric.startswith("eval/lm/"):
        return [*PERPLEXITY_KEYS, "max_target_length"]
    if metric.startswith("eval/") and metric.count("/") > 1:
        tokenizer = TOKENIZER_KEYS if metric.rpartition("/")[2].startswith("loss") else []
        return [*tokenizer, "eval_sets", "eval_tasks", "eval_data_columns"]
    added = ["z_loss_multiplier"] if metric in WITH_Z_LOSS else []
    if metric.startswith("eval/"):
        tokenizer = TOKENIZER_KEYS if config.tokenizes("eval") else []
        keys = [*tokenizer, config.files_key("eval"), *DATA_KEYS, *HELD_OUT_KEYS]
        if config.holds_out_documents:
            keys += ["train_split", "train_data_columns"]
        if config.eval_steps > 0:
            keys += ["max_target_length", "packing", "max_segments_per_seq", "eval_global_batch_size"]
            if config.eval_per_device_batch_size and not config.eval_global_batch_size:
                keys += ["eval_per_device_batch_size", "compile_topology", "compile_topology_num_slices"]
        keys += added
        if config.use_truncation or not config.reads_documents:
            keys.append("max_target_length")
        return keys
    if "loss" not in metric and "perplexity" not in metric:
        return []
    if metric == "learning/loss":
        added = [*ObjectiveKeys.model_fields, "num_experts"]
    tokenizer = TOKENIZER_KEYS if config.tokenizes("train") else []
    return [*tokenizer, config.files_key("train"), *DATA_KEYS, *TRAINING_KEYS, *added]


def _check_anneals(configs: Sequence[Config]) -> None:
    """Refuses anneals from different steps, unless all end after the same number of tokens."""
    anneals = {(x.load_full_state_path, x.anneal_tokens): x for x in configs if x.anneal_tokens}
    steps, ends = set(), set()
    for config in anneals.values():
        if (start := first_starting_point(config)).path:
            steps.add(start.path.name)
            before = start.saved and start.saved.cursor.get(TOKENS)
            ends.add(before + config.anneal_tokens if before else start.path.name)
    if len(steps) > 1 and len(ends) > 1:
        raise InputError(
            f"The anneals branch from different steps ({', '.join(sorted(steps))}), so a ranking would favour the "
            "longest training. Sweep each load_full_state_path by itself, or let anneal_tokens make the totals equal."
        )
