# Llama 3.1 70B on sequences of 131,072 tokens, each split over 16 chips.
model_name: llama3.1-70b
compile_topology: v5p-128
ici_context_parallelism: 16
max_target_length: 131072
per_device_batch_size: 0.0625
remat_policy: full
