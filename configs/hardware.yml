# The chips that compile_topology and the planner can name. Figures are of one JAX device, and rates for one direction.
# They are the makers', as collected in stas00/ml-engineering and jax-ml/scaling-book.
#
# memory_gib, nominal_gb    The memory that there is, and the number that it is sold as.
# bf16_tflops, fp8_tflops, int8_tflops  Dense peaks.
# best_matmul, best_8_bit_matmul  The share of those peaks that one matmul has been measured at, on GPUs.
# mxu_side, power_share     A TPU's matrix unit; a GPU's power limit as a share of its design's.
# throttles                 Whether a GPU lowers its clock under sustained load.
# hbm_gb_per_s              Memory bandwidth.
# link_gb_per_s             NVLink, or one link of a torus with torus_sides dimensions. It joins up to fabric_chips.
# scale_out_gb_per_s        Between NVLink domains or slices. It is the cluster's, and often differs.
# machines                  Google Cloud's machine types with this GPU, each with its own scale_out_gb_per_s.
# device_kinds              What JAX calls the device.
# compiler_name, chip_config  What the compiler calls it, and how it pairs the cores. Without a name, it only plans.
# compute_capability        A GPU's generation, as 90 for 9.0. It decides the kernels.
# cores_per_chip            A TPU's name counts these: v5p-8 is four chips. Its shape is the first of that size below.
# shapes                    The slices that MaxText 0.2.7 names. Any other can be named by shape, as in tpu7x-8x8x32.
# flags                     Compiler options. Most let collectives run beside matmuls.
# large_vmem_kib            The on-chip memory to allow when Splash's tiles are above 1024. It slows compiling.

v4:
  platform: tpu
  memory_gib: 32
  bf16_tflops: 275
  int8_tflops: 275
  mxu_side: 128
  hbm_gb_per_s: 1200
  link_gb_per_s: 45
  torus_sides: 3
  fabric_chips: 4096
  scale_out_gb_per_s: 6.25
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
  int8_tflops: 394
  mxu_side: 128
  hbm_gb_per_s: 820
  link_gb_per_s: 45
  torus_sides: 2
  fabric_chips: 256
  scale_out_gb_per_s: 3.125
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
  int8_tflops: 918
  mxu_side: 128
  hbm_gb_per_s: 2765
  link_gb_per_s: 90
  torus_sides: 3
  fabric_chips: 8960
  scale_out_gb_per_s: 6.25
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
  int8_tflops: 1836
  mxu_side: 256
  hbm_gb_per_s: 1638
  link_gb_per_s: 90
  torus_sides: 2
  fabric_chips: 256
  scale_out_gb_per_s: 12.5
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
  fp8_tflops: 2307
  mxu_side: 256
  hbm_gb_per_s: 3690
  link_gb_per_s: 45
  torus_sides: 3
  fabric_chips: 9216
  scale_out_gb_per_s: 6.25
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
  nominal_gb: 80
  fp8_tflops: 1979
  best_matmul: 0.803
  best_8_bit_matmul: 0.709
  hbm_gb_per_s: 3350
  link_gb_per_s: 450
  scale_out_gb_per_s: 50
  machines: {a3-highgpu-8g: 12.5, a3-megagpu-8g: 25}  # Four and eight cards of 200 Gbit/s.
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
  nominal_gb: 141
  fp8_tflops: 1979
  best_matmul: 0.803
  best_8_bit_matmul: 0.734
  hbm_gb_per_s: 4800
  link_gb_per_s: 450
  scale_out_gb_per_s: 50
  machines: {a3-ultragpu-8g: 50}
  device_kinds: [NVIDIA H200, NVIDIA H200 141GB HBM3e]
  compiler_name: NVIDIA H200 141GB HBM3e
  compute_capability: 90
  flags: *gpu

b200:
  platform: gpu
  memory_gib: 179
  bf16_tflops: 2250
  nominal_gb: 180
  fp8_tflops: 4500
  best_matmul: 0.776
  best_8_bit_matmul: 0.763
  hbm_gb_per_s: 8000
  link_gb_per_s: 900
  scale_out_gb_per_s: 50
  machines: {a4-highgpu-8g: 50}
  device_kinds: [NVIDIA B200]
  compiler_name: NVIDIA B200
  compute_capability: 100
  flags: *gpu

a100-40gb:
  platform: gpu
  memory_gib: 39.5
  bf16_tflops: 312
  nominal_gb: 40
  int8_tflops: 624
  best_matmul: 0.869
  throttles: false
  hbm_gb_per_s: 1555
  link_gb_per_s: 300
  scale_out_gb_per_s: 25
  machines: {a2-highgpu-8g: 1.5625, a2-highgpu-1g: 3}  # 100 and 24 Gbit/s a node.
  device_kinds: [NVIDIA A100-SXM4-40GB]
  compiler_name: NVIDIA A100-SXM4-40GB
  compute_capability: 80
  flags: *gpu

a100-80gb:
  platform: gpu
  memory_gib: 79.2
  bf16_tflops: 312
  nominal_gb: 80
  int8_tflops: 624
  best_matmul: 0.869
  throttles: false
  hbm_gb_per_s: 2000
  link_gb_per_s: 300
  scale_out_gb_per_s: 25
  device_kinds: [NVIDIA A100-SXM4-80GB]
  compiler_name: NVIDIA A100-SXM4-80GB
  compute_capability: 80
  flags: *gpu

h100-96gb-500w:  # Meta's part. Its true peak is unknown, and lower.
  platform: gpu
  memory_gib: 95
  bf16_tflops: 989.5
  nominal_gb: 96
  fp8_tflops: 1979
  best_matmul: 0.803
  best_8_bit_matmul: 0.709
  power_share: 0.714
  hbm_gb_per_s: 2400
  link_gb_per_s: 450
  scale_out_gb_per_s: 50
  compute_capability: 90

b300:
  platform: gpu
  memory_gib: 268
  bf16_tflops: 2250
  nominal_gb: 288
  fp8_tflops: 4500
  best_matmul: 0.786
  best_8_bit_matmul: 0.745
  hbm_gb_per_s: 8000
  link_gb_per_s: 900
  scale_out_gb_per_s: 100
  device_kinds: [NVIDIA B300 SXM6 AC, NVIDIA B300 SXM6, NVIDIA B300]
  compiler_name: NVIDIA B300
  compute_capability: 103
  flags: *gpu

gb200:  # One GPU of an NVL72 rack.
  platform: gpu
  memory_gib: 184
  bf16_tflops: 2500
  nominal_gb: 186
  fp8_tflops: 5000
  best_matmul: 0.729
  best_8_bit_matmul: 0.723
  hbm_gb_per_s: 8000
  link_gb_per_s: 900
  gpus_per_node: 4
  fabric_chips: 72
  scale_out_gb_per_s: 50
  machines: {a4x-highgpu-4g: 50}
  device_kinds: [NVIDIA GB200]
  compiler_name: NVIDIA GB200
  compute_capability: 100
  flags: *gpu
