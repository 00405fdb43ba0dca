# Gemma 3 27B's text model, in MaxText's parametrisation (docs/models.md)
decoder_block: gemma3
base_emb_dim: 5376
base_num_decoder_layers: 62
base_num_query_heads: 32
base_num_kv_heads: 16
head_dim: 128
vocab_size: 262208
base_mlp_dim: 21504
mlp_activations: [gelu, linear]
logits_via_embedding: true
normalize_embedding_logits: true
normalization_layer_epsilon: 1.0e-6
use_post_attn_norm: true
use_post_ffw_norm: true
sliding_window_size: 1024
rope_max_timescale: 1000000
local_rope_max_timescale: 10000
query_pre_attn_scalar: 168
rope_linear_scaling_factor: 8
tokenizer_type: huggingface
tokenizer_path: google/gemma-3-27b-it
