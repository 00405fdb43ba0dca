# Qwen3.5 35B-A3B's text model
decoder_block: qwen3_5
base_emb_dim: 2048
base_num_decoder_layers: 40
base_num_query_heads: 16
base_num_kv_heads: 2
head_dim: 256
vocab_size: 248320
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 10000000
partial_rotary_factor: 0.25
gdn_num_key_heads: 16
gdn_num_value_heads: 32
gdn_key_head_dim: 128
gdn_value_head_dim: 128
num_experts: 256
num_experts_per_tok: 8
balancing_recipe: switch  # The default router_aux_loss_coef of its class in transformers.
base_moe_mlp_dim: 512
tokenizer_type: huggingface
tokenizer_path: Qwen/Qwen3.5-35B-A3B
