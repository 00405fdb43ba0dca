# The same run on 64 TPU v4 chips. The 32 GiB of each holds four sequences with their layer inputs.
base_config: olmo35-tiny-hero.yml
compile_topology: v4-128
per_device_batch_size: 4
remat_policy: full
