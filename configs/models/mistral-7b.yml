# Mistral 7B v0.2, which has no sliding window
decoder_block: mistral
base_emb_dim: 4096
base_num_decoder_layers: 32
base_num_query_heads: 32
base_num_kv_heads: 8
head_dim: 128
base_mlp_dim: 14336
vocab_size: 32000
mlp_activations: [silu, linear]
logits_via_embedding: false
normalization_layer_epsilon: 1.0e-5
rope_max_timescale: 1000000
tokenizer_type: huggingface
tokenizer_path: mistralai/Mistral-7B-Instruct-v0.2
