# IBM's Granite 3.3 8B Instruct
decoder_block: granite
base_emb_dim: 4096
base_num_decoder_layers: 40
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
vocab_size: 49159
base_mlp_dim: 12800
logits_via_embedding: true
rope_max_timescale: 10000000
embedding_multiplier: 12
attention_multiplier: 0.0078125
residual_multiplier: 0.22
logits_scaling: 16
init_std: 0.02
tokenizer_type: huggingface
tokenizer_path: ibm-granite/granite-3.3-8b-instruct
