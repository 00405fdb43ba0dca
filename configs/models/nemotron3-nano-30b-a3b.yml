# NVIDIA's Nemotron 3 Nano 30B-A3B
decoder_block: nemotron_h
base_emb_dim: 2688
base_num_decoder_layers: 52
base_num_query_heads: 32
base_num_kv_heads: 2
head_dim: 128
vocab_size: 131072
attention_pattern:    M-M-MG-M-M-MG-M-M-MG-M-M-MG-M-M-MG-M-M-M-MG-M-M-M-M-
feed_forward_pattern: -E-E--E-E-E--E-E-E--E-E-E--E-E-E--E-E-E-E--E-E-E-E-E
mamba_num_heads: 64
mamba_head_dim: 64
mamba_state_dim: 128
mamba_num_groups: 8
num_experts: 128
num_experts_per_tok: 6
balancing_recipe: deepseek_v3  # Our choice, as the model routes as DeepSeek V3 does.
base_moe_mlp_dim: 1856
base_shared_mlp_dim: 3712
routed_scaling_factor: 2.5
init_std: 0.02
tokenizer_type: huggingface
tokenizer_path: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
