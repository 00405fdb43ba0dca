"""Finds the keys that a job sets but that have no effect, because another key does not turn them on."""

from collections.abc import Iterable

from maxtext.configs.schema import Config, RematKeys


def review(config: Config, changed: Iterable[str]) -> list[str]:
    """Returns a phrase for each of the `changed` keys that is unused, with the condition that it needs."""
    text, tokens = config.reads_documents, config.dataset_type == "olmo_grain"
    grain, hf, tfds = (config.dataset_type == kind for kind in ("grain", "hf", "tfds"))
    fields = text and not (grain and config.grain_file_type.lower() in ("text", "mmap"))
    tokenized = config.tokenizes("train") or config.tokenizes("eval")
    mixture_json = grain and bool(config.grain_train_mixture_config_path)  # Its data sources can be of any kind.
    mixed = mixture_json or ((text or tokens) and ";" in getattr(config, config.files_key("train")))
    named = config.has_named_evals  # Evaluation sets can be of any kind too.
    fields, tokenized = fields or mixture_json or bool(config.eval_sets), tokenized or mixture_json or named
    moe, pools = config.num_experts > 1, config.emo_max_document_expert_pool > 0
    fraction = config.holds_out_documents
    held_out = fraction or config.eval_interval > 0
    sets = config.olmo_ppl_eval_interval > 0
    strategy = config.decode_sampling_strategy
    schedule_free, muon = config.schedule_free, config.opt_type == "muon"
    replicas = config.enable_diloco or config.asks_for("diloco")
    calibrations = " ".join(key for key, _ in config if key.endswith("calibration_method"))
    patterns = config.adamw_mask or config.learning_rate_multipliers or config.trainable_parameters_mask
    streaming = config.enable_streaming_diloco

    def with_prefix(prefix: str) -> str:
        return " ".join(key for key, _ in config if key.startswith(prefix))

    schedule = "steps total_tokens learning_rate muon_learning_rate lr_schedule_type lr_schedule_first_step"
    schedule += f" learning_rate_schedule_steps learning_rate_final_fraction {with_prefix('warmup_')} wsd_decay_tokens"
    annealing, wsd = bool(config.anneal_tokens), config.lr_schedule_type == "wsd"
    loaded = config.load_full_state_path or (config.load_parameters_path and not config.mtp_num_layers)

    needs: list[tuple[str, bool, str]] = [
        ("anneal_tokens=none", not annealing, f"{schedule} {with_prefix('wsd_decay_steps')}"),
        ("anneal_tokens", annealing, "anneal_final_learning_rate"),
        ("parametrization=mup", config.parametrization == "mup", with_prefix("mup_")),
        ("trainable_parameters_mask", bool(config.trainable_parameters_mask), "clip_frozen_gradients"),
        ("lora_rank", config.lora_rank > 0, "lora_alpha lora_module_path"),
        ("patterns of weights", bool(patterns), "weight_patterns_version"),
        ("random first weights", not loaded, "init_std init_cutoff"),
        ("warmup_tokens=none", config.warmup_tokens is None, "warmup_steps_fraction"),
        ("wsd_decay_tokens=none", not config.wsd_decay_tokens, "wsd_decay_steps_fraction"),
        ("dataset_type=grain", grain, "grain_train_files grain_eval_files grain_file_type"),
        ("dataset_type=grain", grain, "grain_train_mixture_config_path"),
        ("dataset_type=hf", hf, with_prefix("hf_")),
        ("dataset_type=tfds", tfds, "dataset_path dataset_name eval_dataset_name eval_split"),
        ("dataset_type=tfds or hf", tfds or hf, "train_split"),
        ("documents", text, "use_truncation document_streams packing_window eval_fraction"),
        ("eval_fraction=0", not fraction, "eval_dataset_name eval_split"),
        ("eval_fraction=0, or eval_sets", not fraction or named, "eval_data_columns tokenize_eval_data"),
        ("documents", text or bool(config.eval_sets), "max_bad_records"),
        ("an empty base_tokenizer_path", not config.base_tokenizer_path, "tokenizer_sample_bytes"),
        ("a mixture", mixed, "mixture_unit"),
        ("data from files", text or tokens, "mixture_phases"),
        ("use_sft=true", config.use_sft or mixture_json, "sft_train_on_completion_only chat_version"),
        ("use_sft=true", config.use_sft or mixture_json or config.apply_chat_template, with_prefix("chat_template")),
        ("text", named or (not tokens and (tokenized or not text)), "split_special_tokens"),
        ("token files", tokens or mixture_json, "olmo_document_attention"),
        ("dataset_type=olmo_grain", tokens, "olmo_label_mask_files"),
        ("text to tokenize", tokenized, "add_eos grain_worker_count grain_worker_count_eval"),
        ("records with fields", fields, f"train_data_columns eval_data_columns {with_prefix('tokenize_')}"),
        ("tokenizer_type=tiktoken", config.tokenizer_type == "tiktoken", "tiktoken_style"),
        ("enable_rampup_batch_size=true", config.enable_rampup_batch_size, with_prefix("per_device_batch_size_")),
        ("enable_rampup_batch_size=true", config.enable_rampup_batch_size, "global_rampup_samples"),
        ("dataset_type=olmo_grain", tokens, "olmo_train_files olmo_eval_files"),
        ("token files", tokens or mixture_json, "token_order"),
        ("dataset_type=olmo_grain", tokens, "olmo_index_path olmo_apply_ngram_filter olmo_max_target_sequence_length"),
        ("dataset_type=olmo_grain or perplexity sets", tokens or sets or mixture_json or named, "olmo_token_dtype"),
        ("olmo_index_path", bool(config.olmo_index_path), "olmo_path_remap_from olmo_path_remap_to"),
        ("the n-gram filter", config.filtered, "olmo_ngram_min_period olmo_ngram_max_period olmo_ngram_max_count"),
        ("the n-gram filter", config.filtered, "loss_divisor"),
        ("the n-gram filter or experts", config.filtered or moe, "olmo_data_parallel_ranks"),
        ("olmo_ppl_eval_interval", sets, "olmo_ppl_eval_files olmo_ppl_eval_on_finish olmo_ppl_eval_boundaries"),
        ("olmo_ppl_eval_interval", sets, "olmo_ppl_eval_drop_last_batch"),
        ("an evaluation", sets or named or held_out, "eval_per_device_batch_size"),
        ("eval_sets", bool(config.eval_sets), "eval_position_bounds"),
        ("eval_tasks", bool(config.eval_tasks), "eval_num_fewshot"),
        ("text, EMO's pools or perplexity sets", not tokens or pools or sets or named or config.packed, "eos_token_id"),
        ("text", named or (not tokens and (tokenized or not text)), "add_bos bos_token_id"),
        ("enable_wandb=true", config.enable_wandb, "wandb_project_name wandb_run_name"),
        ("a tiled loss", config.num_vocab_tiling != 1, "vocab_tiling_seq_major"),
        ("text or synthetic data", not tokens, "packing max_segments_per_seq"),
        ("data from files", text or tokens, "num_epoch enable_data_shuffling skip_batches restart_data"),
        ("packing=true", config.packing, "max_segments_per_seq"),
        ("another tokenizer_type", config.tokenizer_type != "bytes", "tokenizer_path"),
        ("eval_interval", config.eval_interval > 0, "eval_start_step"),
        ("eval_interval", held_out, "eval_steps"),
        ("eval_steps", held_out and config.eval_steps > 0, "eval_global_batch_size"),
        ("eval_interval", config.eval_interval > 0, "grain_eval_files olmo_eval_files"),
        ("eval_interval or eval_sets", config.eval_interval > 0 or named, "eval_data_columns"),
        (
            "held-out data, as sets and tasks are scored whole",
            fraction or config.has_held_out or tfds or not named,
            "eval_steps",
        ),
        ("eval_interval", config.eval_interval > 0, "hf_eval_files hf_eval_split eval_dataset_name eval_split"),
        *config.of_all_parts("needs"),
        ("mtp_num_layers", config.mtp_num_layers > 0, "mtp_loss_scaling_factor mtp_norm_main_hidden_state"),
        ("distill_teacher_path", bool(config.distill_teacher_path), f"{with_prefix('distill_')} teacher_overrides"),
        ("use_qk_clip=true", config.use_qk_clip, "qk_clip_threshold"),
        ("num_experts above 1", moe, "megablox sparse_matmul router_z_loss_weight olmoe3_router_metrics"),
        ("dense layers", config.has_dense_layers, "feed_forward_type"),
        ("num_experts above 1", moe, "load_balance_loss_weight load_balance_form load_balance_group_seqs"),
        ("num_experts above 1", moe, "balancing_recipe router_metrics_group_seqs load_balance_counts"),
        ("load_balance_loss_weight", config.load_balance_loss_weight > 0, "load_balance_counts"),
        ("load_balance_counts=this_step", not config.balances_by_previous_step, "load_balance_group_seqs"),
        ("num_experts above 1", moe, "use_tokamax_gmm"),
        ("expert parallelism", config.asks_for("expert"), "use_ragged_all_to_all"),
        (
            "a routed_bias on the choice",
            config.routed_bias and config.routed_bias_form == "choice",
            "routed_bias_update_rate",
        ),
        ("emo_max_document_expert_pool", pools, "emo_eval_document_expert_pool emo_eos_rule"),
        ("token files", tokens, "emo_eos_rule"),
        ("use_random_routing=false", not config.use_random_routing, "emo_min_document_expert_pool"),
        (
            "more steps",
            config.olmo_ppl_eval_interval <= config.steps or config.olmo_ppl_eval_on_finish or annealing,
            "olmo_ppl_eval_interval",
        ),
        ("init_std", config.init_std is not None, "init_cutoff"),
        ("logits_via_embedding=true", config.logits_via_embedding, "normalize_embedding_logits"),
        ("remat_policy=custom", config.remat_policy == "custom", " ".join(RematKeys.model_fields)),
        ("opt_type=schedule_free_adamw", schedule_free, with_prefix("schedule_free_")),
        ("opt_type=muon", muon, f"{with_prefix('muon_')} use_normuon use_muonh"),
        ("use_normuon=true", config.use_normuon and muon, "normuon_beta2"),
        ("use_muonh=false", not config.use_muonh, "muon_weight_decay muon_consistent_rms"),
        ("opt_type=adamw or muon", muon or config.opt_type in ("adamw", "adam_pax"), "cautious_weight_decay"),
        ("weight_dtype=bfloat16", config.weight_dtype == "bfloat16", "param_update_stochastic_rounding"),
        ("another opt_type", not schedule_free or config.enable_diloco, "param_update_stochastic_rounding"),
        ("num_experts above 1", moe, "muon_include_routers"),
        ("another opt_type", config.opt_type != "sgd", f"{with_prefix('adam')} mu_dtype"),
        ("another opt_type", config.opt_type != "adam_pax", "mu_dtype"),
        ("another opt_type", not schedule_free, f"mu_dtype lr_schedule_first_step {with_prefix('wsd_')}"),
        ("another opt_type", not schedule_free, "learning_rate_final_fraction"),
        ("another opt_type", not schedule_free or config.lr_schedule_type == "constant", "lr_schedule_type"),
        ("skip_step_on_spikes=true", config.skip_step_on_spikes, "skip_step_interval skip_step_scaling_factor"),
        ("rewind_on_spikes=true", config.rewind_on_spikes, f"max_rewinds {with_prefix('spike_')}"),
        ("context parallelism", config.asks_for("context"), with_prefix("context_parallel_")),
        (
            "pipeline parallelism",
            config.asks_for("pipeline"),
            f"{with_prefix('num_pipeline_')} pipeline_parallel_layers",
        ),
        ("pipeline parallelism", config.asks_for("pipeline"), "num_layers_per_pipeline_stage"),
        ("quantization=int8, fp8 or fp8_full", config.quantization in ("int8", "fp8", "fp8_full"), calibrations),
        ("enable_diloco=true", replicas, with_prefix("diloco_")),
        ("enable_streaming_diloco=true", streaming, "num_diloco_fragments use_sequential_layers"),
        ("enable_streaming_diloco=true", streaming, "num_communication_overlapping_steps"),
        ("enable_streaming_diloco=true", streaming, "communication_overlapping_alpha"),
        ("lr_schedule_type=wsd", wsd, "wsd_decay_steps_fraction wsd_decay_steps wsd_decay_tokens"),
        ("lr_schedule_type=wsd", wsd or annealing, "wsd_decay_style"),
        ("sa_use_fused_bwd_kernel=false", not config.sa_use_fused_bwd_kernel, "sa_block_q_dq sa_block_kv_dq"),
        ("a schedule that decays", config.lr_schedule_type != "constant", "learning_rate_final_fraction"),
        ("warmup_steps=auto", config.warmup_steps is None, "warmup_steps_fraction"),
        ("wsd_decay_steps=auto", config.wsd_decay_steps is None, "wsd_decay_steps_fraction"),
        ("profiler=xplane", bool(config.profiler), "profiler_steps skip_first_n_steps_for_profiler"),
        ("profiler=xplane", bool(config.profiler), "profile_periodically_period"),
        ("enable_checkpointing=true", config.enable_checkpointing, "checkpoint_period max_num_checkpoints_to_keep"),
        ("enable_checkpointing=true", config.enable_checkpointing, "async_checkpointing_timeout_secs"),
        ("enable_checkpointing=true", config.enable_checkpointing, "stop_on_replica_mismatch"),
        ("max_num_checkpoints_to_keep", bool(config.max_num_checkpoints_to_keep), "keep_checkpoint_period"),
        ("another decode_sampling_strategy", strategy != "greedy", "decode_sampling_temperature"),
        ("decode_sampling_strategy=topk", strategy == "topk", "decode_sampling_top_k"),
        ("decode_sampling_strategy=nucleus", strategy == "nucleus", "decode_sampling_nucleus_p"),
    ]
    missing = {key: need for need, met, keys in reversed(needs) if not met for key in keys.split()}
    return [f"{key} (needs {missing[key]})" for key in changed if key in missing]
