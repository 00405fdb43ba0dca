# Llama 3.1 405B, sharded over two v6e-256 slices. Add data, a run name and a schedule to train it.
model_name: llama3.1-405b
compile_topology: v6e-256
compile_topology_num_slices: 2
dcn_fsdp_parallelism: 2
max_target_length: 8192
per_device_batch_size: 1
remat_policy: custom
decoder_layer_input: offload
optimizer_memory_host_offload: true
num_vocab_tiling: 8
# A layer's gathered weights and their gradients are 12 GiB, which leaves no memory to sum gradients in the background.
compile_xla_flags: >
  --xla_tpu_enable_sparse_core_collective_offload_nd_reduce_scatter=false
  --xla_tpu_enable_sparse_core_collective_offload_all_reduce=false
  --xla_tpu_scheduler_percent_shared_memory_limit=85
