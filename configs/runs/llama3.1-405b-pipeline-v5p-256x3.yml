# Llama 3.1 405B as a pipeline over three slices, with tensor parallelism and FSDP inside each.
model_name: llama3.1-405b
compile_topology: v5p-256
compile_topology_num_slices: 3
dcn_pipeline_parallelism: 3
ici_tensor_parallelism: 8
max_target_length: 8192
per_device_batch_size: 0.5
remat_policy: full
