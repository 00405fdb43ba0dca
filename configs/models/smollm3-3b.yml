# SmolLM3 3B
decoder_block: smollm3
base_emb_dim: 2048
base_num_decoder_layers: 36
base_num_query_heads: 16
base_num_kv_heads: 4
head_dim: 128
vocab_size: 128256
base_mlp_dim: 11008
logits_via_embedding: true
normalize_embedding_logits: false
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 5000000
tokenizer_type: huggingface
tokenizer_path: HuggingFaceTB/SmolLM3-3B
