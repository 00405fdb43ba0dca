# Arcee's Trinity Large: 13B of 400B parameters are active
planning_only: its full-attention layers have no RoPE, and its router bias and initial norms follow rules of their own
stated_active_parameters: 13e9
decoder_block: qwen3_moe
base_emb_dim: 3072
base_num_decoder_layers: 60
base_num_query_heads: 48
base_num_kv_heads: 8
head_dim: 128
vocab_size: 200192
base_mlp_dim: 12288
first_num_dense_layers: 6
num_experts: 256
num_experts_per_tok: 4
base_moe_mlp_dim: 3072
shared_experts: 1
routed_score_func: sigmoid
routed_bias: true
attention_pattern: LLLG
sliding_window_size: 4096
use_qk_norm: true
use_attention_gate: true
use_post_attn_norm: true
use_post_ffw_norm: true
