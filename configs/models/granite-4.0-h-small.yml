# IBM's Granite 4.0 H Small, 32B-A9B
decoder_block: granite_hybrid
base_emb_dim: 4096
base_num_decoder_layers: 40
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
vocab_size: 100352
logits_via_embedding: true
mamba_num_heads: 128
mamba_head_dim: 64
mamba_state_dim: 128
num_experts: 72
num_experts_per_tok: 10
balancing_recipe: switch  # The default router_aux_loss_coef of its class in transformers.
base_moe_mlp_dim: 768
base_shared_mlp_dim: 1536
embedding_multiplier: 12
attention_multiplier: 0.0078125
residual_multiplier: 0.22
logits_scaling: 16
init_std: 0.1
tokenizer_type: huggingface
tokenizer_path: ibm-granite/granite-4.0-h-small
