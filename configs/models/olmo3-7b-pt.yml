# OLMo 3 7B as it was pretrained, with plain RoPE
decoder_block: olmo3
base_emb_dim: 4096
base_num_decoder_layers: 32
base_num_query_heads: 32
base_num_kv_heads: 32
head_dim: 128
base_mlp_dim: 11008
vocab_size: 100278
mlp_activations: [silu, linear]
logits_via_embedding: false
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 500000
use_qk_norm: true
sliding_window_size: 4096
rope_type: default
tokenizer_type: huggingface
tokenizer_path: allenai/Olmo-3-1025-7B
