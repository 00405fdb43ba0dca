"""Checks the keys of data, tokenizers and evaluations. Each rule returns what is wrong with a config, if anything."""

from maxtext.configs.data_settings import named_files, shares, skipped_batches
from maxtext.configs.schema import Config

MAX_SEQUENCES, MAX_STREAMS = 2**24, 2**12  # The limits of one step's batch and of document_streams.


def _sizes(config: Config) -> str | None:
    if (config.document_streams or 0) > MAX_STREAMS:
        return f"document_streams={config.document_streams} is over {MAX_STREAMS:,}, the limit. Lower it, or use auto."
    keys = ("per_device_batch_size", "eval_per_device_batch_size", "global_batch_size")
    sizes = {key: getattr(config, key) or 0 for key in keys}
    accumulated = sizes["per_device_batch_size"] * config.gradient_accumulation_steps
    sizes["per_device_batch_size x gradient_accumulation_steps"] = accumulated
    for key, size in sizes.items():
        if size > MAX_SEQUENCES:
            return f"{key} is {size:g} sequences, and the limit is {MAX_SEQUENCES:,}. Lower it."
    return None


def _pools_in_token_files(config: Config) -> str | None:
    if config.emo_max_document_expert_pool and config.dataset_type == "olmo_grain" and config.eos_token_id is None:
        return "EMO's pools need eos_token_id, to find the documents in token files."
    return None


def _data_files(config: Config) -> str | None:
    if config.dataset_type not in ("grain", "olmo_grain"):
        return None
    listed = config.dataset_type == "grain" and config.grain_train_mixture_config_path
    if listed and config.grain_train_files:
        return "grain_train_mixture_config_path and grain_train_files are both set. Keep one."
    shares(config.files_key("train"), getattr(config, config.files_key("train")))
    indexed = config.dataset_type == "olmo_grain" and config.olmo_index_path
    if indexed and config.olmo_train_files:
        return "olmo_index_path and olmo_train_files are both set. Keep one."
    if indexed and bool(config.olmo_path_remap_from) != bool(config.olmo_path_remap_to):
        return "olmo_path_remap_from and olmo_path_remap_to go together. Set both."
    return None


def missing_training_files(config: Config) -> str | None:
    """Requires training files. It is not among the `RULES`, as commands that only read weights need none."""
    lists = {"grain": config.grain_train_mixture_config_path, "olmo_grain": config.olmo_index_path}
    key = config.files_key("train")
    if config.dataset_type in lists and not lists[config.dataset_type] and not getattr(config, key):
        return f"dataset_type={config.dataset_type} needs {key}: a path or a glob."
    return None


def _evaluations(config: Config) -> str | None:
    sets, tasks = (named_files(key, getattr(config, key)) for key in ("eval_sets", "eval_tasks"))
    if shared := sets.keys() & tasks.keys():
        return f"{min(shared)} is a name in both eval_sets and eval_tasks. Rename one."
    if (bounds := list(config.eval_position_bounds)) != sorted(set(bounds)):
        return f"eval_position_bounds={bounds} must rise. Write {sorted(set(bounds))}."
    if (
        config.eval_interval <= 0
        or config.has_held_out
        or config.eval_fraction
        or sets
        or tasks
        or config.dataset_type in ("tfds", "synthetic")
    ):
        return None
    keys = "hf_eval_files or hf_eval_split" if config.dataset_type == "hf" else config.files_key("eval")
    share = " eval_fraction=0.01 holds out 1% of the training documents." if config.reads_documents else ""
    return f"eval_interval={config.eval_interval} needs held-out data in {keys}, or eval_sets or eval_tasks.{share}"


def _eval_fraction(config: Config) -> str | None:
    if config.eval_fraction and config.dataset_type == "olmo_grain":
        return (
            "eval_fraction holds out documents, and dataset_type=olmo_grain cuts token files into sequences. Set "
            "eval_fraction=0, and name held-out files in olmo_eval_files."
        )
    if config.holds_out_documents and config.has_held_out:
        key = config.files_key("eval") if getattr(config, config.files_key("eval")) else "hf_eval_split"
        return (
            f"eval_fraction and {key} both give the data of eval/avg_loss. Keep one. eval_sets=NAME=PATH scores "
            "further files."
        )
    return None


def _phases(config: Config) -> str | None:
    later = config.mixture_phases
    steps = [phase.step for phase in later if phase.step]
    tokens = [phase.tokens for phase in later if phase.tokens]
    starts = steps + tokens
    if (steps and tokens) or len(starts) != len(later) or starts != sorted(set(starts)):
        return "mixture_phases: give each phase a step, or else each a number of tokens, in rising order."
    return None


def _conversations(config: Config) -> str | None:
    for key in ("train_data_columns", "eval_data_columns"):
        if len(getattr(config, key)) > 1 and not config.use_sft:
            return f"{key} has two fields, as only a prompt and a completion may. Name one, or set use_sft=true."
    if not config.use_sft:
        return None
    plain = config.dataset_type == "grain" and config.grain_file_type.lower() == "text"
    if not config.grain_train_mixture_config_path and (plain or not config.tokenizes("train")):
        return (
            "use_sft=true needs records with conversations in them, as JSONL or Parquet has, and "
            "tokenize_train_data=true. Token files take olmo_label_mask_files."
        )
    if config.chat_template and config.chat_template_path:
        return "chat_template and chat_template_path are both set. Keep one."
    return None


def _documents_in_token_files(config: Config) -> str | None:
    if not config.olmo_document_attention or config.dataset_type == "synthetic":
        return None
    if config.eos_token_id is None:
        return "olmo_document_attention=true needs eos_token_id, to find the documents in token files."
    if config.attention == "cudnn_flash_te" or config.emo_eos_rule == "opens":
        key = "attention=cudnn_flash_te" if config.attention == "cudnn_flash_te" else "emo_eos_rule=opens"
        return f"olmo_document_attention=true starts a document after each EOS, which {key} cannot. Remove one."
    return None


def _data_sets(config: Config) -> str | None:
    if config.dataset_type == "tfds" and not config.dataset_path:
        return "dataset_type=tfds needs dataset_path: the folder in which TFDS has prepared dataset_name."
    if config.dataset_type == "hf" and not config.hf_path:
        return "dataset_type=hf needs hf_path: a hub id, a folder, or parquet or json with hf_train_files."
    return None


def _ramp_up(config: Config) -> str | None:
    skipped_batches(config.skip_batches)
    if not config.enable_rampup_batch_size:
        return None
    if not config.per_device_batch_size:
        return "enable_rampup_batch_size=true grows the batch to per_device_batch_size. Give that key too."
    start, increment = config.per_device_batch_size_start, config.per_device_batch_size_increment
    count = (config.per_device_batch_size - start) / increment
    if not 0.5 < count <= 256 or abs(count - round(count)) > 1e-6:
        return (
            f"per_device_batch_size_start={start:g} must reach per_device_batch_size={config.per_device_batch_size:g} "
            f"in 1 to 256 steps of per_device_batch_size_increment={increment:g}."
        )
    if config.compiled_trainstep_file:
        return "compiled_trainstep_file holds a step of one batch size. Remove it, or enable_rampup_batch_size."
    return None


def _olmo_data(config: Config) -> str | None:
    if config.olmo_ppl_eval_interval > 0 and not config.olmo_ppl_eval_files.strip(", "):
        return "olmo_ppl_eval_interval needs olmo_ppl_eval_files, as in web=web.npy,books=books.npy."
    if (config.eos_token_id or 0) >= config.vocab_size and config.dataset_type != "synthetic":
        return f"eos_token_id={config.eos_token_id} must be below vocab_size={config.vocab_size}."
    if config.olmo_ngram_min_period > config.olmo_ngram_max_period:
        return "olmo_ngram_min_period must not exceed olmo_ngram_max_period."
    if (config.olmo_max_target_sequence_length or 0) % config.max_target_length:
        return "olmo_max_target_sequence_length must be a multiple of max_target_length."
    if config.olmo_max_target_sequence_length and config.token_order != "olmo_core":
        return "olmo_max_target_sequence_length needs token_order=olmo_core."
    return None


def _file_type(config: Config) -> str | None:
    if config.dataset_type == "grain" and config.grain_file_type.lower() == "text":
        for key in ("tokenize_train_data", "tokenize_eval_data"):
            if not getattr(config, key):
                return f"{key}=false needs a format with token ids, and grain_file_type=text has none."
    return None


def _tokenizer(config: Config) -> str | None:
    """Requires a tokenizer's file. The default type is checked when data is opened, as MaxText's recipes omit it."""
    return tokenizer_problem(config) if config.tokenizes("train") and config.tokenizer_type != "sentencepiece" else None


def tokenizer_problem(config: Config) -> str | None:
    if config.tokenizer_type in ("sentencepiece", "tiktoken") and not config.tokenizer_path:
        return f"tokenizer_type={config.tokenizer_type} needs tokenizer_path. tokenizer_type=bytes needs no file."
    if config.tokenizer_type == "huggingface" and not config.tokenizer_path:
        return "tokenizer_type=huggingface needs tokenizer_path: a tokenizer.json, its folder, or a hub id."
    return None


def _cache(config: Config) -> str | None:
    return "data_cache_dir must be a local folder." if "://" in config.data_cache_dir else None


RULES = (
    _sizes,
    _pools_in_token_files,
    _data_files,
    _evaluations,
    _eval_fraction,
    _phases,
    _conversations,
    _documents_in_token_files,
    _data_sets,
    _ramp_up,
    _olmo_data,
    _file_type,
    _tokenizer,
    _cache,
)
