# Gemma 4 31B's text model, in MaxText's parametrisation (docs/models.md)
decoder_block: gemma4
base_emb_dim: 5376
base_num_decoder_layers: 60
base_num_query_heads: 32
base_num_kv_heads: 16
head_dim: 256
vocab_size: 262144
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
global_head_dim: 512
share_kv_projections: true
global_rope_proportion: 0.25
final_logits_soft_cap: 30
global_num_kv_heads: 4
tokenizer_type: huggingface
tokenizer_path: google/gemma-4-31b-it
