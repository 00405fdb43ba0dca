# MiniMax M2.5, without its layers for multi-token prediction
decoder_block: minimax_m2
base_emb_dim: 3072
base_num_decoder_layers: 62
base_num_query_heads: 48
base_num_kv_heads: 8
head_dim: 128
vocab_size: 200064
base_mlp_dim: 1536
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 5000000
partial_rotary_factor: 0.5
num_experts: 256
num_experts_per_tok: 8
balancing_recipe: deepseek_v3
base_moe_mlp_dim: 1536
tokenizer_type: huggingface
tokenizer_path: MiniMaxAI/MiniMax-M2.5
