# Qwen3 30B-A3B
decoder_block: qwen3_moe
base_emb_dim: 2048
base_num_decoder_layers: 48
base_num_query_heads: 32
base_num_kv_heads: 4
head_dim: 128
vocab_size: 151936
num_experts: 128
num_experts_per_tok: 8
balancing_recipe: switch
base_moe_mlp_dim: 768
norm_topk_prob: true
mlp_activations: [silu, linear]
logits_via_embedding: false
normalization_layer_epsilon: 1.0e-6
rope_max_timescale: 1000000
use_qk_norm: true
tokenizer_type: huggingface
tokenizer_path: Qwen/Qwen3-30B-A3B
