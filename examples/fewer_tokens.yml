# The settings that needed the fewest tokens in docs/optimizers.md. Name this file as your job's base_config.
# The rates and momenta were the best at a width of 64, with 4,096 tokens a step. Sweep them for your job.
opt_type: muon
use_normuon: true
muon_learning_rate: 0.064
muon_beta: 0.8
muon_weight_decay: 0.1

# The weights that Muon leaves to AdamW.
learning_rate: 0.064
learning_rate_multipliers: {token_embedder: 4}
adam_b1: 0.6
adamw_mask: [token_embedder, norm]

lr_schedule_type: linear
learning_rate_final_fraction: 0
warmup_steps_fraction: 0

# Short convolutions alternate with attention that has value embeddings.
plugins: [short_convolution/plugin.py, value_embeddings/plugin.py]
attention_pattern: CV
