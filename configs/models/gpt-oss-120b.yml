# OpenAI's gpt-oss-120b
decoder_block: gpt_oss
base_emb_dim: 2880
base_num_decoder_layers: 36
base_num_query_heads: 64
base_num_kv_heads: 8
head_dim: 64
vocab_size: 201088
sliding_window_size: 128
attention_bias: true
attention_sink: true
rope_type: yarn
rope_max_timescale: 150000
rope_factor: 32
original_max_position_embeddings: 4096
rope_truncate: false
rope_attention_scaling: true
num_experts: 128
num_experts_per_tok: 4
balancing_recipe: switch  # Our choice: the default of its class in transformers, and not the 0.9 of its config.json.
base_moe_mlp_dim: 2880
mlp_activations: [sigmoid, linear]
mlp_activations_limit: 7
mlp_bias: true
routed_bias: true
tokenizer_type: huggingface
tokenizer_path: openai/gpt-oss-120b
