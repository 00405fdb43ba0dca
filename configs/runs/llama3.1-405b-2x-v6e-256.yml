# Llama 3.1 405B, sharded over two v6e-256 slices. Add data, a run name and a schedule to train it.
model_name: llama3.1-405b
compile_topology: v6e-256
compile_topology_num_slices: 2
dcn_fsdp_parallelism: 2
max_target_length: 8192
per_device_batch_size: 1
remat_policy: custom
decoder_layer_input: offload
