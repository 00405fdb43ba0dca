# DeepSeek V4 Flash, with the publisher's YaRN. As in MaxText, it lacks the layer for multi-token prediction.
decoder_block: deepseek4
base_emb_dim: 4096
base_num_decoder_layers: 43
base_num_query_heads: 64
base_num_kv_heads: 1
head_dim: 512
vocab_size: 129280
normalization_layer_epsilon: 1.0e-6
q_lora_rank: 1024
qk_rope_head_dim: 64
o_groups: 8
o_lora_rank: 1024
sliding_window_size: 128
compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
                  4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]
rope_type: yarn
rope_max_timescale: 10000
compressed_rope_max_timescale: 160000
rope_factor: 16
original_max_position_embeddings: 65536
indexer_n_heads: 64
indexer_head_dim: 128
indexer_topk: 512
indexer_loss_scaling_factor: 1.0
indexer_sparse_training: true
mhc_expansion_rate: 4
first_num_hash_layers: 3
num_experts: 256
num_experts_per_tok: 6
balancing_recipe: deepseek_v3
base_moe_mlp_dim: 2048
mlp_activations_limit: 10
shared_experts: 1
routed_scaling_factor: 1.5
tokenizer_type: huggingface
tokenizer_path: deepseek-ai/DeepSeek-V4-Flash
