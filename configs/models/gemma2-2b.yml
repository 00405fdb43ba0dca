# Gemma 2 2B, in MaxText's parametrisation (docs/models.md)
decoder_block: gemma2
base_emb_dim: 2304
base_num_decoder_layers: 26
base_num_query_heads: 8
base_num_kv_heads: 4
head_dim: 256
base_mlp_dim: 9216
vocab_size: 256000
mlp_activations: [gelu, linear]
logits_via_embedding: true
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 10000
normalize_embedding_logits: true
use_post_attn_norm: true
use_post_ffw_norm: true
query_pre_attn_scalar: 256
attn_logits_soft_cap: 50
final_logits_soft_cap: 30
sliding_window_size: 4096
tokenizer_type: huggingface
tokenizer_path: google/gemma-2-2b
