# OLMo Hybrid 7B
decoder_block: olmo_hybrid
base_emb_dim: 3840
base_num_decoder_layers: 32
base_num_query_heads: 30
base_num_kv_heads: 30
head_dim: 128
vocab_size: 100352
base_mlp_dim: 11008
normalization_layer_epsilon: 1.0e-6
rope_type: nope
gdn_num_key_heads: 30
gdn_num_value_heads: 30
gdn_key_head_dim: 96
gdn_value_head_dim: 192
tokenizer_type: huggingface
tokenizer_path: allenai/Olmo-Hybrid-7B
