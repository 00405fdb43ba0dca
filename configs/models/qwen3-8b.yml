# Qwen3 8B
decoder_block: qwen3
base_emb_dim: 4096
base_num_decoder_layers: 36
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 12288
vocab_size: 151936
mlp_activations: [silu, linear]
logits_via_embedding: false
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 1000000
normalize_embedding_logits: false
use_qk_norm: true
tokenizer_type: huggingface
tokenizer_path: Qwen/Qwen3-8B
