# Mixtral 8x22B v0.1
decoder_block: mixtral
base_emb_dim: 6144
base_num_decoder_layers: 56
base_num_query_heads: 48
base_num_kv_heads: 8
head_dim: 128
vocab_size: 32000
num_experts: 8
num_experts_per_tok: 2
balancing_recipe: switch
base_moe_mlp_dim: 16384
norm_topk_prob: true
mlp_activations: [silu, linear]
logits_via_embedding: false
normalization_layer_epsilon: 1.0e-5
rope_max_timescale: 1000000
tokenizer_type: huggingface
tokenizer_path: mistralai/Mixtral-8x22B-v0.1
