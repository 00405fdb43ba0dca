# Every key that is implemented, with its default. docs/configuration.md says how files and arguments combine.
# "auto" leaves a choice to the trainer, which prints what it chose.

# ---- Run ----
run_name: ""                        # The run's folder. Reusing a name resumes; empty makes a new name from the time.
base_output_directory: ""           # Holds the run folders: local, gs:// or s3://. Empty is ./maxtext_output.
steps: 150001                       # The total, counted from step 0.
total_tokens: none                  # In place of steps, which then round up: 1e9, 20B or 2.5T. Padding counts.
conventions: maxtext                # maxtext, olmo_core or huggingface: the defaults in conventions.yml.
hardware: auto                      # auto, cpu, gpu, tpu, or gpu_multiprocess for one process a GPU.
keep_run_records: true              # The run's folder gets metrics.jsonl, resolved_config.yml and last_status.json.
metrics_file: ""                    # A further copy of the metrics: JSON lines, one record a step.
enable_tensorboard: true
enable_wandb: false                 # Weights & Biases. It needs the wandb extra.
wandb_project_name: maxtext
wandb_run_name: ""                  # Empty is run_name.
peak_device_tflops: auto            # For perf/mfu. auto is the chip's bfloat16 peak, if it is known and dtype is that.
flops_form: maxtext                 # How FLOPs are counted: maxtext or olmo_core.
metric_writers: []                  # The names of plug-ins' writers, which get every record too.
record_internal_nn_metrics: false   # Log each layer's norms, activations and experts' load, as layers/NN/*.
log_period: 100                     # Steps between TensorBoard flushes. Every step is logged.
log_config: false                   # Print every setting at the start.
jax_cache_dir: ~/jax_cache          # Compiled programs. Empty turns the cache off.
profiler: ""                        # xplane writes a trace to the run's tensorboard folder.
skip_first_n_steps_for_profiler: 1  # Counted from the step at which this process starts.
profiler_steps: 5
profile_periodically_period: -1     # Steps between traces. Not positive: one trace.

# ---- Plug-ins (docs/plugins.md) ----
plugins: []                         # Python files or modules, imported first. In a YAML file, paths start from it.
plugin_options: {}                  # The keys of plug-ins. Each can also be given by itself.

# ---- Several hosts (docs/multi_host.md) ----
skip_jax_distributed_system: false  # On a TPU host, do not look for others. A job of several is then refused.
jax_distributed_initialization_timeout: 300  # Seconds in which all processes must have joined.
jax_distributed_heartbeat_timeout: 100  # Seconds of silence after which a peer is lost.
hung_step_timeout: 900              # Seconds after which a step has hung. Compiling and saving are free. 0 is never.

# ---- Architecture ----
model_name: default                 # A file of models/, a folder with a Hugging Face config.json, or hf://org/name.
override_model_config: false        # Allow values that differ from the named model's.
planning_only: ""                   # Why a preset has only its model's sizes, and not its maths. train refuses it.
stated_active_parameters: none      # The publisher's figure, which the planner then reports.
decoder_block: llama2               # A name in blocks.yml. It only sets defaults for the keys below.
global_parameter_scale: 1           # A power of two, by which the base_ sizes grow the parameter count.
base_emb_dim: 2048
base_num_decoder_layers: 16
base_num_query_heads: 16
base_num_kv_heads: 16
head_dim: 128
base_mlp_dim: 7168
vocab_size: 32000
feed_forward_type: mlp              # Of the dense layers: mlp, or a plug-in's.
feed_forward_pattern: ""            # Repeated over the layers: D is a dense block, E is experts, and - is none. If empty,
                                    # first_num_dense_layers and interleave_moe_layer_step decide.
extra_sublayers: []                 # Plug-ins' parts that layers have besides a mixer and a feed-forward block.
mlp_activations: [silu, linear]     # One for each input projection, multiplied: silu, gelu (tanh form), relu,
                                    # relu2 (its square), sigmoid, linear. With one entry, there is no gate.
mlp_activations_limit: -1.0         # Positive: clamp the gate's input from above, and the other from both sides.
swiglu_alpha: 0.0                   # Positive: sigmoid stands for x * sigmoid(alpha * x).
swiglu_offset: 0.0                  # Added to what the gate multiplies.
mlp_bias: false                     # Biases in MLPs and experts.
logits_via_embedding: false         # Tie the output matrix to the embedding.
normalize_embedding_logits: true    # Divide tied logits by sqrt(emb_dim).
scale_embedding: false              # Multiply embedded tokens by sqrt(emb_dim).
embedding_multiplier: 1.0           # A further factor on embedded tokens.
residual_multiplier: 1.0            # A factor on what attention and the MLP add to the residual stream.
residual_type: plain                # How the parts' outputs join the residual stream: plain, or a plug-in's scheme.
logits_scaling: 1.0                 # Logits are divided by it.
use_layer_scalar: false             # A stored factor on each layer's output, which is not trained.
final_logits_soft_cap: 0.0          # cap * tanh(logits / cap). 0 is none.
normalization_layer_epsilon: 1.0e-5
norm_gain_offset: 0.0               # A norm multiplies by offset + its weight. That factor starts at 1.
use_pre_norm: true                  # Norms on the inputs of attention and the MLP.
use_post_attn_norm: false           # A norm on attention's output, before the residual sum.
use_post_ffw_norm: false            # The same for the MLP.
use_embedding_norm: false           # A norm on the embedded tokens.
use_final_norm: true                # A norm before the output matrix.
use_qk_norm: false
qk_norm_scope: head                 # head: each alone, with shared gains. head_gains: with its own. projection: all as one.
                                    # rotated: each alone, without gains, after RoPE and only in layers that have it.
use_v_norm: false                   # A norm without gains on each head of values.
clip_qkv: 0.0                       # Positive: clamp queries, keys and values to this size, before RoPE.
attention_bias: false               # Biases on queries, keys and values.
attention_out_bias: auto            # One on attention's output. auto is attention_bias.
attention_sink: false               # Each head's softmax has one more score, a weight, which has no value.
use_attention_gate: false           # Multiply attention's output by a sigmoid of its input.
attention_gate_bias: false          # A bias inside that sigmoid.
use_scalable_softmax: false         # Multiply each query by ln(position + 1) and a weight for its head.
query_pre_attn_scalar: auto         # Attention scores are divided by its root. auto is head_dim.
attention_multiplier: auto          # Or they are multiplied by this.
temperature_tuning: false           # Without RoPE, queries grow by 1 + attn_scale * ln(1 + (position + 1) // floor_scale).
temperature_floor_scale: 8192
temperature_attn_scale: 0.1
query_position_scale: 0.0           # In every layer, queries grow by 1 + this * ln(1 + position // query_position_period).
query_position_period: 8192
num_kv_shared_layers: 0             # The last so many layers reuse the keys and values of the last earlier G or L layer.
use_double_wide_mlp: false          # Those layers have an MLP of twice the width.
hidden_size_per_layer_input: 0      # Positive: each token has an embedding of this size for every layer, as in Gemma 4 E2B.
vocab_size_per_layer_input: 0       # The rows of that table. 0 is vocab_size.
attn_logits_soft_cap: 0.0
attention_pattern: G                # Repeated over the layers: G sees all earlier tokens, L a sliding window, and K is linear
                                    # attention, of delta_type. M is Mamba-2. A - is no mixer. Plug-ins add other letters.
attention_type: global              # local_sliding or chunk makes every layer L. mla makes G and L layers latent.
                                    # compressed gives every layer a window and the entries of compress_ratios.
sliding_window_size: 0              # Tokens that an L layer sees, its own included.
chunk_attn_window_size: 0           # Or an L layer sees its own chunk of this size. With no L, layers with RoPE are L.
global_head_dim: 0                  # The head size of G layers. 0 is head_dim.
global_num_kv_heads: 0              # Their heads of keys and values. 0 is the model's.
share_kv_projections: false         # G layers take their keys, before the norm and RoPE, as values too.
rope_type: default                  # default, llama3.1, yarn, proportional, or nope for no position encoding.
nope_layer_interval: -1             # Positive: the last of each so many layers has no RoPE.
nope_layers: []                     # The numbers of further layers without RoPE, from 0.
rope_pair_layout: halves            # A pair is elements i and i + dim / 2, or with neighbours 2i and 2i + 1.
partial_rotary_factor: 1.0          # RoPE turns this share of a head, as if it were a head of that size.
rope_max_timescale: 10000           # Theta.
local_rope_max_timescale: -1        # Theta of L layers. Not positive: the same.
global_rope_max_timescale: -1       # Likewise for G layers.
local_rope_scaling: true            # Apply the scaling to L layers too.
rope_linear_scaling_factor: 1.0     # default, proportional: positions are divided by it.
global_rope_proportion: 0.25        # proportional: the share of a G layer's pairs that turn, with a whole head's waves.
local_rope_proportion: 1.0          # proportional: the same for L layers.
rope_use_scale: true                # llama3.1: false leaves the waves as they are.
rope_factor: auto                   # auto is 8 for llama3.1 and 40 for yarn.
original_max_position_embeddings: auto  # auto is 8192 for llama3.1 and 4096 for yarn.
rope_low_freq_factor: 1.0           # llama3.1
rope_high_freq_factor: 4.0          # llama3.1
beta_fast: 32                       # yarn
beta_slow: 1                        # yarn
rope_truncate: true                 # yarn: round the ends of the ramp to whole dimensions.
rope_attention_scaling: false       # yarn: multiply queries and keys by rope_attention_factor.
rope_attention_factor: auto         # auto is 1 + 0.1 ln(rope_factor).

# ---- Architecture: latent attention (attention_type=mla) ----
q_lora_rank: 0                      # Queries come from a projection to this width. 0 makes them directly.
kv_lora_rank: 512                   # The same for keys and values.
qk_nope_head_dim: 128               # The part of a query or key that has no RoPE.
qk_rope_head_dim: 64                # The part that has. All heads share it in the key.
v_head_dim: 128
mscale: 1.0                         # yarn: scores are multiplied by the square of 1 + 0.1 mscale ln(rope_factor).
mla_norm_epsilon: auto              # Of the norms at those two widths. auto is normalization_layer_epsilon.

# ---- Architecture: sparse attention (docs/sparse_attention.md) ----
use_indexer: false                  # With attention_type=mla: an indexer chooses the tokens that each query sees.
indexer_n_heads: 64
indexer_head_dim: 128
indexer_topk: 2048                  # How many it chooses.
indexer_rope_interleave: false      # The indexer's RoPE pairs neighbours, and not the halves.
use_index_share: false              # Some layers have no indexer, and reuse the latest choice.
index_share_pattern: FSSS           # Repeats over the layers. F: has an indexer. S: reuses.
indexer_loss_scaling_factor: 0.0    # The weight of the indexer's KL loss. With 0 the indexer is not trained.
indexer_sparse_training: false      # false: the warm-up, with dense attention. true: the loss covers the chosen tokens.

# ---- Architecture: linear attention (K layers) ----
delta_type: kda                     # kda: Kimi delta attention. gdn: Gated DeltaNet.
delta_pre_norm: false               # K layers have norms on their inputs only, whatever the other layers have.
kda_num_heads: auto                 # auto is the number of query heads.
kda_key_dim: auto                   # auto is head_dim.
kda_value_dim: auto                 # auto is twice the key size.
kda_conv_taps: 4
kda_allow_negative_eigenvalues: true  # Beta reaches 2, and not 1.
kda_norm_epsilon: 1.0e-5
kda_gate_bias: true                 # A bias in the gate on the output.
gdn_num_key_heads: 16
gdn_num_value_heads: 32             # A multiple of the heads of keys.
gdn_key_head_dim: 128
gdn_value_head_dim: 128
gdn_conv_kernel_dim: 4
gdn_allow_negative_eigenvalues: false
gdn_norm_epsilon: auto              # auto is normalization_layer_epsilon.
gdn_output_gate_activation: silu    # silu or sigmoid.
gdn_initial_steps: []               # [low,high]: heads start with steps of decay in this range. [] is softplus(1).

# ---- Architecture: Mamba-2 (M layers) ----
mamba_num_heads: auto               # auto makes the heads together twice as wide as the model.
mamba_head_dim: 64
mamba_state_dim: 128
mamba_num_groups: 1                 # The heads of a group share B and C, and are normalized together.
mamba_conv_taps: 4
mamba_conv_bias: true
mamba_projection_bias: false        # Biases in the input and output projections.
mamba_min_step: 0.0                 # Limits on the time step, after its softplus.
mamba_max_step: auto                # auto is no limit.

# ---- Architecture: compressed attention and hyper-connections (docs/sparse_attention.md) ----
compress_ratios: []                 # Repeated over the layers: the tokens that make one entry. 0 is only the window.
sparse_compress_ratio: 4            # Layers with this ratio have overlapping entries, among which an indexer chooses.
compressed_rope_max_timescale: 160000  # Theta of the layers with entries.
o_groups: 0                         # The output projection first narrows each of this many groups of heads
o_lora_rank: 0                      # to this width.
mhc_expansion_rate: 1               # Above 1: this many residual streams, with manifold-constrained hyper-connections.
sinkhorn_iterations: 20             # They make the matrix that mixes the streams doubly stochastic.
mhc_epsilon: 1.0e-6                 # Added to the weights that read and mix the streams, and to those iterations' divisors.

# ---- Architecture: gated residual streams ----
hc_count: 1                         # Above 1: this many residual streams, which each sublayer reads and writes through gates.
hc_lowrank: 320                     # The rank of the gate through which it reads.

# ---- Architecture: attention on chosen blocks (G layers) ----
index_select_budget: 0              # Above 0: a query sees this many tokens, in blocks that an indexer chooses.
index_select_block_size: 4          # The tokens in a block. A query also sees its own unfinished block.
index_n_heads: 4                    # The heads of that indexer's queries,
index_kv_heads: 1                   # and of its keys, which must be 1.
index_head_dim: 128

# ---- Architecture: hashed n-gram embeddings ----
use_ple_layer: false                # Add embeddings of the latest n-grams to the residual streams.
ple_layer_id: [1]                   # The layer, or layers, before which they are added, from 0. Each has its own table.
ple_embed_dim: auto                 # The width of all heads together. auto is the model's.
ple_conv_kernel_size: 4             # The taps of their convolution, which is dilated by ngram_size.
ple_seed: 1234                      # Of the hash.
ple_eos_token_id: auto              # No n-gram reaches back over this token. auto is the last of the vocabulary.
ngram_size: 3                       # N-grams have from 2 to this many tokens.
heads_per_ngram: 8                  # The hashes for each of those lengths.
ngram_vocab_size_base: 20000000     # Each head's number of rows is another prime, from this number up.
make_ngram_vocab_size_divisible_by: 128  # The table's rows are padded to a multiple of this.
split_ngram_parts: 128              # The number of tensors as which an export writes a table.

# ---- Architecture: mixture of experts ----
num_experts: 1                      # More than 1 routes every layer after the dense ones.
num_experts_per_tok: 1
base_moe_mlp_dim: -1                # The hidden width of an expert. -1 is base_mlp_dim.
first_num_dense_layers: 0
first_num_hash_layers: 0            # In this many first layers, a fixed table of token ids chooses the experts.
interleave_moe_layer_step: 1        # Only the last of each so many layers is routed.
shared_experts: 0                   # Experts that every token uses, at the model's full width.
base_shared_mlp_dim: -1             # The hidden width of each. -1 is that of a routed expert.
shared_expert_gate: false           # Multiply their output by a sigmoid of the token.
moe_latent_dim: 0                   # Routed experts work at this width. 0 is the model's.
moe_latent_bias: false              # Biases in the projections to that width and back.
routed_mlp_bias: true               # false leaves the routed experts out of mlp_bias.
router_type: linear                 # What scores the experts: linear, normed, or a plug-in's.
routed_score_func: softmax          # softmax, sigmoid, or sqrtsoftplus for the square root of the softplus.
norm_topk_prob: true                # Make the weights of a token's experts sum to 1.
routed_scaling_factor: 1.0          # A factor on those weights. auto is num_experts_per_tok.
routed_bias: false                  # A bias on the choice of experts, not on their weights.
routed_bias_form: choice            # logits makes it a trained bias on the router's logits.
n_routing_groups: -1                # Above 1: the experts form this many groups,
topk_routing_group: -1              # and a token chooses within this many of them.
routed_weights_on_input: false      # An expert's weight scales its input, and not its output.
moe_beside_mlp: false               # The shared expert is an MLP of base_mlp_dim, and both branches have their own norms.

# ---- Routing ----
capacity_factor: -1                 # Positive: in training, an expert takes this many times its even share of a sequence.
use_random_routing: false           # Choose experts at random in training, for benchmarks.
emo_min_document_expert_pool: 0     # EMO: each document draws the size of its pool from this range. 0 is no pools.
emo_max_document_expert_pool: 0
emo_eval_document_expert_pool: auto # auto is the middle of the range.
emo_eos_rule: ends                  # In token files, eos_token_id ends its document, or opens the next.
balancing_recipe: none              # A name in balancing.yml, which sets defaults for the keys below. Presets name theirs.
load_balance_loss_weight: 0.0       # If you give it, a recipe sets neither the form nor the groups.
load_balance_form: maxtext          # How the loss is normalised: see docs/moe.md.
load_balance_group_seqs: auto       # Sequences balanced together. auto is 1, or for huggingface and olmo_* the global batch.
load_balance_counts: this_step      # previous_step: balance over the global batch by that step's load, with any accumulation.
router_z_loss_weight: 0.0
routed_bias_update_rate: 0.0        # Each step moves routed_bias by this much towards an even load.
olmo_data_parallel_ranks: 1         # The ranks of the OLMo-core run to follow. It has nothing to do with our mesh.
olmoe3_router_metrics: false        # Log each block's router losses and imbalance.
router_metrics_group_seqs: auto     # Sequences in each rank's load_imbalance. auto is the global batch over those ranks.

# ---- Multi-token prediction ----
mtp_num_layers: 0                   # Layers after the last, each of which predicts one token further ahead.
mtp_loss_scaling_factor: 0.1        # On their mean cross-entropy.
mtp_norm_main_hidden_state: false   # The first reads the final norm's output, and not its input.

# ---- Initial weights and precision ----
init_weights_seed: 0
init_std: auto                      # auto: MaxText's fan-in scaling. A number: every matrix is normal with that spread.
init_cutoff: 0                      # With init_std: draw again beyond this many spreads. 0 is never.
fold_query_scale: true              # Put the attention scale in the query weights. Not where use_qk_norm undoes it.
parametrization: standard           # mup: a learning rate tuned at one width holds at others (docs/experiments.md).
mup_base_emb_dim: none              # The width at which mup and standard are the same.
mup_base_head_dim: auto             # The head size at that width. auto is this model's, as when heads grow in number.
dtype: bfloat16                     # Activations and matmul inputs: bfloat16 or float32.
weight_dtype: float32
grad_dtype: float32                 # bfloat16 rounds the step's mean gradient, before clipping. It saves no memory.
gradient_reduce_dtype: auto         # In which devices add up their gradients: float32, or auto for dtype.
logits_dot_in_fp32: false           # float32 inputs to the output matmul. Logits and softmaxes are always float32.
matmul_precision: default           # default, high or highest. Exact float32 on a GPU or TPU needs highest.

# ---- Batch ----
per_device_batch_size: 12           # Sequences per device in each micro-batch, up to 2^24 a step.
                                    # With tensor or context axes, a fraction too.
gradient_accumulation_steps: 1      # Micro-batches a step.
global_batch_size: none             # Sequences per step, in place of the key above. per_device_batch_size is chosen, if not given.
max_target_length: 2048             # Tokens per sequence.
batch_phase_sizes: []               # Smaller global batches that come before the full one, in sequences: [512, 1024].
batch_phase_tokens: []              # Each lasts until the run has trained on this many tokens: [250M, 100B].
batch_phase_steps: []               # Or until it has done this many steps.
enable_rampup_batch_size: false     # Grow the batch to per_device_batch_size,
per_device_batch_size_start: 4      # from this size,
per_device_batch_size_increment: 2  # by this much at a time,
global_rampup_samples: 500          # over this many sequences.

# ---- Data ----
dataset_type: synthetic             # synthetic, olmo_grain (token files), or for documents grain, hf or tfds.
grain_train_files: ""               # Files, folders or globs, separated by commas. A mixture: web/*,0.7;code/*,0.3
grain_eval_files: ""
grain_file_type: arrayrecord        # text, jsonl, parquet, arrayrecord, tfrecord, or mmap (Megatron's .bin and .idx).
grain_train_mixture_config_path: "" # In place of grain_train_files: JSON, {NAME: {"path": ..., "weight": ...}}.
mixture_unit: documents             # What a mixture's weights count: documents or tokens.
mixture_phases: []                  # Later weights: [{step: 9000, weights: {web: 1, math: 1}}]. Or tokens: in place of step:.
grain_worker_count: 0               # Processes that tokenize. 0 (or -1) is the tokenizer's own threads, on all cores.
grain_worker_count_eval: 0
document_streams: auto              # Documents are packed in this many streams, and a host reads only those of its sequences.
                                    # At most 4096. auto: up to 64, by the batch and the data. A resume keeps its number.
hf_path: ""                         # A hub id, a folder, or a kind of file such as parquet or json.
hf_name: ""                         # The data set's configuration.
hf_data_dir: ""
hf_train_files: ""
hf_eval_files: ""
hf_eval_split: ""
dataset_path: ""                    # The folder in which TFDS has prepared its data sets.
dataset_name: c4/en:3.1.0
eval_dataset_name: c4/en:3.1.0
train_split: train                  # For tfds and hf.
eval_split: validation              # For tfds.
train_data_columns: [text]          # The field of each record.
eval_data_columns: [text]
tokenize_train_data: true           # false: the field has token ids, with their BOS and EOS.
tokenize_eval_data: true
tokenizer_type: sentencepiece       # bytes, huggingface, sentencepiece or tiktoken. Left out: huggingface for a .json file.
tokenizer_path: ""                  # Its file; for huggingface also a folder or a hub id. A named model sets its own.
tiktoken_style: auto                # gpt2 or llama3: the split and the special ids. auto goes by the number of ranks.
add_bos: true                       # If the tokenizer has one. auto: only if its own template adds one.
add_eos: true
bos_token_id: auto                  # auto asks the tokenizer.
eos_token_id: auto                  # Token files need it for EMO and for perplexity sets.
split_special_tokens: auto          # Text that spells a special token: true keeps it text, false makes it that token.
                                    # auto is false for huggingface, and otherwise true.
allow_tokenizer_change: false       # Load weights that were trained with another tokenizer.
use_sft: false                      # Records with messages, or with a prompt and a completion, are conversations.
sft_train_on_completion_only: false # Only the assistant's turns are targets.
chat_template_path: ""              # A Jinja file, or JSON with a chat_template, in place of the tokenizer's template.
chat_template: ""                   # Or the template itself.
chat_template_date: "2025-01-01"    # What a template is told when it asks for today's date.
chat_version: 2                     # How conversations become tokens. An older run keeps 1: see docs/chat.md.
document_transforms: []             # Plug-ins' transforms, applied in this order to each training document.
packing: true                       # Several documents per sequence, kept apart.
max_segments_per_seq: -1            # The most documents per sequence. Not positive: no limit.
packing_window: auto                # fitted: documents are gathered until their sequences are full. fixed: up to a fixed size.
                                    # auto is fitted, unless the run began otherwise.
max_bad_records: 0                  # Skip up to this many records that cannot be used.
use_truncation: false               # Cut long documents short instead of splitting them.
data_cache_dir: ~/.cache/maxtext-pretrain  # Indexes of data files, and their unpacked copies.
olmo_train_files: ""                # Paths or globs, separated by commas.
olmo_index_path: ""                 # MaxText's JSON index of token files, in place of olmo_train_files.
olmo_path_remap_from: ""            # A start of the index's paths,
olmo_path_remap_to: ""              # and what replaces it.
olmo_eval_files: ""
olmo_label_mask_files: ""           # For each training file, a byte a token: 0 where it is no target.
olmo_document_attention: false      # Keep attention inside the documents of a sequence, which end at eos_token_id.
olmo_apply_ngram_filter: true       # Take the targets from sequences of token files that repeat an n-gram.
olmo_ngram_min_period: 1
olmo_ngram_max_period: 13
olmo_ngram_max_count: 32            # Repeats that mask a sequence.
loss_divisor: targets               # With masked sequences: targets leaves them out, olmo_core counts them.
olmo_max_target_sequence_length: auto  # A multiple of max_target_length. OLMo-core's order shuffles runs that long.
olmo_token_dtype: auto              # uint8, uint16, uint32 or uint64. auto is the smallest that holds vocab_size - 1.
num_epoch: 1
enable_data_shuffling: true
data_shuffle_seed: 0
token_order: grain                  # How token files are shuffled: grain or olmo_core.
skip_batches: ""                    # 120-139: at step 120, skip the 20 batches that steps 120 to 139 would have.
read_repeated_files: auto           # Read a file as often as globs or links lead to it. auto: no, unless the run began so.
train_on_eval_files: auto           # Train on held-out files too, where the training data has them. auto: no, unless the run began so.
skip_steps_without_targets: auto    # A step with no target updates nothing. auto: yes, unless the run began otherwise.
allow_data_change: false            # Resume on other data, another mixture or another batch size.
restart_data: false                 # After load_full_state_path or MaxText's checkpoint, read all data from its beginning.
prepared_data_dir: ""               # Where prepare_data writes. Empty is tokens, in the run's folder.
tokenizer_special_tokens: []        # train_tokenizer adds these besides BOS and EOS: ["<|im_start|>", "<|im_end|>"].
tokenizer_added_tokens: []          # It adds these as ordinary text that is always one token, such as "<think>".
tokenizer_sample_bytes: 250000000   # It learns from at most this much text. 1G is 1e9.
base_tokenizer_path: ""             # It adds the tokens to this Hugging Face tokenizer, and learns nothing.
inspect_step: none                  # inspect_data shows the batch of this step, as text.
reuse_example_batch: false          # Train on the first batch for ever, to time the step alone.

# ---- Evaluation (docs/evaluation.md) ----
eval_sets: ""                       # NAME=PATH,...: documents, scored by loss and bits per byte.
eval_position_bounds: []            # Also give each set's loss between these positions in the sequence: [1024, 8192].
eval_tasks: ""                      # NAME=PATH,...: multiple choice, as JSONL of context, choices and answer.
eval_num_fewshot: 0                 # Solved items before each one: the first others of its file.
eval_every_checkpoint: false        # maxtext eval scores all of a run's checkpoints, into that run's metrics.
eval_fraction: 0.0                  # The share of the training documents that is held out, by a hash of each, and scored.
eval_interval: -1                   # Steps between evaluations, besides the last. Not positive: only eval_fraction, sets and tasks, there.
eval_start_step: 0
eval_steps: -1                      # Batches of held-out data each time. Not positive: all, or under eval_fraction a bounded sample.
eval_global_batch_size: auto        # Sequences in each of those batches. auto: 64, or devices x eval_per_device_batch_size
                                    # if that is set. A resumed run keeps its number.
eval_per_device_batch_size: 0       # Sequences that a device scores at a time. 0 is per_device_batch_size.

# ---- OLMo-core's perplexity sets (docs/olmo_replay.md) ----
olmo_ppl_eval_interval: -1          # Evaluate after every this many steps. Not positive: never.
olmo_ppl_eval_on_finish: false      # And after the last.
olmo_ppl_eval_files: ""             # Token files: NAME=PATH or bare paths or globs, separated by commas.
olmo_ppl_eval_boundaries: auto      # eos, sidecar (FILE.csv.gz), or auto: the sidecar where there is one.
olmo_ppl_eval_drop_last_batch: 0    # Leave out the documents that OLMo-core drops with batches of this many. 0 is none.

# ---- Objective and optimizer ----
objective: cross_entropy            # What training minimizes: cross_entropy, or a plug-in's objective.
z_loss_multiplier: 0.0
distill_teacher_path: ""            # Turns distillation on. It takes whatever load_parameters_path takes.
distill_alpha: 0.5                  # The weight of the divergence from the teacher. The cross-entropy has the rest.
distill_temperature: 1.0            # Both models' logits are divided by this in the divergence.
teacher_overrides: {}               # The teacher's model keys, where its files lack them: {model_name: llama3.1-8b}.
opt_type: adamw                     # adamw, adam_pax, schedule_free_adamw, muon or sgd: see docs/optimizers.md.
opt_options: {}                     # The keys of an optimizer that you add. Each can also be given by itself.
adam_b1: 0.9
adam_b2: 0.95
adam_eps: 1.0e-8
adam_eps_root: 0.0
adam_weight_decay: 0.1
cautious_weight_decay: false        # Decay only the elements that the update shrinks, under AdamW and Muon.
adamw_mask: []                      # Regular expressions. Weights whose MaxText path matches one get no decay.
learning_rate_multipliers: {}       # Such patterns, each with a factor on its weights' rate: {embedding: 4, norm: 0.5}.
trainable_parameters_mask: []       # Such patterns. If there are any, the weights that match none are frozen.
weight_patterns_version: 2          # How those three keys match. An older run keeps 1: see docs/optimizers.md.
clip_frozen_gradients: true         # Frozen weights' gradients count in the norm. false does not compute them.
lora_rank: 0                        # Above 0: the weights are frozen, and only LoRA adapters of this rank train.
lora_alpha: auto                    # An adapter's product is multiplied by lora_alpha / lora_rank. auto is lora_rank.
lora_module_path: []                # Patterns as in adamw_mask: the projections and experts to adapt. [] is all.
ema_decay: 0.0                      # Above 0: evaluations and exports use a bias-corrected moving average of the weights.
mu_dtype: ""                        # Adam's first moment. Empty is weight_dtype.
param_update_stochastic_rounding: true  # Round bfloat16 weights and moments stochastically, so that small updates count.
gradient_clipping_threshold: 1.0    # Global L2 norm. 0 is none.
gradient_clipping_epsilon: 0.0      # Added to the norm in the clipping factor. PyTorch adds 1e-6.
schedule_free_variant: reference    # reference (the schedulefree package) or algoperf.
schedule_free_r: 0.0                # Step k weighs (k + 1)^r in the average,
schedule_free_weight_lr_power: 2.0  # times its learning rate to this power.
muon_learning_rate: auto            # The peak rate of Muon's matrices. auto is learning_rate, which the others keep.
muon_beta: 0.95
muon_weight_decay: 0.0              # Of Muon's matrices. The other weights take the adam_ keys.
muon_consistent_rms: none           # 0.2 makes updates as large as AdamW's. none scales them by sqrt(max(1, out / in)).
muon_include_routers: true          # false gives the routers to AdamW.
use_normuon: false                  # NorMuon: divide each neuron's update by the root of its mean square,
normuon_beta2: 0.95                 # a moving average with this decay.
use_muonh: false                    # MuonH: each matrix keeps its norm, and a step moves it by the rate times that.
use_qk_clip: false                  # After each step, scale back the heads whose largest attention logit
qk_clip_threshold: 100.0            # was above this.
skip_step_on_spikes: false          # Skip the update of a step whose cross-entropy or gradient norm stands out
skip_step_interval: 128             # from those of this many steps before it,
skip_step_scaling_factor: 6.0       # by this many standard deviations.

# ---- DiLoCo (docs/diloco.md) ----
enable_diloco: false                # Replicas on the diloco axis train alone, and meet in an outer step.
diloco_sync_period: 36
diloco_outer_lr: 0.3                # The outer optimizer is SGD with Nesterov momentum.
diloco_outer_momentum: 0.9
diloco_communication_dtype: float32 # What replicas send each other: float32, bfloat16 or int8.
enable_streaming_diloco: false      # Sync one fragment of the weights at a time.
num_diloco_fragments: none          # One for all weights outside the layers, and the rest share the layers.
use_sequential_layers: false        # A fragment is a run of layers, and not every nth.
num_communication_overlapping_steps: 0  # Replicas take up a synced fragment this many steps later,
communication_overlapping_alpha: 0.0    # and keep this share of their own values.

# ---- Learning rate (docs/training.md has the formulas) ----
learning_rate: 3.0e-5               # The peak.
lr_schedule_type: cosine            # cosine, linear, wsd, constant, or a plug-in's.
lr_schedule_form: maxtext           # maxtext, olmo_core or huggingface: rounding and end points.
lr_schedule_first_step: 0           # Step s uses the rate of s plus this.
lr_schedule_pace: []                # [s, t, r]: step s is at t in the schedule, and each later step moves on by r. A DiLoCo
                                    # run sets it when its batch changes with its replicas, to follow the tokens.
learning_rate_schedule_steps: -1    # -1 is steps.
learning_rate_final_fraction: 0.1
warmup_steps_fraction: 0.1
warmup_steps: auto                  # A count, in place of the fraction.
warmup_tokens: none                 # Or tokens.
wsd_decay_steps_fraction: 0.1
wsd_decay_steps: auto               # A count, in place of the fraction.
wsd_decay_tokens: none              # Or tokens.
wsd_decay_style: linear             # linear or cosine.
anneal_tokens: none                 # Train load_full_state_path on for so many tokens, while the rate falls from its own
anneal_final_learning_rate: 0.0     # to this, in wsd_decay_style. It takes the place of steps and the schedule.

# ---- Mesh: ici inside a slice, dcn across slices. One -1 in each group takes what is left. ----
ici_diloco_parallelism: 1
ici_data_parallelism: 1
ici_pipeline_parallelism: 1
ici_fsdp_parallelism: -1
ici_fsdp_transpose_parallelism: 1
ici_context_parallelism: 1
ici_expert_parallelism: 1
ici_tensor_parallelism: 1
ici_tensor_sequence_parallelism: 1
dcn_diloco_parallelism: 1
dcn_data_parallelism: -1
dcn_pipeline_parallelism: 1
dcn_fsdp_parallelism: 1
dcn_fsdp_transpose_parallelism: 1
dcn_context_parallelism: 1
dcn_expert_parallelism: 1
dcn_tensor_parallelism: 1
dcn_tensor_sequence_parallelism: 1
num_slices: -1                      # -1 asks the devices. CPU devices are divided into this many, or as the dcn_ sizes ask.
allow_split_physical_axes: false    # Let one axis of a TPU torus serve several mesh axes.
context_parallel_strategy: auto     # ulysses trades tokens for heads, all_gather gathers keys. auto: ulysses if it can.
context_parallel_load_balance: true # With all_gather: give each device early and late queries.
num_pipeline_microbatches: auto     # Of per_device_batch_size. Up to four a stage are under way at once. -1 is auto.
num_pipeline_repeats: auto          # Times that a micro-batch goes round the stages. auto follows the next key, or is
                                    # the fewest that leave a stage idle for under 8% of the time.
num_layers_per_pipeline_stage: auto # In each repeat.
pipeline_parallel_layers: auto      # The last layers, which the stages share. auto is all but the leading dense ones.
use_collective_matmul: false        # Overlap the tensor axes' transfers with their matmuls, as a ring in plain JAX.
use_te_comm_gemm_overlap: false     # The same inside Transformer Engine's GEMMs, for the MLP.
te_comm_gemm_overlap: disabled      # mlp is the key above. full adds attention's projections.

# ---- Quantization of projections (docs/quantization.md) ----
quantization: ""                    # int8, fp8, fp8_full, te_no_quant, te_fp8_delayedscaling, te_fp8_currentscaling,
                                    # te_mxfp8 or te_nvfp4.
weight_quantization_calibration_method: absmax  # Or a range, as in fixed,-224,224.
act_quantization_calibration_method: absmax
bwd_quantization_calibration_method: absmax

# ---- Speed and memory: none of these changes the maths ----
attention: autoselected             # dot_product (plain), blocked, splash, tokamax, cudnn_flash_jax, cudnn_flash_te, flash.
sparse_matmul: true                 # false, without capacity_factor, is the plain form: every expert on every token.
megablox: auto                      # The Pallas kernel for experts. auto: on a TPU.
use_tokamax_gmm: auto               # Tokamax's grouped matmul for experts. auto: on Hopper and Blackwell, in bfloat16.
use_ragged_all_to_all: auto         # Expert parallelism sends no padding in a node or slice. auto: on GPUs, and from v5p on.
use_tokamax_kda: auto               # Tokamax's kernel for KDA. auto: on v6e and tpu7x, if beta is at most 1.
check_kernels: true                 # On accelerators, compare the kernels with their references before the first step.
kda_chunk_size: auto                # A power of two. 1 is the plain recurrence. auto: 64, or 32 on a CPU.
gdn_chunk_size: 64                  # For Gated DeltaNet: a power of two, or 1 for the recurrence.
mamba_chunk_size: auto              # 1 is the plain recurrence. auto: 128, or 64 on a CPU.
scan_layers: auto
num_vocab_tiling: auto              # Parts of a sequence whose logits exist at one time. 1 is the plain loss.
vocab_tiling_seq_major: false       # A tile is a span of positions in all sequences, and not a run of consecutive tokens.
rows_per_pass: auto                 # Sequences that a device, with those that share them, takes through the model at once.
cpu_cores: auto                     # On one CPU device: cores that take micro-batches of their own. 1: they share each operation.
remat_policy: auto                  # What is kept for the backward pass: see docs/memory.md.
decoder_layer_input: device         # With remat_policy=custom: device or offload.
query_proj: remat                   # With remat_policy=custom: remat, device or offload. So are the rest.
key_proj: remat
value_proj: remat
qkv_proj: remat                     # All three of the above.
context: remat                      # Attention's output.
out_proj: remat
mlpwi_0: remat
mlpwi_1: remat
mlpwi: remat                        # Both of the above.
mlpwo: remat
optimizer_memory_host_offload: false  # Keep the optimizer's state in host memory between updates.
shard_optimizer_over_data: false    # Split the optimizer's state over the data axis as well as fsdp.
deterministic: true                 # The same bits in every run on GPUs. false lets XLA time kernels and use atomic adds.
compile_xla_flags: ""               # "--name=value ...", over the chip's flags in hardware.yml.
sa_block_q: auto                    # Splash's tiles, in multiples of 128 tokens: the forward pass,
sa_block_kv: auto
sa_block_kv_compute: auto
sa_block_q_dkv: auto                # the gradients of keys and values,
sa_block_kv_dkv: auto
sa_block_kv_dkv_compute: auto
sa_block_q_dq: auto                 # and that of queries.
sa_block_kv_dq: auto
sa_use_fused_bwd_kernel: false      # One backward kernel, without the dq tiles. It is faster, and takes more memory.
sa_q_layout: head_dim_minor         # Or seq_minor.
sa_k_layout: head_dim_minor
sa_v_layout: head_dim_minor

# ---- train_compile ----
compile_topology: ""                # Such as v5p-8, v6e-256, h100-8, or h100-64 for 8 nodes. Empty with `hardware`: here.
compile_topology_num_slices: -1     # Slices, or GPU nodes. -1 is one.
compiled_trainstep_file: ""         # train_compile writes the step here, and train loads it instead of compiling.
report_file: ""                     # The report, as .json or .html.

# ---- Checkpoints ----
enable_checkpointing: true          # Save, and resume from the newest checkpoint of the run.
checkpoint_period: 10000
async_checkpointing: true
save_checkpoint_on_start: true      # After step 0.
save_checkpoint_on_completion: true
async_checkpointing_timeout_secs: none  # A save that takes longer fails. none is 1200.
max_num_checkpoints_to_keep: none   # none keeps all.
keep_checkpoint_period: none        # Checkpoints at multiples of this stay, whatever the key above says.
stop_on_replica_mismatch: auto      # Replicas that differ at a save are corrupt. auto is true, except on GPUs that are not deterministic.
storage_retry_seconds: 90           # How long a disk or bucket that gives no answer is tried again.
load_parameters_path: ""            # First weights: our checkpoint, MaxText's, a Hugging Face folder or hf://org/name.
load_optimizer_state: false         # With one of our runs as load_parameters_path: its optimizer state too, for a later stage.
load_full_state_path: ""            # Our checkpoint or MaxText's, to continue it under another run name.
rewind_on_spikes: false             # If the loss stays far above its level, or is not finite: go back, and skip those batches.
max_rewinds: 5                      # At the next spike after this many, the run exits 1.
spike_min_steps: 3                  # A spike has at least this many high losses in a row.
spike_min_rise: 0.5                 # A high loss is at least this far above the median of the recent ones,
spike_scaling_factor: 6.0           # and at least this many standard deviations of their noise.

# ---- generate ----
prompt: I love to
apply_chat_template: false          # The prompt is a user's message, and the model answers it.
max_new_tokens: 64
decode_sampling_strategy: greedy    # greedy, weighted, topk or nucleus.
decode_sampling_temperature: 1.0
decode_sampling_top_k: 0
decode_sampling_nucleus_p: -1
