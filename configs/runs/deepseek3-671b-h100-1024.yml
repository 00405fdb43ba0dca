# DeepSeek V3 as its report trains it, on 128 nodes of eight H100s. Add data, a run name and a schedule to train it.
model_name: deepseek3-671b
compile_topology: h100-8
compile_topology_num_slices: 128
ici_expert_parallelism: 8
# With experts on more nodes, more tokens cross while nothing computes. On one, FSDP's transfers outlast the computing.
dcn_expert_parallelism: 2
dcn_fsdp_parallelism: 64
dcn_data_parallelism: 1
max_target_length: 4096
per_device_batch_size: 2
n_routing_groups: 8
topk_routing_group: 4
mtp_num_layers: 1
mtp_loss_scaling_factor: 0.3
