# maxtext train examples/activation_penalty/run.yml
plugins: [plugin.py]
feed_forward_type: penalized
penalty_weight: 0.01

# A small model on random tokens, which trains in seconds on a laptop.
base_emb_dim: 64
base_mlp_dim: 128
base_num_decoder_layers: 4
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 16
vocab_size: 512
max_target_length: 64
per_device_batch_size: 4
learning_rate: 3e-3
steps: 20
