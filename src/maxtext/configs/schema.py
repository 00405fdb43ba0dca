"""Gives the type of every key. Defaults and meanings are in configs/base.yml.

Keys are flat: `Config` inherits every group, and a part of the trainer asks only for the group that it reads.
The keys of a kind of layer are in its folder of layers/.
"""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import PydanticCustomError

from maxtext.configs.fields import (
    Auto,
    Count,
    Decay,
    Fraction,
    Group,
    Integer,
    Name,
    Natural,
    NonNegative,
    Paths,
    Positive,
    Seed,
    Tokens,
    TokensOrZero,
)
from maxtext.layers.block_sparse_attention.keys import BlockSparseKeys
from maxtext.layers.compressed_attention.keys import CompressedKeys
from maxtext.layers.delta_rule.keys import DeltaKeys
from maxtext.layers.gated_residual.keys import GatedResidualKeys
from maxtext.layers.hyper_connections.keys import MhcKeys
from maxtext.layers.kv_sharing.keys import KvSharingKeys
from maxtext.layers.mamba.keys import MambaKeys
from maxtext.layers.moe.keys import ExpertKeys, Routing
from maxtext.layers.ngram.keys import NgramKeys
from maxtext.layers.per_layer_embedding.keys import PerLayerEmbeddingKeys
from maxtext.layers.sparse_attention.keys import IndexerKeys, IndexerLossKeys
from maxtext.storage.paths import resolve_parents, user_path

Dtype = Literal["bfloat16", "float32"]
TensorPlacement = Literal["remat", "device", "offload"]
Tile = Annotated[Count, Field(multiple_of=128)]
TileLayout = Literal["head_dim_minor", "seq_minor"]
Library = Literal["maxtext", "olmo_core", "huggingface"]


class Plugins(Group):
    plugins: tuple[str, ...]
    plugin_options: dict[str, Any]


class Run(Plugins):
    run_name: Annotated[str, Field(max_length=200)]
    base_output_directory: str
    steps: Count
    conventions: Library
    hardware: Literal["auto", "cpu", "gpu", "gpu_multiprocess", "tpu"]
    skip_jax_distributed_system: bool
    jax_distributed_initialization_timeout: Count
    jax_distributed_heartbeat_timeout: Count
    hung_step_timeout: Natural
    keep_run_records: bool
    metrics_file: str
    enable_tensorboard: bool
    enable_wandb: bool
    wandb_project_name: str
    wandb_run_name: str
    metric_writers: tuple[Name, ...]
    record_internal_nn_metrics: bool
    log_period: Count
    log_config: bool
    jax_cache_dir: str
    profiler: Literal["", "xplane"]
    skip_first_n_steps_for_profiler: Natural
    profiler_steps: Count
    profile_periodically_period: Integer

    @property
    def run_directory(self) -> Path:
        return resolve_parents(user_path(self.base_output_directory or "maxtext_output") / self.run_name).absolute()

    @property
    def checkpoint_dir(self) -> Path:
        return self.run_directory / "checkpoints"

    @property
    def positions_dir(self) -> Path:
        return self.run_directory / "data_positions"

    @property
    def tensorboard_dir(self) -> Path:
        return self.run_directory / "tensorboard"


class Architecture(
    CompressedKeys,
    MhcKeys,
    BlockSparseKeys,
    DeltaKeys,
    MambaKeys,
    ExpertKeys,
    KvSharingKeys,
    PerLayerEmbeddingKeys,
    GatedResidualKeys,
    NgramKeys,
    IndexerKeys,
):
    """Holds the keys that a named model fixes."""

    decoder_block: str
    vocab_size: Count
    logits_via_embedding: bool
    normalize_embedding_logits: bool
    scale_embedding: bool
    final_logits_soft_cap: NonNegative | None
    normalization_layer_epsilon: Positive
    norm_gain_offset: float
    use_pre_norm: bool
    use_post_attn_norm: bool
    use_post_ffw_norm: bool
    use_embedding_norm: bool
    use_final_norm: bool
    embedding_multiplier: Positive
    residual_multiplier: Positive
    logits_scaling: Positive
    use_layer_scalar: bool
    residual_type: Name
    extra_sublayers: tuple[Name, ...]


class Lora(Group):
    lora_rank: Annotated[Natural, Field(le=2**16)]
    lora_alpha: NonNegative | None
    lora_module_path: tuple[str, ...]


class Model(Architecture, IndexerLossKeys, Routing, Lora, Plugins):
    model_name: str
    override_model_config: bool
    planning_only: str
    stated_active_parameters: Positive | None
    mtp_num_layers: Annotated[Natural, Field(le=16)]
    mtp_norm_main_hidden_state: bool
    init_weights_seed: Seed
    init_std: Positive | None
    init_cutoff: NonNegative
    fold_query_scale: bool
    parametrization: Literal["standard", "mup"]
    mup_base_emb_dim: Count | None
    mup_base_head_dim: Count | None
    dtype: Dtype
    weight_dtype: Dtype
    logits_dot_in_fp32: bool
    matmul_precision: Literal["default", "high", "highest"]


class Batching(Group):
    per_device_batch_size: Positive | None  # None until `budget.with_batch` has chosen it.
    eval_per_device_batch_size: NonNegative
    gradient_accumulation_steps: Count
    global_batch_size: Count | None
    max_target_length: Annotated[Integer, Field(ge=2)]
    batch_phase_sizes: Annotated[tuple[Count, ...], Field(max_length=256)]
    batch_phase_tokens: tuple[Tokens, ...]
    batch_phase_steps: tuple[Count, ...]
    enable_rampup_batch_size: bool
    per_device_batch_size_start: Positive
    per_device_batch_size_increment: Positive
    global_rampup_samples: Count

    @property
    def sequences_per_device(self) -> float:
        """Returns per_device_batch_size, which `budget.with_batch` must have resolved if the job left it open."""
        assert self.per_device_batch_size, "per_device_batch_size depends on the devices, which are not known yet"
        return self.per_device_batch_size


class Tokenization(Group):
    tokenizer_type: Literal["bytes", "huggingface", "sentencepiece", "tiktoken"]
    tokenizer_path: str
    tiktoken_style: Literal["auto", "gpt2", "llama3"]
    add_bos: bool | None
    add_eos: bool
    bos_token_id: Natural | None
    eos_token_id: Natural | None
    split_special_tokens: bool | None
    vocab_size: Count


class Chat(Group):
    use_sft: bool
    sft_train_on_completion_only: bool
    chat_template_path: str
    chat_template: str
    chat_template_date: date
    chat_version: Annotated[Count, Field(le=2)]


class MixturePhase(BaseModel):
    """Holds a mixture's weights from a step on, or from the first step with this many tokens before it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    step: Count | None = None
    tokens: Tokens | None = None
    weights: dict[str, NonNegative]


Split = Literal["train", "eval"]


class Data(Batching, Tokenization, Chat, Plugins):
    dataset_type: Literal["synthetic", "grain", "hf", "tfds", "olmo_grain"]
    grain_train_files: Paths
    grain_eval_files: Paths
    grain_file_type: str
    grain_train_mixture_config_path: str
    grain_worker_count: Annotated[Integer, Field(ge=-1, le=1024)]
    grain_worker_count_eval: Annotated[Integer, Field(ge=-1, le=1024)]
    mixture_unit: Literal["documents", "tokens"]
    mixture_phases: tuple[MixturePhase, ...]
    document_streams: Count | None
    packing_window: Literal["auto", "fitted", "fixed"]
    max_bad_records: Annotated[Natural, Field(le=10**6)]
    inspect_step: Natural | None
    hf_path: str
    hf_name: str
    hf_data_dir: str
    hf_train_files: Paths
    hf_eval_files: Paths
    hf_eval_split: str
    dataset_path: str
    dataset_name: str
    eval_dataset_name: str
    train_split: str
    eval_split: str
    tokenize_train_data: bool
    tokenize_eval_data: bool
    skip_batches: Paths
    allow_data_change: bool
    allow_tokenizer_change: bool
    restart_data: bool
    read_repeated_files: bool | None
    train_on_eval_files: bool | None
    skip_steps_without_targets: bool | None
    prepared_data_dir: str
    tokenizer_special_tokens: tuple[str, ...]
    tokenizer_added_tokens: tuple[str, ...]
    tokenizer_sample_bytes: Tokens
    base_tokenizer_path: str
    train_data_columns: Annotated[tuple[str, ...], Field(min_length=1, max_length=2)]
    eval_data_columns: Annotated[tuple[str, ...], Field(min_length=1, max_length=2)]
    document_transforms: tuple[Name, ...]
    packing: bool
    max_segments_per_seq: Integer
    use_truncation: bool
    data_cache_dir: Annotated[str, Field(min_length=1)]
    olmo_train_files: Paths
    olmo_index_path: str
    olmo_path_remap_from: str
    olmo_path_remap_to: str
    olmo_eval_files: Paths
    olmo_label_mask_files: Paths
    olmo_document_attention: bool
    olmo_apply_ngram_filter: bool
    olmo_ngram_min_period: Count
    olmo_ngram_max_period: Count
    olmo_ngram_max_count: Annotated[Integer, Field(ge=2)]
    olmo_max_target_sequence_length: Count | None
    olmo_ppl_eval_interval: Integer
    olmo_ppl_eval_on_finish: bool
    olmo_ppl_eval_files: Paths
    olmo_ppl_eval_boundaries: Literal["auto", "eos", "sidecar"]
    olmo_ppl_eval_drop_last_batch: Natural
    loss_divisor: Literal["targets", "olmo_core"]
    olmo_data_parallel_ranks: Count
    num_experts: Count
    olmo_token_dtype: Literal["auto", "uint8", "uint16", "uint32", "uint64"]
    num_epoch: Count
    enable_data_shuffling: bool
    data_shuffle_seed: Seed
    token_order: Literal["grain", "olmo_core"]
    reuse_example_batch: bool
    eval_fraction: Decay
    eval_interval: Integer
    eval_start_step: Natural
    eval_steps: Integer
    eval_global_batch_size: Annotated[Count, Field(le=2**20)] | None
    eval_sets: Paths
    eval_position_bounds: tuple[Count, ...]
    eval_tasks: Paths
    eval_num_fewshot: Natural
    eval_every_checkpoint: bool

    @property
    def has_named_evals(self) -> bool:
        return bool(self.eval_sets or self.eval_tasks)

    @property
    def has_held_out(self) -> bool:
        """Returns whether held-out files or a split are named. TFDS's split counts only with eval_interval."""
        named = getattr(self, self.files_key("eval")) or (self.dataset_type == "hf" and self.hf_eval_split)
        return bool(named) and self.dataset_type not in ("tfds", "synthetic")

    @property
    def holds_out_documents(self) -> bool:
        """Returns whether the held-out data is the share eval_fraction of the training documents."""
        return self.eval_fraction > 0 and self.reads_documents

    @property
    def scores_held_out(self) -> bool:
        """Returns whether a run logs eval/avg_loss. With only sets and tasks, eval_interval is just their period."""
        has_data = self.has_held_out or self.dataset_type == "tfds" or not self.has_named_evals
        return self.holds_out_documents or (self.eval_interval > 0 and has_data)

    @property
    def packed(self) -> bool:
        """Returns whether a sequence can hold several documents that must not attend to each other."""
        if self.dataset_type == "synthetic":
            return self.packing and self.max_segments_per_seq >= 2
        return self.olmo_document_attention or (self.packing and self.reads_documents)

    @property
    def reads_documents(self) -> bool:
        return self.dataset_type in ("grain", "hf", "tfds")

    def tokenizes(self, split: Split) -> bool:
        megatron = self.dataset_type == "grain" and self.grain_file_type.lower() == "mmap"
        return self.reads_documents and not megatron and getattr(self, f"tokenize_{split}_data")

    @property
    def mixes_sources(self) -> bool:
        """Returns whether the training data can have several sources. No file is read."""
        if self.dataset_type == "synthetic":
            return False
        return bool(self.grain_train_mixture_config_path) or ";" in getattr(self, self.files_key("train"))

    @property
    def filtered(self) -> bool:
        return self.dataset_type == "olmo_grain" and self.olmo_apply_ngram_filter

    @property
    def masks_targets(self) -> bool:
        """Returns whether the loss can mask real tokens, so that a batch may have no targets."""
        if self.dataset_type == "synthetic":
            return False
        # Any data source in a mixture's JSON file can have masks.
        return bool(self.use_sft or self.filtered or self.olmo_label_mask_files or self.grain_train_mixture_config_path)

    def files_key(self, split: Split) -> str:
        if self.dataset_type == "tfds":
            return "dataset_name" if split == "train" else "eval_dataset_name"
        return f"{self.dataset_type if self.reads_documents else 'olmo'}_{split}_files"


def _pace(values: tuple[float, ...]) -> tuple[float, ...]:
    if values and not (len(values) == 3 and values[2] and max(values) < 2**31 and not values[0] % 1 + values[1] % 1):
        raise PydanticCustomError("pace", "it should be a step, its place and a pace above 0, as in [900,900,0.75]")
    return values


class Schedule(Group):
    steps: Count
    total_tokens: Tokens | None
    learning_rate: NonNegative
    lr_schedule_type: Name
    lr_schedule_form: Library
    lr_schedule_first_step: Natural
    lr_schedule_pace: Annotated[tuple[NonNegative, ...], AfterValidator(_pace)]
    learning_rate_schedule_steps: Annotated[Integer, Field(ge=-1)]
    learning_rate_final_fraction: Fraction
    warmup_steps_fraction: Fraction
    warmup_steps: Natural | None
    wsd_decay_steps_fraction: Fraction
    wsd_decay_steps: Natural | None
    wsd_decay_style: Literal["linear", "cosine"]
    warmup_tokens: TokensOrZero | None
    wsd_decay_tokens: Tokens | None
    anneal_tokens: Tokens | None
    anneal_final_learning_rate: NonNegative

    @property
    def length_key(self) -> str:
        """Returns the name of the key that sets the length of the run."""
        if self.anneal_tokens:
            return "anneal_tokens"
        return "total_tokens" if self.total_tokens else "steps"

    @property
    def schedule_free(self) -> bool:
        """Returns whether the optimizer is schedule-free, so that the learning rate only warms up."""
        return False


class ObjectiveKeys(Group):
    objective: Name
    z_loss_multiplier: NonNegative
    distill_teacher_path: str
    distill_alpha: Fraction
    distill_temperature: Annotated[float, Field(ge=0.01, le=100)]
    teacher_overrides: dict[str, Any]
    mtp_loss_scaling_factor: NonNegative
    balancing_recipe: Annotated[Name, AfterValidator(lambda name: name or "none")]
    load_balance_loss_weight: NonNegative
    load_balance_form: Literal["maxtext", "switch", "deepseek", "huggingface", "olmo_local", "olmo_global"]
    load_balance_group_seqs: Count | None
    load_balance_counts: Literal["this_step", "previous_step"]
    router_z_loss_weight: NonNegative
    olmo_data_parallel_ranks: Count
    olmoe3_router_metrics: bool
    router_metrics_group_seqs: Count | None

    @property
    def balances_by_previous_step(self) -> bool:
        return self.load_balance_counts == "previous_step" and self.load_balance_loss_weight > 0


class Reporting(ObjectiveKeys, Data):
    peak_device_tflops: NonNegative | None
    flops_form: Literal["maxtext", "olmo_core"]


class Rounding(Group):
    param_update_stochastic_rounding: bool


class Optimization(Schedule, ObjectiveKeys, Plugins, Rounding):
    routed_bias_update_rate: NonNegative
    opt_type: str
    adam_b1: Decay
    adam_b2: Decay
    adam_eps: NonNegative
    adam_eps_root: NonNegative
    adam_weight_decay: NonNegative
    cautious_weight_decay: bool
    adamw_mask: tuple[str, ...]
    learning_rate_multipliers: dict[str, NonNegative]
    trainable_parameters_mask: tuple[str, ...]
    weight_patterns_version: Annotated[Count, Field(le=2)]
    clip_frozen_gradients: bool
    ema_decay: Decay
    mu_dtype: Literal["", "bfloat16", "float32"]
    grad_dtype: Literal["bfloat16", "float32"]
    gradient_clipping_threshold: NonNegative
    gradient_clipping_epsilon: NonNegative
    opt_options: dict[str, Any]
    schedule_free_variant: Literal["reference", "algoperf"]
    schedule_free_r: Annotated[NonNegative, Field(le=3)]
    schedule_free_weight_lr_power: NonNegative
    muon_learning_rate: NonNegative | None
    muon_beta: Decay
    muon_weight_decay: NonNegative
    muon_consistent_rms: Positive | None
    muon_include_routers: bool
    use_normuon: bool
    normuon_beta2: Decay
    use_muonh: bool
    use_qk_clip: bool
    qk_clip_threshold: Positive
    skip_step_on_spikes: bool
    skip_step_interval: Annotated[Integer, Field(ge=2, le=2**20)]
    skip_step_scaling_factor: NonNegative

    @property
    def schedule_free(self) -> bool:
        return self.opt_type.startswith("schedule_free")


class Diloco(Rounding):
    enable_diloco: bool
    ici_diloco_parallelism: Integer
    dcn_diloco_parallelism: Integer
    diloco_sync_period: Count
    diloco_outer_lr: NonNegative
    diloco_outer_momentum: Decay
    diloco_communication_dtype: Literal["float32", "bfloat16", "int8"]
    enable_streaming_diloco: bool
    num_diloco_fragments: Annotated[Integer, Field(ge=2)] | None
    use_sequential_layers: bool
    num_communication_overlapping_steps: Natural
    communication_overlapping_alpha: Fraction

    @property
    def diloco_replicas(self) -> int | None:
        """Returns the number of replicas, or None if a size of -1 leaves it to the devices."""
        sizes = self.ici_diloco_parallelism, self.dcn_diloco_parallelism
        return None if -1 in sizes else sizes[0] * sizes[1]


class Parallelism(Batching, Diloco):
    ici_data_parallelism: Integer
    ici_fsdp_parallelism: Integer
    ici_expert_parallelism: Integer
    dcn_data_parallelism: Integer
    dcn_fsdp_parallelism: Integer
    dcn_expert_parallelism: Integer
    ici_pipeline_parallelism: Integer
    ici_fsdp_transpose_parallelism: Integer
    ici_context_parallelism: Integer
    ici_tensor_parallelism: Integer
    ici_tensor_sequence_parallelism: Integer
    dcn_pipeline_parallelism: Integer
    dcn_fsdp_transpose_parallelism: Integer
    dcn_context_parallelism: Integer
    dcn_tensor_parallelism: Integer
    dcn_tensor_sequence_parallelism: Integer
    num_slices: Integer
    allow_split_physical_axes: bool
    olmo_data_parallel_ranks: Count

    def asks_for(self, *axes: str) -> bool:
        """Returns whether any of these mesh axes may be above 1. A size of -1 is resolved only with the devices."""
        return any(getattr(self, f"{group}_{axis}_parallelism") != 1 for group in ("ici", "dcn") for axis in axes)


class RematKeys(Group):
    """Holds the per-tensor keys of remat_policy=custom."""

    decoder_layer_input: Literal["device", "offload"]
    query_proj: TensorPlacement
    key_proj: TensorPlacement
    value_proj: TensorPlacement
    qkv_proj: TensorPlacement
    context: TensorPlacement
    out_proj: TensorPlacement
    mlpwi_0: TensorPlacement
    mlpwi_1: TensorPlacement
    mlpwi: TensorPlacement
    mlpwo: TensorPlacement


class Splash(Group):
    sa_block_q: Tile | None
    sa_block_kv: Tile | None
    sa_block_kv_compute: Tile | None
    sa_block_q_dkv: Tile | None
    sa_block_kv_dkv: Tile | None
    sa_block_kv_dkv_compute: Tile | None
    sa_block_q_dq: Tile | None
    sa_block_kv_dq: Tile | None
    sa_use_fused_bwd_kernel: bool
    sa_q_layout: TileLayout
    sa_k_layout: TileLayout
    sa_v_layout: TileLayout


class Splitting(Group):
    """Holds the keys of context and pipeline parallelism."""

    context_parallel_strategy: Literal["auto", "ulysses", "all_gather", "ring", "usp"]
    context_parallel_load_balance: bool
    num_pipeline_microbatches: Auto
    num_pipeline_repeats: Auto
    num_layers_per_pipeline_stage: Auto
    pipeline_parallel_layers: Auto


class Matmuls(Group):
    """Holds the keys for quantized matmuls, and for overlapping matmuls with communication."""

    quantization: Literal[
        "",
        "int8",
        "fp8",
        "fp8_full",
        "te_no_quant",
        "te_fp8_delayedscaling",
        "te_fp8_currentscaling",
        "te_mxfp8",
        "te_nvfp4",
    ]
    weight_quantization_calibration_method: str
    act_quantization_calibration_method: str
    bwd_quantization_calibration_method: str
    use_collective_matmul: bool
    use_te_comm_gemm_overlap: bool
    te_comm_gemm_overlap: Literal["disabled", "mlp", "full"]

    @property
    def has_te_recipe(self) -> bool:
        """Returns whether quantization names one of Transformer Engine's recipes, which te_no_quant is too."""
        return self.quantization.startswith("te_")

    @property
    def te_overlap(self) -> str:
        """Returns the overlap that Transformer Engine's two keys ask for together: mlp, full or an empty string."""
        if self.te_comm_gemm_overlap != "disabled":
            return self.te_comm_gemm_overlap
        return "mlp" if self.use_te_comm_gemm_overlap else ""


class Speed(Data, RematKeys, Splash, Splitting, Matmuls):
    distill_teacher_path: str
    gradient_reduce_dtype: Literal["auto", "bfloat16", "float32"]
    optimizer_memory_host_offload: bool
    shard_optimizer_over_data: bool
    deterministic: bool
    compile_xla_flags: str
    attention: Literal[
        "autoselected", "dot_product", "blocked", "flash", "splash", "tokamax", "cudnn_flash_jax", "cudnn_flash_te"
    ]
    sparse_matmul: bool
    megablox: bool | None
    use_tokamax_gmm: bool | None
    use_ragged_all_to_all: bool | None
    use_tokamax_kda: bool | None
    check_kernels: bool
    kda_chunk_size: Annotated[Count, Field(le=256)] | None
    gdn_chunk_size: Annotated[Count, Field(le=256)]
    mamba_chunk_size: Annotated[Count, Field(le=1024)] | None
    scan_layers: bool | None
    num_vocab_tiling: Count | None
    vocab_tiling_seq_major: bool
    rows_per_pass: Count | None
    cpu_cores: Annotated[Count, Field(le=256)] | None
    remat_policy: Literal[
        "auto",
        "none",
        "full",
        "minimal",
        "minimal_with_context",
        "minimal_flash",
        "save_dot_with_context_except_mlp",
        "save_dot_except_mlpwi",
        "save_dot_except_mlp",
        "save_qkv_proj",
        "save_out_proj",
        "qkv_proj_offloaded",
        "minimal_offloaded",
        "custom",
    ]


class Checkpointing(Group):
    enable_checkpointing: bool
    checkpoint_period: Count
    async_checkpointing: bool
    save_checkpoint_on_start: bool
    save_checkpoint_on_completion: bool
    async_checkpointing_timeout_secs: Count | None
    max_num_checkpoints_to_keep: Count | None
    keep_checkpoint_period: Count | None
    stop_on_replica_mismatch: bool | None
    storage_retry_seconds: Annotated[float, Field(ge=0, le=86400)]
    load_parameters_path: str
    load_optimizer_state: bool
    load_full_state_path: str


class Rewinding(Group):
    rewind_on_spikes: bool
    max_rewinds: Natural
    spike_min_steps: Annotated[Integer, Field(ge=1, le=1000)]
    spike_min_rise: Positive
    spike_scaling_factor: NonNegative


class Compilation(Group):
    compile_topology: str
    compile_topology_num_slices: Integer
    compiled_trainstep_file: str
    report_file: str


class Sampling(Group):
    prompt: str
    apply_chat_template: bool
    max_new_tokens: Count
    decode_sampling_strategy: Literal["greedy", "weighted", "topk", "nucleus"]
    decode_sampling_temperature: Positive
    decode_sampling_top_k: Natural
    decode_sampling_nucleus_p: Annotated[float, Field(le=1)]


class Config(Run, Model, Optimization, Reporting, Parallelism, Speed, Checkpointing, Rewinding, Compilation, Sampling):
    """Holds every setting of a job."""
