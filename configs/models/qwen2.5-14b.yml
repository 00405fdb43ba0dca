# Qwen2.5 14B
decoder_block: qwen2
base_emb_dim: 5120
base_num_decoder_layers: 48
base_num_query_heads: 40
base_num_kv_heads: 8
head_dim: 128
vocab_size: 152064
base_mlp_dim: 13824
logits_via_embedding: false
normalize_embedding_logits: false
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 1000000
attention_bias: true
tokenizer_type: huggingface
tokenizer_path: Qwen/Qwen2.5-14B-Instruct
