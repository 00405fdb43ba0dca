# Qwen3-Next 80B-A3B
decoder_block: qwen3_next
base_emb_dim: 2048
base_num_decoder_layers: 48
base_num_query_heads: 16
base_num_kv_heads: 2
head_dim: 256
vocab_size: 151936
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 10000000
partial_rotary_factor: 0.25
gdn_num_key_heads: 16
gdn_num_value_heads: 32
gdn_key_head_dim: 128
gdn_value_head_dim: 128
num_experts: 512
num_experts_per_tok: 10
balancing_recipe: switch  # The default router_aux_loss_coef of its class in transformers.
base_moe_mlp_dim: 512
tokenizer_type: huggingface
tokenizer_path: Qwen/Qwen3-Next-80B-A3B-Instruct
