# maxtext train examples/fill_in_the_middle/run.yml
plugins: [plugin.py]
document_transforms: [fill_in_the_middle]
fim_rate: 0.9
# Bytes are 0 to 255, and BOS and EOS are 256 and 257.
fim_prefix_id: 258
fim_suffix_id: 259
fim_middle_id: 260

# The examples' own source, a file for each document. Run the command from the folder that holds examples/.
dataset_type: grain
grain_file_type: text
grain_train_files: examples/*/plugin.py
num_epoch: 4
tokenizer_type: bytes

# A small model, which trains in seconds on a laptop.
base_emb_dim: 64
base_mlp_dim: 128
base_num_decoder_layers: 2
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 16
vocab_size: 512
max_target_length: 256
per_device_batch_size: 4
learning_rate: 1e-3
steps: 20
