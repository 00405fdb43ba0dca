# Gemma 4 E4B's text model, in MaxText's parametrisation (docs/models.md)
decoder_block: gemma4
base_emb_dim: 2560
base_num_decoder_layers: 42
base_num_query_heads: 8
base_num_kv_heads: 2
head_dim: 256
vocab_size: 262144
base_mlp_dim: 10240
mlp_activations: [gelu, linear]
logits_via_embedding: true
normalize_embedding_logits: true
normalization_layer_epsilon: 1.0e-6
use_post_attn_norm: true
use_post_ffw_norm: true
sliding_window_size: 512
rope_max_timescale: 1000000
local_rope_max_timescale: 10000
global_head_dim: 512
global_rope_proportion: 0.25
final_logits_soft_cap: 30
hidden_size_per_layer_input: 256
vocab_size_per_layer_input: 262144
num_kv_shared_layers: 18
tokenizer_type: huggingface
tokenizer_path: google/gemma-4-E4B-it
