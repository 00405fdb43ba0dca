# OLMoE3 at the size of OLMo-core's toy
decoder_block: olmoe3
base_emb_dim: 128
base_num_decoder_layers: 5
base_num_query_heads: 1
base_num_kv_heads: 1
head_dim: 128
vocab_size: 100352
num_experts: 32
num_experts_per_tok: 16
balancing_recipe: olmo35
base_moe_mlp_dim: 192
norm_topk_prob: true
mlp_activations: [silu, linear]
logits_via_embedding: false
base_mlp_dim: 1024
moe_latent_dim: 64
shared_experts: 1
first_num_dense_layers: 1
attention_pattern: KKKKG
emo_min_document_expert_pool: 16
emo_max_document_expert_pool: 32
emo_eval_document_expert_pool: 32
tokenizer_type: huggingface
tokenizer_path: allenai/dolma2-tokenizer
