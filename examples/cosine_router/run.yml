# maxtext train examples/cosine_router/run.yml
plugins: [plugin.py]
router_type: cosine
cosine_dim: 8
num_experts: 8
num_experts_per_tok: 2
load_balance_loss_weight: 0.01

# A small model on random tokens, which trains in seconds on a laptop.
base_emb_dim: 64
base_mlp_dim: 128
base_num_decoder_layers: 2
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 16
vocab_size: 512
max_target_length: 64
per_device_batch_size: 4
learning_rate: 3e-3
steps: 20
