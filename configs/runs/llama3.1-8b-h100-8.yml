# Llama 3.1 8B on one node of eight H100s. Add data, a run name and a schedule to train it.
model_name: llama3.1-8b
compile_topology: h100-8
max_target_length: 8192
per_device_batch_size: 1
remat_policy: minimal_with_context
