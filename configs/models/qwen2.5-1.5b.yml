# Qwen2.5 1.5B
decoder_block: qwen2
base_emb_dim: 1536
base_num_decoder_layers: 28
base_num_query_heads: 12
base_num_kv_heads: 2
head_dim: 128
vocab_size: 151936
base_mlp_dim: 8960
logits_via_embedding: true
normalize_embedding_logits: false
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 1000000
attention_bias: true
tokenizer_type: huggingface
tokenizer_path: Qwen/Qwen2.5-1.5B-Instruct
