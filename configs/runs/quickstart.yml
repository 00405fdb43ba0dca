# A byte-level model that learns some English in about a minute on two CPU cores. scripts/quickstart.sh gives it data.
base_config: muon.yml

base_emb_dim: 128
base_mlp_dim: 384
base_num_decoder_layers: 2
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 32
vocab_size: 512
dtype: float32

dataset_type: grain
grain_file_type: jsonl
tokenizer_type: bytes
num_epoch: 100
max_target_length: 128
per_device_batch_size: 12

steps: 501
eval_interval: 100
eval_steps: 8

prompt: "The value of the "
max_new_tokens: 110
decode_sampling_strategy: topk
decode_sampling_top_k: 4
decode_sampling_temperature: 0.7
