# MaxText's model for tests, with the layers of DeepSeek V4 Flash at a small width.
decoder_block: deepseek4
base_emb_dim: 64
base_num_decoder_layers: 43
base_num_query_heads: 4
base_num_kv_heads: 1
head_dim: 32
vocab_size: 129280
normalization_layer_epsilon: 1.0e-6
q_lora_rank: 16
qk_rope_head_dim: 32
o_groups: 4
o_lora_rank: 16
sliding_window_size: 32
compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
                  4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]
rope_max_timescale: 10000
compressed_rope_max_timescale: 160000
indexer_n_heads: 4
indexer_head_dim: 32
indexer_topk: 16
indexer_loss_scaling_factor: 1.0
indexer_sparse_training: true
mhc_expansion_rate: 4
first_num_hash_layers: 3
num_experts: 16
num_experts_per_tok: 4
balancing_recipe: deepseek_v3
base_moe_mlp_dim: 64
mlp_activations_limit: 10
shared_experts: 1
tokenizer_type: huggingface
tokenizer_path: deepseek-ai/DeepSeek-V4-Flash
