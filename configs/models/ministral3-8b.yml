# Ministral 3 8B's text model
decoder_block: ministral3
base_emb_dim: 4096
base_num_decoder_layers: 34
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
vocab_size: 131072
base_mlp_dim: 14336
rope_type: yarn
rope_max_timescale: 1000000
rope_factor: 16
original_max_position_embeddings: 16384
query_position_scale: 0.1
query_position_period: 16384
tokenizer_type: huggingface
tokenizer_path: mistralai/Ministral-3-8B-Base-2512
