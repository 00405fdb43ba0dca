# OLMo 3.5 tiny: 0.8B of 12.5B parameters are active
decoder_block: olmoe3
base_emb_dim: 1024
base_num_decoder_layers: 16
base_num_query_heads: 8
base_num_kv_heads: 4
head_dim: 128
vocab_size: 100352
num_experts: 512
num_experts_per_tok: 16
balancing_recipe: olmo35
base_moe_mlp_dim: 1024
norm_topk_prob: true
mlp_activations: [silu, linear]
logits_via_embedding: false
base_mlp_dim: 8192
moe_latent_dim: 512
shared_experts: 1
first_num_dense_layers: 1
attention_pattern: KKKKKKKG
emo_min_document_expert_pool: 16
emo_max_document_expert_pool: 512
emo_eval_document_expert_pool: 512
tokenizer_type: huggingface
tokenizer_path: allenai/dolma2-tokenizer
