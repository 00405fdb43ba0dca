"""The metric that ranks a sweep, which must mean the same in all of its runs."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from maxtext.configs.derived import named_files
from maxtext.configs.schema import Chat, Config, Objective, Tokenization
from maxtext.data.cursors import TOKENS
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError
from maxtext.trainers.pre_train import inputs

HELD_OUT, TRAINING = "eval/ce_loss", "learning/ce_loss"
WITH_Z_LOSS = ("eval/avg_loss", "eval/avg_perplexity", "eval/total_loss", "learning/lm_loss", "learning/perplexity")
TOKENIZER = [key for key in Tokenization.model_fields if key != "vocab_size"]
# The keys that decide which targets a loss is the mean of.
OF_ANY_SPLIT = ["dataset_type", "grain_file_type", "hf_path", "hf_name", "hf_data_dir", "dataset_path"]
OF_ANY_SPLIT += ["use_truncation", *Chat.model_fields]
OF_HELD_OUT = ["hf_eval_split", "eval_split", "eval_data_columns", "eval_steps"]
OF_TRAINING = ["train_split", "train_data_columns", "grain_train_mixture_config_path", "mixture_unit", "mixture_phases"]
OF_TRAINING += ["olmo_index_path", "olmo_label_mask_files", "olmo_apply_ngram_filter", "loss_divisor"]
OF_PERPLEXITY = ["olmo_ppl_eval_files", "olmo_ppl_eval_boundaries", "olmo_ppl_eval_drop_last_batch", "eos_token_id"]


def check_grid(configs: Sequence[Config], asked: str | None) -> None:
    """Refuses, before any training, runs that the metric could not rank."""
    shared = [name for name in _losses(configs[0]) if all(name in _losses(config) for config in configs)]
    metric = chosen(configs, shared, asked)
    if metric and not metric.startswith("perf/"):
        _check_anneals(configs)


def chosen(configs: Sequence[Config], shared: Collection[str], asked: str | None) -> str | None:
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
    if keys[0] in TOKENIZER:
        fix = "Rank them by bits per byte, with eval_sets=NAME=PATH and no --metric"
    elif keys[0] in (*Objective.model_fields, "num_experts"):
        fix = "Leave out --metric, to rank them by the cross-entropy"
    else:
        fix = "Give them the same held-out data, as with eval_sets=NAME=PATH, and leave out --metric"
    raise InputError(f"{candidates[0]} cannot rank runs that differ in {keys[0]}, which changes what it means. {fix}.")


def _losses(config: Config) -> list[str]:
    """Returns the losses that a run will log. One name stands for all of its perplexity sets."""
    sets = [
        f"eval/{name}/{x}" for name in named_files("eval_sets", config.eval_sets) for x in ("loss", "bits_per_byte")
    ]
    perplexity = ["eval/lm/NAME/CE loss"] * (config.olmo_ppl_eval_interval > 0)
    return [*[HELD_OUT] * config.scores_held_out, *sets, *perplexity, TRAINING]


def _differing(configs: Sequence[Config], metric: str) -> list[str]:
    """Returns the keys that change what a metric measures, and in which the runs differ."""
    keys = dict.fromkeys(key for config in configs for key in _meaning(config, metric))
    keys = {key: None for key in keys if any(getattr(x, key) != getattr(configs[0], key) for x in configs)}
    if keys.keys() & TOKENIZER:
        with suppress(InputError):  # Two paths can hold one tokenizer.
            distinct = {config.model_dump_json(include={*TOKENIZER}): config for config in configs}
            if len({Tokenizer(config, quiet=True).fingerprint for config in distinct.values()}) == 1:
                return [key for key in keys if key not in TOKENIZER]
    return [*keys]


def _meaning(config: Config, metric: str) -> list[str]:
    if metric.startswith("eval/lm/"):
        return [*OF_PERPLEXITY, "max_target_length"]
    if metric.startswith("eval/") and metric.count("/") > 1:
        return [*TOKENIZER * metric.endswith("/loss"), "eval_sets", "eval_tasks", "eval_data_columns"]
    added = ["z_loss_multiplier"] * (metric in WITH_Z_LOSS)
    if metric.startswith("eval/"):
        keys = [*TOKENIZER * config.tokenizes("eval"), config.files_key("eval"), *OF_ANY_SPLIT, *OF_HELD_OUT]
        if config.eval_steps > 0:
            keys += ["max_target_length", "packing", "max_segments_per_seq", "eval_global_batch_size"]
            if config.eval_per_device_batch_size and not config.eval_global_batch_size:
                keys += ["eval_per_device_batch_size", "compile_topology", "compile_topology_num_slices"]
        return keys + added + ["max_target_length"] * (config.use_truncation or not config.reads_documents)
    if "loss" not in metric and "perplexity" not in metric:
        return []
    if metric == "learning/loss":
        added = [*Objective.model_fields, "num_experts"]
    return [*TOKENIZER * config.tokenizes("train"), config.files_key("train"), *OF_ANY_SPLIT, *OF_TRAINING, *added]


def _check_anneals(configs: Sequence[Config]) -> None:
    """Refuses anneals from different steps, unless all end after the same number of tokens."""
    anneals = {(x.load_full_state_path, x.anneal_tokens): x for x in configs if x.anneal_tokens}
    steps, ends = set(), set()
    for config in anneals.values():
        if (start := inputs.loaded(config)).path:
            steps.add(start.path.name)
            before = start.saved and start.saved.cursor.get(TOKENS)
            ends.add(before + config.anneal_tokens if before else start.path.name)
    if len(steps) > 1 and len(ends) > 1:
        raise InputError(
            f"The anneals branch from different steps ({', '.join(sorted(steps))}), so a ranking would favour the "
            "longest training. Sweep each load_full_state_path by itself, or let anneal_tokens make the totals equal."
        )
