# DeepSeek V3. MaxText has this name for another sharding, which here follows from the ici_ and dcn_ keys
base_config: deepseek3-671b.yml
n_routing_groups: 8
topk_routing_group: 4
