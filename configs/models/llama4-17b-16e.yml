# Llama 4 Scout's text model
decoder_block: llama4
base_emb_dim: 5120
base_num_decoder_layers: 48
base_num_query_heads: 40
base_num_kv_heads: 8
head_dim: 128
vocab_size: 202048
num_experts: 16
num_experts_per_tok: 1
balancing_recipe: switch  # The default router_aux_loss_coef of its class in transformers.
base_moe_mlp_dim: 8192
shared_experts: 1
rope_max_timescale: 500000
nope_layer_interval: 4
temperature_tuning: true
chunk_attn_window_size: 8192
use_qk_norm: true
rope_type: llama3.1
rope_factor: 16
rope_low_freq_factor: 1
rope_high_freq_factor: 1
original_max_position_embeddings: 8192
tokenizer_type: huggingface
tokenizer_path: meta-llama/Llama-4-Scout-17B-16E
