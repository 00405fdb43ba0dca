"""Checks the rules that span several keys, with one small function each. Rules on data are in data_checks.py."""

import re
from collections.abc import Callable
from pathlib import PurePath

from maxtext import registry
from maxtext.configs import data_checks
from maxtext.configs.derived import phases, syncs
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config
from maxtext.errors import InputError
from maxtext.layers.attention import keys as attention

WITH_MUP = ("adamw", "adam_pax", "schedule_free_adamw", "muon")
RULES: list[Callable[[Config], str | None]] = [*data_checks.RULES]


def rule(function: Callable[[Config], str | None]) -> Callable[[Config], str | None]:
    """Registers a function that returns what is wrong with a config, if anything."""
    RULES.append(function)
    return function


def check(config: Config, *more_rules: Callable[[Config], str | None]) -> None:
    """Raises one error that lists every registered rule, and every one of `more_rules`, that the config breaks."""
    problems = [problem for function in (*more_rules, *RULES) if (problem := function(config))]
    if problems:
        raise InputError("\n".join(problems))


@rule
def _layers(config: Config) -> str | None:
    """Each kind of part checks its own keys."""
    return "\n".join(config.of_all_parts("problems"))


@rule
def _qk_clip(config: Config) -> str | None:
    if config.use_qk_clip and config.schedule_free:
        return f"use_qk_clip=true changes weights, from which opt_type={config.opt_type} finds its average. Use muon."
    if config.use_qk_clip and config.use_indexer:
        return "use_qk_clip=true cannot be used with use_indexer=true. Turn one off."
    return "\n".join(attention.clip_problems(config)) if config.use_qk_clip else None


@rule
def _previous_counts(config: Config) -> str | None:
    if config.num_experts > 1 and config.balances_by_previous_step and config.load_balance_form == "olmo_local":
        return (
            "load_balance_counts=previous_step balances the global batch, and load_balance_form=olmo_local each "
            "rank's part of it. Set load_balance_form=olmo_global."
        )
    return None


@rule
def _multi_token_prediction(config: Config) -> str | None:
    if config.mtp_num_layers >= config.max_target_length:
        return f"mtp_num_layers={config.mtp_num_layers} leaves its last layer no target. Raise max_target_length."
    return None


@rule
def _distillation(config: Config) -> str | None:
    if config.distill_teacher_path and config.objective != "cross_entropy":
        return f"distill_teacher_path is an objective of its own, and so is objective={config.objective}. Remove one."
    return None


@rule
def _rewinds(config: Config) -> str | None:
    if config.rewind_on_spikes and not config.enable_checkpointing:
        return "rewind_on_spikes=true goes back to a checkpoint, so it needs enable_checkpointing=true. Change one."
    if config.rewind_on_spikes and config.reuse_example_batch:
        return "rewind_on_spikes=true skips batches, and reuse_example_batch=true has only one. Turn one off."
    return None


@rule
def _powers_of_two(config: Config) -> str | None:
    for key in ("global_parameter_scale", "kda_chunk_size", "gdn_chunk_size"):
        if (getattr(config, key) or 1).bit_count() != 1:
            return f"{key}={getattr(config, key)} must be a power of two."
    return None


@rule
def _whole_sequences(config: Config) -> str | None:
    if config.compile_topology or config.asks_for("context", "tensor", "tensor_sequence", "pipeline"):
        return None  # The layout checks these.
    if not config.per_device_batch_size:
        return None  # `budget.with_batch` chooses one that suits.
    if config.per_device_batch_size % 1:
        return (
            f"per_device_batch_size={config.per_device_batch_size}: the data, fsdp, expert and diloco axes all split "
            "the batch, so use a whole number. A fraction needs ici_tensor_parallelism or ici_context_parallelism."
        )
    if config.rows_per_pass and config.per_device_batch_size % config.rows_per_pass:
        sequences = int(config.per_device_batch_size)
        return (
            f"rows_per_pass={config.rows_per_pass} must divide per_device_batch_size. Use one of {divisors(sequences)}."
        )
    return None


@rule
def _calibration(config: Config) -> str | None:
    if not config.quantization:
        return None
    for key, method in config:
        if key.endswith("calibration_method") and method.lower() != "absmax":
            fixed = re.fullmatch(r"fixed,(?:-([\d.]+),)?(\d+\.?\d*)", method.lower().replace(" ", ""))
            if not fixed or not float(fixed[2]) or fixed[1] not in (None, fixed[2]):
                return f"{key}={method} must be absmax, or a range that is even about 0, as in fixed,-224,224."
    return None


@rule
def _transformer_engine(config: Config) -> str | None:
    recipe = config.has_te_recipe
    mapped = config.enable_diloco or config.asks_for("pipeline")
    if not config.te_overlap:
        if recipe and mapped:
            return (
                f"quantization={config.quantization} cannot be mapped over enable_diloco's replicas or the stages of "
                "ici_pipeline_parallelism and dcn_pipeline_parallelism. Use quantization=fp8_full."
            )
        return None
    compiling = config.hardware == "auto" and bool(config.compile_topology)
    needs = {
        "hardware=gpu_multiprocess, with one process a GPU": config.hardware == "gpu_multiprocess" or compiling,
        "ici_tensor_sequence_parallelism above 1": config.asks_for("tensor_sequence"),
        "quantization=te_no_quant, te_fp8_delayedscaling, te_fp8_currentscaling or te_mxfp8": recipe
        and config.quantization != "te_nvfp4",
        "dtype=bfloat16": config.dtype == "bfloat16",
        "ici_tensor_parallelism and dcn_tensor_parallelism at 1": not config.asks_for("tensor"),
        "ici_context_parallelism and dcn_context_parallelism at 1": not config.asks_for("context"),
        "enable_diloco=false, and ici_pipeline_parallelism and dcn_pipeline_parallelism at 1": not mapped,
        "use_collective_matmul=false": not config.use_collective_matmul,
    }
    key = "use_te_comm_gemm_overlap=true"
    if config.te_comm_gemm_overlap != "disabled":
        key = f"te_comm_gemm_overlap={config.te_comm_gemm_overlap}"
    missing = "".join(f"\n  {need}" for need, met in needs.items() if not met)
    return f"{key} also needs:{missing}" if missing else None


@rule
def _gradient_reduce_dtype(config: Config) -> str | None:
    if config.gradient_reduce_dtype in ("auto", config.dtype):
        return None
    if config.dtype == "float32":
        return "gradient_reduce_dtype=bfloat16 needs dtype=bfloat16. Set that, or gradient_reduce_dtype=auto."
    if config.has_te_recipe or (config.num_experts > 1 and not config.sparse_matmul):
        key = f"quantization={config.quantization}" if config.has_te_recipe else "sparse_matmul=false"
        return f"gradient_reduce_dtype=float32 cannot reach the gradients of {key}. Remove one."
    return None


@rule
def _collective_matmul(config: Config) -> str | None:
    if not config.use_collective_matmul or config.te_overlap:
        return None
    if config.has_te_recipe:
        return f"use_collective_matmul: with quantization={config.quantization}, use use_te_comm_gemm_overlap instead."
    if not config.asks_for("tensor", "tensor_sequence"):
        return "use_collective_matmul needs ici_tensor_parallelism or ici_tensor_sequence_parallelism above 1."
    return None


@rule
def _vocab_tiling(config: Config) -> str | None:
    if config.num_vocab_tiling and config.max_target_length % config.num_vocab_tiling:
        return (
            f"num_vocab_tiling={config.num_vocab_tiling} must divide max_target_length={config.max_target_length}. "
            f"Use one of {divisors(config.max_target_length)[:8]}, or auto."
        )
    return None


@rule
def _mesh_sizes(config: Config) -> str | None:
    sizes = {key: value for key, value in config if key.endswith(("_parallelism", "num_slices"))}
    for key, size in sizes.items():
        if size < 1 and size != -1:
            return f"{key}={size} must be positive, or -1 for what is left."
    for group in ("ici_", "dcn_"):
        unknown = [key for key, size in sizes.items() if key.startswith(group) and size == -1]
        if len(unknown) > 1:
            return f"{' and '.join(unknown)} are both -1. Only one can take what is left: give the other a size."
    return None


@rule
def _schedule(config: Config) -> str | None:
    in_tokens = config.total_tokens or config.warmup_tokens is not None or config.wsd_decay_tokens
    if config.anneal_tokens or (in_tokens and (config.enable_rampup_batch_size or not config.global_batch_size)):
        return None  # The number of steps is known only with the devices.
    return schedule_problem(config)


def schedule_problem(config: Config) -> str | None:
    total, warmup, decay = phases(config)
    if total == 0:
        return "learning_rate_schedule_steps=0 must be positive, or -1 for steps."
    if config.lr_schedule_type == "wsd" and warmup + decay > total:
        return (
            f"The warm-up ({warmup} steps) and the decay ({decay}) overlap in a schedule of {total}. "
            f"Lower {'warmup_tokens' if config.warmup_tokens else 'warmup_steps_fraction'} or "
            f"{'wsd_decay_tokens' if config.wsd_decay_tokens else 'wsd_decay_steps_fraction'}."
        )
    return None


@rule
def _annealing(config: Config) -> str | None:
    if not config.anneal_tokens:
        return None
    if config.load_parameters_path and not config.load_full_state_path:
        return (
            "anneal_tokens goes on from a checkpoint's step and rate, which load_parameters_path drops. Give the path "
            "as load_full_state_path instead, or set total_tokens and a schedule in place of anneal_tokens."
        )
    if not config.load_full_state_path:
        return "anneal_tokens needs load_full_state_path: the checkpoint to branch from. Give a new run_name too."
    if config.schedule_free:
        return f"anneal_tokens: the rate of opt_type={config.opt_type} never falls. Its weights are an average already."
    if config.compiled_trainstep_file:
        return "anneal_tokens takes its schedule from the checkpoint, so compiled_trainstep_file lacks it. Remove that."
    return None


@rule
def _mup(config: Config) -> str | None:
    if config.parametrization != "mup":
        return None
    if not config.mup_base_emb_dim:
        return f"parametrization=mup needs mup_base_emb_dim: the width at which you tune, such as {config.emb_dim}."
    if config.opt_type not in WITH_MUP:
        return f"parametrization=mup has no rules for opt_type={config.opt_type}. Use one of {', '.join(WITH_MUP)}."
    return None


@rule
def _muonh(config: Config) -> str | None:
    if config.opt_type != "muon" or not config.use_muonh:
        return None
    if config.lora_rank:
        return "use_muonh=true keeps each matrix's norm, and half of LoRA's start at zero. Remove it, or lora_rank."
    if config.parametrization == "mup":
        return "parametrization=mup has no rules for use_muonh=true. Remove one."
    return None


@rule
def _parameter_groups(config: Config) -> str | None:
    if config.trainable_parameters_mask and config.enable_diloco:
        return "trainable_parameters_mask cannot freeze weights in the outer step of enable_diloco=true. Remove one."
    if config.opt_type == "muon" and config.muon_learning_rate and not config.learning_rate:
        return "muon_learning_rate needs a learning_rate above 0. To freeze the others, use trainable_parameters_mask."
    if config.ema_decay and config.schedule_free:
        return f"ema_decay: opt_type={config.opt_type} has an average of its own. Remove one."
    return None


@rule
def _lora(config: Config) -> str | None:
    if not config.lora_rank:
        return None
    if config.lora_alpha == 0:
        return "lora_alpha=0 would leave the adapters without effect. Give a value above 0, or auto for lora_rank."
    conflicts = {
        "trainable_parameters_mask. lora_module_path chooses the adapted matrices": config.trainable_parameters_mask,
        "use_qk_clip=true, which scales the frozen queries and keys": config.use_qk_clip,
        "enable_diloco=true, whose outer step cannot freeze weights": config.enable_diloco,
        "parametrization=mup, which has no rules for adapters": config.parametrization == "mup",
    }
    found = (conflict for conflict, is_set in conflicts.items() if is_set)
    return "\n".join(f"lora_rank={config.lora_rank} cannot be used with {each}. Remove one." for each in found)


@rule
def _optimizer(config: Config) -> str | None:
    if config.schedule_free and not config.adam_b1:
        return "adam_b1=0 leaves schedule-free AdamW no way to find its average. Use 0.9, or another value above 0."
    if config.schedule_free and registry.get("schedule", config.lr_schedule_type, config.plugins).module:
        return (
            f"lr_schedule_type={config.lr_schedule_type} cannot be used with opt_type={config.opt_type}, whose rate "
            "only warms up. Remove one."
        )
    return None


@rule
def _streaming(config: Config) -> str | None:
    if not config.enable_streaming_diloco:
        return None
    if not config.enable_diloco:
        return "enable_streaming_diloco=true needs enable_diloco=true."
    most = config.num_decoder_layers + 1
    if not config.num_diloco_fragments or config.num_diloco_fragments > most:
        return (
            f"num_diloco_fragments={config.num_diloco_fragments} must be from 2 to {most}: one for each of the "
            f"{most - 1} layers at most, and one for the other weights."
        )
    if config.num_communication_overlapping_steps >= syncs(config).period:
        return (
            f"num_communication_overlapping_steps={config.num_communication_overlapping_steps} must be below the "
            f"{syncs(config).period} steps after which a fragment is synced again (diloco_sync_period)."
        )
    return None


@rule
def _run_name(config: Config) -> str | None:
    name = PurePath(config.run_name)
    if name.is_absolute() or ".." in name.parts:
        return f"run_name={config.run_name} leaves base_output_directory. Put the path in that key, and a name here."
    return None


@rule
def _initial_weights(config: Config) -> str | None:
    if config.load_parameters_path and config.load_full_state_path:
        return "load_parameters_path and load_full_state_path are both set. Keep one."
    return None


def later_stage(config: Config) -> str | None:
    """Checks load_optimizer_state. It is not among the `RULES`, as commands that only read weights ignore that key."""
    if not config.load_optimizer_state:
        return None
    if config.load_full_state_path:
        return (
            "load_full_state_path takes the optimizer state already, with the step and the schedule. Set "
            "load_optimizer_state=false, or to start those anew, give the path as load_parameters_path instead."
        )
    if not config.load_parameters_path:
        return "load_optimizer_state=true needs load_parameters_path: the run to take it from. Set that, or remove it."
    return optimizer_state_problem(config)


def optimizer_state_problem(config: Config) -> str | None:
    """Returns why this job's optimizer can take over no state at all, if that is so."""
    if config.opt_type == "sgd" and not config.enable_diloco:
        return "load_optimizer_state=true: opt_type=sgd has no state to take. Remove one."
    if config.schedule_free and config.schedule_free_r:
        return (
            "load_optimizer_state=true keeps the count of steps, by which schedule_free_r would weigh the new average. "
            "Set schedule_free_r=0, or load_optimizer_state=false."
        )
    return None


@rule
def _profile_period(config: Config) -> str | None:
    if config.profiler and 0 < config.profile_periodically_period < config.profiler_steps:
        return "profile_periodically_period is shorter than profiler_steps, so traces would overlap. Raise it."
    return None


@rule
def _xla_flags(config: Config) -> str | None:
    for flag in config.compile_xla_flags.split():
        if not re.fullmatch(r"--\w+=\S+", flag):
            return f"compile_xla_flags: write {flag} as --name=value."
    return None


@rule
def _report_file(config: Config) -> str | None:
    if config.report_file and not config.report_file.lower().endswith((".json", ".html")):
        return f"report_file={config.report_file} must end in .json or .html."
    return None


@rule
def _sampling(config: Config) -> str | None:
    if config.decode_sampling_strategy == "topk" and not config.decode_sampling_top_k:
        return "decode_sampling_strategy=topk needs a positive decode_sampling_top_k."
    if config.decode_sampling_strategy == "nucleus" and config.decode_sampling_nucleus_p <= 0:
        return "decode_sampling_strategy=nucleus needs a decode_sampling_nucleus_p between 0 and 1."
    return None
