# Kimi Linear 48B-A3B. Its publisher has no tokenizer.json, so give a tokenizer of your own
decoder_block: kimi_linear
base_emb_dim: 2304
base_num_decoder_layers: 27
base_num_query_heads: 32
vocab_size: 163840
base_mlp_dim: 9216
attention_pattern: KKKGKKKGKKKGKKKGKKKGKKKGKKG
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
mla_norm_epsilon: 1.0e-6
kda_num_heads: 32
kda_key_dim: 128
kda_value_dim: 128
first_num_dense_layers: 1
shared_experts: 1
routed_scaling_factor: 2.446
num_experts: 256
num_experts_per_tok: 8
balancing_recipe: deepseek_v3  # Our choice, as the model routes as DeepSeek V3 does.
base_moe_mlp_dim: 1024
