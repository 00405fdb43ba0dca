# The first 1,000 steps of OLMo 3.5's hero run, as OLMo-core trained it. docs/olmo_replay.md walks through it.
model_name: olmo35-tiny
conventions: olmo_core
steps: 1000

# 2,048 sequences a step. On another topology, keep devices x per_device_batch_size a multiple of 256.
compile_topology: tpu7x-128
max_target_length: 8192
per_device_batch_size: 2
gradient_accumulation_steps: 8

dataset_type: olmo_grain
olmo_train_files: data/train/*.npy
data_shuffle_seed: 928543231
eos_token_id: 100257
olmo_apply_ngram_filter: true

learning_rate: 1.1e-3
lr_schedule_type: constant
warmup_steps: 2000
adam_b1: 0.9
adam_b2: 0.95
adam_eps: 1.0e-8
adam_weight_decay: 0.1  # On the embedding too: the pattern that was meant to exempt it matched nothing.
gradient_clipping_threshold: 1.0
skip_step_on_spikes: true
z_loss_multiplier: 1.0e-5

# The original's 64 ranks took 8 micro-batches of 4 sequences each.
olmo_data_parallel_ranks: 64
load_balance_group_seqs: 256
load_balance_loss_weight: 0.01
router_z_loss_weight: 1.0e-5
emo_eos_rule: opens
olmoe3_router_metrics: true

olmo_ppl_eval_interval: 1000
olmo_ppl_eval_files: data/eval/*/val/*.npy
