# The keys of MaxText 0.2.7 that are not in base.yml, and older ones that its published recipes still use, under the
# reason that the user is given.
# no_effect: any value is accepted, and one notice names the key.
# refused: an error, unless the value is the one after "=" (or empty), which asks for nothing.
# refused_with: refused when the setting that it is listed under is on, and otherwise without effect.

no_effect:
  SIGTERM always saves: >
    enable_autocheckpoint
  padding is never routed: >
    moe_exclude_padding_from_routing
  logits, routers and softmaxes are always float32: >
    cast_logits_to_fp32 ce_bf16_logits_residual float32_gate_logits float32_logits float32_qk_product float32_weight_sum
    gate_matmul_precision quantize_router_proj
  for data sets that are not read: >
    blend_cache_dir blend_index_dir eval_audio_column eval_image_column max_corpus_chars mmap_npy_split
    packing_max_segments_per_sample train_audio_column train_image_column
  cloud bookkeeping: >
    dump_hlo_gcs_dir dump_jaxpr_gcs_dir enable_checkpoint_cloud_logger enable_gcp_goodput_metrics
    enable_gcp_step_deviation_metrics enable_goodput_recording enable_pathways_goodput enable_rolling_window_goodput
    gcs_debug_path gcs_metrics goodput_job_name goodput_upload_interval_seconds heartbeat_reporting_interval_in_seconds
    managed_mldiagnostics managed_mldiagnostics_dir managed_mldiagnostics_metric_only_run
    managed_mldiagnostics_on_demand_profiling managed_mldiagnostics_region managed_mldiagnostics_run_group
    managed_mldiagnostics_storage_path monitor_goodput monitor_step_time_deviation prometheus_port
    report_heartbeat_metric_for_gcp_monitoring report_performance_metric_for_gcp_monitoring rolling_windows_seconds
    save_config_to_gcs step_deviation_interval_seconds use_vertex_tensorboard vertex_tensorboard_project
    vertex_tensorboard_region
  sharding follows from the ici_ and dcn_ keys: >
    fsdp_shard_on_exp
    cast_grads_after_all_reduce check_vma context_sharding custom_mesh custom_mesh_and_rule
    custom_mesh_and_rule_for_eval data_sharding debug_sharding defer_norm_grad_allreduce defer_small_all_reduces
    dense_fsdp_use_two_stage_all_gather dense_grad_reduce dense_weight_grad_in_kernel_order gather_scanned_kernels_once
    input_data_sharding_logical_axes lm_head_fsdp_as_vocab_tp lm_head_weight_grad_in_kernel_order logical_axis_rules
    logical_axis_rules_for_eval mesh_axes moe_dispatch_no_expert_sharding optimize_mesh_for_tpu_v6e
    override_logical_axis_rules pipeline_fsdp_ag_once prefetch_fsdp_defer_grad_reduce_scatter
    prefetch_fsdp_two_stage_dcn prefetch_fsdp_weights query_proj_kernel_gather_once remove_size_one_mesh_axis_from_type
    save_fsdp_gathered_weights shard_mode sharding_strategy sharding_tolerance shardy ulysses_context_sharding
    use_2d_fsdp_sharding vocab_tiling_ag_once
  tuning of a kernel, reader or checkpoint format that is not used: >
    attention_out block_state_before_run_start checkpoint_storage_concurrent_gb
    checkpoint_storage_device_host_concurrent_gb checkpoint_storage_target_data_file_size_bytes
    checkpoint_storage_use_ocdbt checkpoint_storage_use_zarr3 context_parallel_attention_load_balance
    context_parallel_attention_load_balance_hoist_ids context_parallel_attention_load_balance_order
    context_parallel_reorder_strategy cost_estimate_flops_bwd cost_estimate_flops_fwd decoder_layer_input_unalias
    dq_reduction_steps enable_orbax_v1 enable_padding_causal_mask enable_pipeline_stage_profiling
    enable_single_replica_ckpt_restoring enable_tpu_profiling_options eval_cache_prefill_in_background
    eval_local_sa_block_kv eval_local_sa_block_kv_compute eval_local_sa_block_q eval_local_sa_k_layout
    eval_local_sa_q_layout eval_local_sa_v_layout eval_sa_block_kv eval_sa_block_kv_compute eval_sa_block_q
    eval_sa_k_layout eval_sa_q_layout eval_sa_v_layout eval_wi_tile_fwd_batch_seq eval_wi_tile_fwd_embed_dim
    eval_wi_tile_fwd_mlp_dim eval_wo_tile_fwd_batch_seq eval_wo_tile_fwd_embed_dim eval_wo_tile_fwd_mlp_dim
    expert_replica_max_send expert_replicas_per_device force_q_layout force_unroll fused_mlp fused_out_early_dw_rs
    fused_qkv gdn gdn_chunk_inverse gdn_cp_mode gdn_cp_state gdn_gated_norm_layout gdn_in_proj_kernel_order
    gdn_mamba_block_size gdn_out_proj_token_minor gdn_pin_in_proj_output_layout gdn_states gdn_two_pass_bf16
    generate_padding_batch_eval generate_padding_batch_train grain_data_source_max_workers grain_index_storage_option
    grain_num_threads grain_num_threads_eval grain_per_worker_buffer_size grain_per_worker_buffer_size_eval
    grain_prefetch_buffer_size grain_prefetch_buffer_size_eval grain_ram_budget_mb grain_shuffle_buffer_size
    grain_use_elastic_iterator hide_profiler_step_metric jax_profiler_port kda_compute_dtype kda_kernel
    kda_max_num_segments kda_tokamax_implementation kda_tokamax_remat_safe kv_proj local_context_parallel_strategy
    local_sa_block_kv local_sa_block_kv_compute local_sa_block_kv_dkv local_sa_block_kv_dkv_compute local_sa_block_kv_dq
    local_sa_block_q local_sa_block_q_dkv local_sa_block_q_dq local_sa_fuse_reciprocal local_sa_k_layout
    local_sa_q_layout local_sa_use_base2_exp local_sa_use_fused_bwd_kernel local_sa_v_layout local_use_splash_scheduler
    log_step_diagnostics max_inflight_computations max_position_embeddings merge_gating_gmm moe_3d_dlhs_partial_sum
    moe_accumulate_chunk_wgrad moe_accumulate_wi_dlhs moe_bwd_prequant_before_unsort moe_chunk_barrier
    moe_combine_bwd_direct_qarray moe_dropless_buffer_factor moe_dropless_fallback moe_ep_all_gather_sparse_core_id
    moe_fallback_topk_capacity moe_flat_fsdp_weights moe_fold_expert_scale_into_wo moe_fsdp_all_gather_sparse_core_id
    moe_fsdp_use_two_stage_all_gather moe_fused_gmm3d_dgrad_bucket_rows moe_fused_gmm3d_dgrad_tile_k
    moe_fused_gmm3d_dgrad_tile_n moe_fused_gmm3d_dgrad_tile_rows moe_fused_gmm3d_dw_tile_k moe_fused_gmm3d_dx_tile_k
    moe_fused_gmm3d_dx_tile_m moe_fused_gmm3d_dx_tile_n moe_fused_gmm3d_early_dwo_rs moe_fused_gmm3d_exact_topk_combine
    moe_fused_gmm3d_exact_topk_out_2d moe_fused_gmm3d_fused_quant_relayout moe_fused_gmm3d_gate_tile_k
    moe_fused_gmm3d_gate_tile_m moe_fused_gmm3d_gmm_combine moe_fused_gmm3d_inv_perm_combine
    moe_fused_gmm3d_overlap_dcoeffs_scatter moe_fused_gmm3d_prequant_dy moe_fused_gmm3d_relayout_x_2d_to_3d
    moe_fused_gmm3d_sc_routed_gather moe_fused_gmm3d_split_dw_gate moe_fused_gmm3d_split_gate_bwd
    moe_fused_gmm3d_wgrad_schedule_mode moe_gmm_v2_dlhs_transpose_rhs moe_gmm_v2_tail_chunks moe_mlp_tp_size moe_mlpwi_0
    moe_mlpwi_1 moe_mlpwo moe_packed_routing_maps moe_packed_routing_sort moe_pin_sparse_core_all_gathers
    moe_pin_sparse_core_ep_all_gathers moe_pin_sparse_core_fsdp_all_gathers
    moe_pin_sparse_core_fsdp_all_gathers_fwd_only moe_ring_pipeline_mode moe_roe_packed_routing_gather moe_routed_output
    moe_routing_index_math moe_routing_maps moe_sc_gather_reduce moe_tc_combine moe_tc_combine_block_tokens
    moe_tc_combine_col_chunks moe_tc_combine_expert_chunks moe_tc_permute moe_tc_permute_block_tokens
    moe_tc_permute_col_chunks moe_tc_permute_expert_chunks moe_tc_ragged_3d_dispatch moe_tc_ragged_3d_gmm
    moe_tc_ragged_flatten_block_size moe_tc_ragged_gather_block_size moe_tc_ragged_mask_padding
    moe_tc_ragged_reduce_block_size moe_tc_ragged_sort moe_tc_ragged_weights_on_activation moe_tc_routing_checkpoint
    moe_tc_routing_offload_free moe_tc_window_routing moe_topk_before_ep_all_gather moe_unsliced_prefused_wi
    moe_use_direct_token_gather moe_use_fused_gmm3d moe_weight_quantization_granularity moe_wi_ag_latency_ns
    moe_wo_fsdp_on_mlp moe_x_sorted mtp_reuse_input_embedding muon_type muon_use_all_to_all num_moe_emb_chunks
    num_moe_token_chunks param_scan_axis pipeline_bsw_in_compute_dtype pipeline_bsw_no_carry pipeline_bsw_phase_split
    pipeline_delay_activation_forwarding pipeline_fsdp_ag_per_repeat pipeline_unreduced_weight_grads prefuse_moe_weights
    prng_impl profile_cleanly profile_power_events pure_nnx quantization_local_shard_count ragged_block_size
    ragged_gather_cost_estimate_bytes_accessed ragged_gather_cost_estimate_flops ragged_gather_fallback
    ragged_gather_reduce_cost_estimate_bytes_accessed ragged_gather_reduce_cost_estimate_flops
    ragged_gather_reduce_fallback ragged_sort_use_single_sparsecore ragged_unsort_spread_masked_indices
    replicate_quant_scale ring_of_experts_row_major_reduce_scatter rope_direct_position_freqs rope_dot_pairwise
    rope_pairwise router_topk_matmul_vjp sa_bwd_dkv_megacore sa_bwd_vmem_dkv_gqa sa_compact_residuals
    sa_context_split_device_heads sa_diag_band_skip sa_dkv_reuse_scaled_q sa_dq_transposed sa_fuse_reciprocal
    sa_gqa_head_stacking sa_num_stacked_q_heads sa_q_prescaled_log2e sa_qk_diag_grid sa_qk_diag_skip sa_sv_diag_skip
    sa_use_base2_exp safetensors_dynamic_streaming scan_layers_per_stage scan_pipeline_iterations scan_pipeline_repeats
    scan_remat_prevent_cse set_remat_policy_on_layers_per_stage set_remat_policy_on_pipeline_iterations
    shard_embed_moe_on_fsdp shard_exp_on_fsdp te_moe_disable_cudnn_gmm_fusion tie_lm_head_cotangents
    tpu_num_chips_to_profile_per_task tpu_num_sparse_core_tiles_to_trace tpu_num_sparse_cores_to_trace
    tile_batch_seq tile_embed_dim tile_mlp_dim
    train_interleave_cycle_length train_shard_in_read ulysses_pin_row_major_layout ulysses_qkv use_custom_sort_vjp
    use_fused_out_kernel use_fused_qkv_kernel use_gmm_v2 use_gmm_v2_heuristic_tiling use_iota_embed use_jax_splash
    use_max_logit_estimate use_ragged_sort use_ring_of_experts use_splash_scheduler use_tokamax_gdn use_tokamax_splash
    warm_eval_input_reshard_before_run_start warm_input_reshard_before_run_start warmup_programs_in_init
    warmup_skip_train_dropless wi_tile_dlhs_batch_seq wi_tile_dlhs_embed_dim wi_tile_dlhs_mlp_dim wi_tile_drhs_batch_seq
    wi_tile_drhs_embed_dim wi_tile_drhs_mlp_dim wi_tile_fwd_batch_seq wi_tile_fwd_embed_dim wi_tile_fwd_mlp_dim
    wo_tile_dlhs_batch_seq wo_tile_dlhs_embed_dim wo_tile_dlhs_mlp_dim wo_tile_drhs_batch_seq wo_tile_drhs_embed_dim
    wo_tile_drhs_mlp_dim wo_tile_fwd_batch_seq wo_tile_fwd_embed_dim wo_tile_fwd_mlp_dim
    xprof_e2e_enable_fw_power_level_event xprof_e2e_enable_fw_thermal_event xprof_e2e_enable_fw_throttle_event
    xprof_tpu_power_trace_level
  for a feature that is off: >
    activation_dropout_for_audio activation_function_for_audio ar_cache_axis_order async_scheduling
    attention_dropout_for_audio attention_for_vit attn_module_name audio_decoder_block audio_decoder_seed
    audio_decoder_stop_check_interval audio_max_mel_frames audio_output_path audio_path audio_placeholder
    autoregressive_decode_assert batch_split_factor block_diffusion_canvas_policy block_diffusion_logit_alignment
    block_diffusion_mask_id block_diffusion_min_noise causal_block_size
    compute_axis_order constant_bound_config conv_chunksize_for_audio conv_stride_for_vit
    convert_checkpoint_if_possible csa_qk_head_chunk_size csa_teacher_two_pass d_model_for_audio data_template_path
    dcn_bandwidth_burst dcn_bandwidth_interface dcn_bandwidth_latency debug_converter deepstack_visual_indexes_for_vit
    default_prompt distill_student_weights_share_map distill_weights_copy_map
    downsample_hidden_size_for_audio ds41_candidate_block_size ds41_candidate_source_layer ds41_candidate_topk_blocks
    ds41_compressed_rope_yarn ds41_engram_compressed_vocab_size ds41_engram_head_dim ds41_engram_max_ngram_size
    ds41_engram_n_heads ds41_engram_pad_id ds41_engram_vocab_size ds41_hc_eps ds41_hc_sinkhorn_iters dtype_mm
    dump_hlo_delete_local_after dump_hlo_local_dir dump_hlo_local_module_name dump_hlo_module_name dump_hlo_upload_all
    dump_hlo_xla_flags dump_jaxpr_delete_local_after dump_jaxpr_local_dir dump_step elastic_backup_kind
    elastic_global_batch_size_mode elastic_hbm_budget_fraction elastic_max_per_device_batch_size elastic_max_retries
    elastic_min_slice_count elastic_nominal_per_device_batch_size elastic_simulate_job_devices elastic_snapshot_interval
    elastic_timeout_seconds enable_dp_attention enable_dropout enable_expert_parallel enable_llm_inference_pool
    enable_model_warmup enable_prefix_caching encoder_attention_heads_for_audio
    encoder_ffn_dim_for_audio encoder_layers_for_audio engram engram_head_dim engram_kernel_size engram_max_ngram_size
    engram_num_heads engram_seed engram_vocab_bases first_phase_ragged_buffer_factor formatting_func_kwargs
    formatting_func_path free_kv_cache_during_weight_sync freeze_audio_encoder_params freeze_vision_encoder_params
    fuse_expert_scales generate_slice hbm_utilization_vllm
    hidden_size_for_vit image_path image_placeholder image_size_for_vit
    inference_benchmark_test inference_metadata_file
    inference_microbenchmark_log_file_path inference_microbenchmark_loop_iters inference_microbenchmark_num_samples
    inference_microbenchmark_prefill_lengths inference_microbenchmark_stages inference_server intermediate_size_for_vit
    kv_cache_buffer kv_quant_axis kv_quant_dtype kv_tp_size lineage_diag_band_skip
    lineage_dq_reduction_steps lineage_expert_permutation lineage_quantization load_from_prefill_dir
    local_checkpoint_directory local_checkpoint_period log_required_ragged_buffer_factor log_weight_sync_time
    logits_proj_bwd_quant_calibration_method logits_proj_quant_calibration_method lti_layer_indices
    lti_use_general_linear_map max_num_batched_tokens max_num_images_per_example
    max_num_seqs max_prefill_predict_length max_sample_len_for_audio max_source_positions_for_audio
    max_timescale_for_audio mhc_pallas_kernel_bwd_block_size mhc_pallas_kernel_bwd_feature_block_size
    mhc_pallas_kernel_fwd_block_size ming_audio_chunk_size ming_norm_audio_embeds ming_talker_aggregator_hidden_size
    ming_talker_aggregator_mlp_ratio ming_talker_aggregator_num_heads ming_talker_aggregator_num_layers
    ming_talker_cfg_strength ming_talker_cfm_steps ming_talker_dit_hidden_size ming_talker_dit_mlp_ratio
    ming_talker_dit_num_heads ming_talker_dit_num_layers ming_talker_history_patch_size ming_talker_ip_name
    ming_talker_language ming_talker_latent_dim ming_talker_max_fragment_length ming_talker_min_steps
    ming_talker_patch_size ming_talker_sigma ming_talker_speaker_dim ming_talker_stop_threshold ming_talker_temperature
    ming_vae_hidden_size ming_vae_hop_length ming_vae_mlp_dim ming_vae_num_heads ming_vae_num_kv_heads
    ming_vae_num_layers ming_vae_patch_size ming_vae_rms_norm_eps ming_vae_rope_theta ming_vae_sample_rate
    ming_vae_sliding_window mllog_file moba_chunk_size moba_topk mrope_section mtc_data_parallelism multi_sampling
    multi_tier_checkpointing_backup_interval_minutes multi_tier_checkpointing_backup_interval_steps n_window_for_audio
    n_window_infer_for_audio num_attention_heads_for_vit num_channels_for_vit
    num_conv_layers_for_audio num_hidden_layers_for_vit num_mel_bins_for_audio num_position_embeddings_for_vit
    out_hidden_size_for_vit output_dim_for_audio patch_size_for_vit
    pixel_shuffle_ratio_for_vit
    posemb_type_for_vit position_id_per_seconds prefill_cache_axis_order prefill_cache_dir prefill_chunk_size
    prefill_slice prefix_caching_dram_byte prefix_caching_hbm_byte projector_dropout_for_vit projector_input_dim_for_vit
    projector_output_dim_for_vit qsa_attention_kernel qsa_indexer_mask
    qwix_bwd_weight_grad_tile_count qwix_multipass_tile_size remat_policy_for_vit replicator_backup_interval_minutes
    reshape_q retry_dropless_first_steps return_log_prob ring_scan_unroll rollout_backend rollout_fp8_moe
    rollout_tensor_parallelism rollout_weight_dtype rope_theta_for_vit scale_embedding_for_audio
    spatial_merge_size_for_vit
    stack_prefill_result_cache standalone_checkpointer_drop_page_cache_before_restore
    standalone_checkpointer_enable_restore_in_loop standalone_checkpointer_per_step_interval
    standalone_checkpointer_start_from_checkpoint stop_strings
    swap_space_vllm_gb synthetic_image_height_range synthetic_image_width_range synthetic_num_images_per_example_range
    system_prompt te_ep_overflow_check_every_n_steps te_mhc te_moe_dispatch_remat_location
    te_moe_quantize_before_fsdp_all_gather temporal_patch_size_for_vit tile_size_for_vit
    use_audio_in_video use_chunked_prefill use_csa_streamindex_kernel use_csa_vmap_selection_mask
    use_gather_mosaic_kernel use_lineage use_mhc_pallas_kernel use_ragged_attention use_raiden_ffi
    use_standalone_converter use_te_grouped_gemm use_tunix_gradient_accumulation use_weight_converter use_weight_planner
    video_max_grid_h video_max_grid_t video_max_grid_w video_path video_placeholder vision_connector_activation
    vision_connector_hidden_size vision_connector_num_layers vision_connector_use_bias vision_encoder_block
    vision_output_dim_for_vit vision_output_length vision_projector_type vllm_additional_config vllm_block_size
    vllm_hf_config_path vllm_hf_overrides vllm_load_format weight_sparsity_start_step weight_sparsity_update_step
    weight_sync_debug weight_sync_manifest_check
  query_proj, key_proj and value_proj say what latent attention keeps: >
    kv_wa_proj mla_kv mla_q query_wa_proj
  latent attention and experts have one schedule here: >
    mla_naive_kvcache mla_qk_head_chunk_size use_batch_split_schedule use_mla_absorbed_mqa use_sliced_mla_proj
  multi-token prediction is quantized with the other layers: >
    quantize_mtp
  int8 and fp8 always use qwix: >
    use_qwix_quantization
  a Megatron index gives the documents' boundaries: >
    mmap_eod_id mmap_split_sentences
  every host writes its own trace: >
    upload_all_profiler_results

refused:
  a token on the command line ends up in logs; export HF_TOKEN: >
    hf_access_token
  a non-finite loss always stops the run: >
    abort_on_inf_loss=true abort_on_nan_loss=true skip_step_on_nan=false
  this way of reading data is not supported: >
    data_replica_index=0 eod_mask_loss=false expansion_factor_real_data=-1.0 grain_packing_type=first_fit
    num_data_replicas_per_process=1 reset_attention_mask=true sa_ignore_segment_ids=false
    tokenizer_trust_remote_code=false use_stream_chunking
  this kind of quantization is not supported: >
    checkpoint_is_quantized=false experimental_sa_quant_k_fp8=false experimental_sa_quant_q_fp8=false fp8_moe=false
    fp8_moe_fake_quant=false jax_mx_gradient_mode quantize_kvcache=false sa_bwd_fp8_dov=false sa_bwd_fp8_ds=false
    sa_context_device_fp8=false sa_context_offload_fp8=false sa_fwd_pv_fp8=false save_quantized_params_path
    use_manual_quantization=false weight_sparsity_m weight_sparsity_n
  this mesh axis is not supported; see context and tensor_sequence: >
    dcn_autoregressive_parallelism=1 dcn_context_autoregressive_parallelism=1 dcn_context_usp_ulysses_parallelism=1
    dcn_sequence_parallelism=1 ici_autoregressive_parallelism=1 ici_context_autoregressive_parallelism=1
    ici_context_usp_ulysses_parallelism=1 ici_sequence_parallelism=1
  LoRA has the keys lora_rank, lora_alpha and lora_module_path, and loads adapters only with their run: >
    hf_lora_adapter_path lora lora_input_adapters_path
  this way of training is not supported: >
    activations_in_float32=false dense_init_scale=1.0 dpo dropout_rate=0.0
    model_call_mode
    target_eval_loss=0.0 training_objective=causal_lm use_audio=false use_chat_template=false
    use_dpo=false use_grpo use_multimodal=false
  this form of routing or of experts is not supported: >
    eval_ragged_buffer_factor=-1.0 kda_gate_lower_bound=-5.0
    kda_lower_bound=-5.0 log_moe_bias_norms=false moe_expert_input_dim=-1 moe_intermediate_size
    moe_log_max_load_ratio=false moe_quantize_combine_bwd_method moe_quantize_combine_fwd_method
    moe_quantize_dispatch_bwd_method moe_quantize_dispatch_fwd_method moe_quantize_token_all_gather=false
    moe_router_input_dim=-1 moe_use_megatron_seq_aux_loss=false num_shared_experts
    ragged_buffer_factor=-1.0 return_routed_experts=false routed_expert_hidden_size=0 shared_intermediate_size
    short_conv_kernel_size=4 te_gmm_quantization te_moe_block=false
  this way of running or saving is not supported: >
    checkpoint_conversion_fn checkpoint_todelete_full_path checkpoint_todelete_subdir
    colocated_python_checkpointing=false colocated_python_data_input=false dcn_bandwidth_limit dump_hlo=false
    dump_jaxpr=false elastic_enabled=false enable_continuous_checkpointing=false enable_continuous_profiling=false
    enable_emergency_checkpoint=false enable_jax_profiler=false enable_mllog=false enable_multi_tier_checkpointing=false
    enable_single_controller=false internal_compile=false internal_compile_num_devices=-1 jax_debug_log_modules
    load_checkpoint_only_once=false max_checkify=false parameter_memory_host_offload=false
    source_checkpoint_layout=orbax subslice_shape use_replicator_service=false write_estimator_result=false
  it is derived; set the base_ or per_device_ key, or base_output_directory, that it comes from: >
    checkpoint_dir dcn_parallelism emb_dim global_batch_size_to_eval_on global_batch_size_to_load
    global_batch_size_to_load_eval global_batch_size_to_load_increment global_batch_size_to_load_start
    global_batch_size_to_train_on ici_parallelism logical_global_batch_size_to_load
    logical_global_batch_size_to_train_on metrics_dir micro_batch_size_to_eval_on micro_batch_size_to_train_on mlp_dim
    moe_mlp_dim num_decoder_layers num_diloco_replicas num_kv_heads num_query_heads num_target_devices
    padded_base_moe_mlp_dim rampup_end_step rampup_samples_per_increment_to_load tensorboard_dir tensors_on_device
    tensors_to_offload using_pipeline_parallelism
  this model feature is not supported: >
    attention_output_dim=-1 attn_res_block_size=12
    ds41_engram_layers ds41_index_source_layers ds41_kv_source_layers engram_layers full_attn_layers
    moba=false
    qk_norm_with_scale=true rope_min_timescale=1
    trainable_position_size=-1
    use_m3_model=false use_mrope=false use_untrainable_positional_embedding=false

refused_with:
  use_indexer: >
    indexer_approx_top_k_recall=0.95 indexer_cutoff_threshold=remat indexer_mask_exact_topk=true
    indexer_use_approx_top_k=false
  use_index_share: >
    prune_shared_indexers=true
  decoder_block=deepseek4: >
    enable_mhc_lite=false
  attention_type=mla: >
    rope_interleave=true
  delta_type=gdn: >
    gdn_fp8_projections=false inhomogeneous_layer_cycle_interval=4 use_qk_norm_in_gdn=true
  mtp_num_layers: >
    mtp_eval_target_module=0
  distill_teacher_path: >
    distill_alpha_end distill_alpha_schedule=constant distill_beta=0.0 distill_beta_end distill_beta_schedule=constant
    distill_feature_loss_type=cosine distill_layer_indices distill_temperature_end distill_temperature_schedule=constant
    learn_to_init_mode=false offline_data_dir student_overrides student_params_to_update
  use_v_norm: >
    v_norm_with_scale=false
  opt_type=muon: >
    muon_per_head_qkv=false
  enable_streaming_diloco: >
    diloco_bucketize_non_scanned=false
  quantization: >
    drhs_grad_quantization_calibration_method quant_cfg_path quantize_logits_proj=false
    qwix_disable_channelwise_axes=false qwix_dlhs_multipass_mode qwix_drhs_multipass_mode qwix_multipass_mode
    sa_qproj_bwd_bf16=false unquantized_modules weight_block_size
