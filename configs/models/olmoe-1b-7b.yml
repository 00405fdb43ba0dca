# OLMoE 1B-7B
decoder_block: olmoe
base_emb_dim: 2048
base_num_decoder_layers: 16
base_num_query_heads: 16
base_num_kv_heads: 16
head_dim: 128
vocab_size: 50304
num_experts: 64
num_experts_per_tok: 8
base_moe_mlp_dim: 1024
load_balance_loss_weight: 0.01
tokenizer_type: huggingface
tokenizer_path: allenai/OLMoE-1B-7B-0924
