# GLM-4.5-Air, without its layer for multi-token prediction
decoder_block: glm4_moe
base_emb_dim: 4096
base_num_decoder_layers: 46
base_num_query_heads: 96
base_num_kv_heads: 8
head_dim: 128
vocab_size: 151552
base_mlp_dim: 10944
attention_bias: true
rope_max_timescale: 1000000
first_num_dense_layers: 1
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 1408
shared_experts: 1
tokenizer_type: huggingface
tokenizer_path: zai-org/GLM-4.5-Air
