# The chips that compile_topology can name.
#
# memory_gib, bf16_tflops   Of one JAX device, as the makers publish them. Peaks are dense.
# device_kinds              What JAX calls the device.
# compiler_name, chip_config  What the compiler calls it, and how it pairs the cores.
# cores_per_chip            A TPU's name counts these: v5p-8 is four chips. Its shape is the first of that size below.
# shapes                    The slices that MaxText 0.2.7 names. Any other can be named by shape, as in tpu7x-8x8x32.
# flags                     Compiler options. Most let collectives run beside matrix products.
# large_vmem_kib            The on-chip memory to allow when Splash's tiles are above 1024. It slows compiling.

v4:
  platform: tpu
  memory_gib: 32
  bf16_tflops: 275
  device_kinds: [TPU v4]
  compiler_name: v4
  chip_config: megacore
  cores_per_chip: 2
  shapes: >
    2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x4x12 4x8x8 8x8x8 8x8x12 8x8x16 8x16x16
  flags:
    xla_enable_async_all_gather: "true"

v5e:
  platform: tpu
  memory_gib: 16
  bf16_tflops: 197
  device_kinds: [TPU v5 lite, TPU v5e]
  compiler_name: v5e
  shapes: >
    1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16
  flags:
    xla_enable_async_all_gather: "true"
    xla_tpu_overlap_compute_collective_tc: "true"
    xla_tpu_enable_async_collective_fusion: "true"
    xla_tpu_enable_async_collective_fusion_fuse_all_gather: "true"
    xla_tpu_enable_async_collective_fusion_multiple_steps: "true"
    xla_tpu_enable_data_parallel_all_reduce_opt: "true"
    xla_tpu_data_parallel_opt_different_sized_ops: "true"

v5p:
  platform: tpu
  memory_gib: 95
  bf16_tflops: 459
  device_kinds: [TPU v5, TPU v5p]
  compiler_name: v5
  chip_config: megacore
  cores_per_chip: 2
  shapes: &tori >
    2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x4x12 4x8x8 4x4x20 4x8x12 4x4x28 8x8x8 4x12x12 4x8x20 4x4x44 8x8x12 4x4x52
    4x8x28 4x12x20 8x8x16 4x4x68 8x12x12 4x4x76 8x8x20 4x12x28 4x8x44 4x4x92 8x12x16 4x20x20 4x8x52 12x12x12 8x8x28
    4x4x116 8x12x20 4x4x124 8x16x16 4x12x44 4x8x68 4x20x28 12x12x16 4x4x148 4x8x76 4x12x52 8x16x20 4x4x164 8x12x28
    4x4x172 8x8x44 12x12x20 4x8x92 4x4x188 12x16x16 4x28x28 8x20x20 4x12x68 8x8x52 4x4x212 12x12x24 4x20x44 8x16x28
    4x12x76 4x8x116 4x4x236 12x16x20 4x4x244 4x8x124 12x12x28 16x16x16 4x20x52 8x12x44 8x8x68 4x12x92 8x20x28 12x16x24
    4x8x148 12x20x20 8x8x76 4x28x44 8x12x52 16x16x20 12x12x36 4x8x164 12x16x28 4x20x68 4x8x172 4x12x116 8x16x44 12x20x24
    4x28x52 8x8x92 4x12x124 4x8x188 4x20x76 16x16x24 12x24x24 16x20x28
  flags: &sparse_cores  # From this chip on, the compiler refuses the collective fusion of v5e as unsafe.
    xla_tpu_enable_sparse_core_collective_offload_all_gather: "true"
    xla_tpu_enable_sparse_core_collective_offload_2d_all_gather: "true"
    xla_tpu_enable_sparse_core_collective_offload_3d_all_gather: "true"
    xla_tpu_enable_sparse_core_collective_offload_reduce_scatter: "true"
    xla_tpu_enable_sparse_core_collective_offload_nd_reduce_scatter: "true"  # Or large slices all-reduce.
    xla_tpu_enable_sparse_core_collective_offload_all_reduce: "true"

v6e:
  platform: tpu
  memory_gib: 32
  bf16_tflops: 918
  device_kinds: [TPU v6 lite, TPU v6e]
  compiler_name: v6e
  shapes: >
    1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16
  flags: *sparse_cores
  large_vmem_kib: 98304

tpu7x:
  platform: tpu
  memory_gib: 96
  bf16_tflops: 1153.5
  device_kinds: [TPU7x]
  compiler_name: tpu7x
  cores_per_chip: 2
  shapes: *tori
  more_shapes: 1x1x1 16x16x32 16x24x24
  large_vmem_kib: 65536  # It needs no flags: it moves collectives to its SparseCores by default.

h100:
  platform: gpu
  memory_gib: 79.6
  bf16_tflops: 989.5
  device_kinds: [NVIDIA H100 80GB HBM3]
  compiler_name: NVIDIA H100 80GB HBM3
  compute_capability: 90
  flags: &gpu
    xla_gpu_enable_latency_hiding_scheduler: "true"
    xla_gpu_all_gather_combine_threshold_bytes: "1073741824"
    xla_gpu_all_reduce_combine_threshold_bytes: "1073741824"

h200:
  platform: gpu
  memory_gib: 140.4
  bf16_tflops: 989.5
  device_kinds: [NVIDIA H200]
  compiler_name: NVIDIA H200
  compute_capability: 90
  flags: *gpu

b200:
  platform: gpu
  memory_gib: 179
  bf16_tflops: 2250
  device_kinds: [NVIDIA B200]
  compiler_name: NVIDIA B200
  compute_capability: 100
  flags: *gpu
