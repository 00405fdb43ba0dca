# OLMo 3 32B, with the YaRN of its long-context stage
decoder_block: olmo3
base_emb_dim: 5120
base_num_decoder_layers: 64
base_num_query_heads: 40
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 27648
vocab_size: 100278
mlp_activations: [silu, linear]
logits_via_embedding: false
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 500000
use_qk_norm: true
sliding_window_size: 4096
rope_type: yarn
rope_factor: 8
original_max_position_embeddings: 8192
rope_attention_scaling: true
tokenizer_type: huggingface
tokenizer_path: allenai/Olmo-3-32B-Think
