# Llama 3.1 70B on one v6e-256 slice. Add data, a run name and a schedule to train it.
model_name: llama3.1-70b
compile_topology: v6e-256
max_target_length: 8192
per_device_batch_size: 2
remat_policy: custom
decoder_layer_input: offload
