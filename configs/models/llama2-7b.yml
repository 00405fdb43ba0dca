# Llama 2 7B
decoder_block: llama2
base_emb_dim: 4096
base_num_decoder_layers: 32
base_num_query_heads: 32
base_num_kv_heads: 32
head_dim: 128
base_mlp_dim: 11008
vocab_size: 32000
mlp_activations: [silu, linear]
logits_via_embedding: false
normalization_layer_epsilon: 1.0e-5
rope_max_timescale: 10000
tokenizer_type: huggingface
tokenizer_path: meta-llama/Llama-2-7b-hf
